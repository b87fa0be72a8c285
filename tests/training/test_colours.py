import cv2
import numpy as np
import pytest

from crowncount.training.augment import colours


def test_palette_transfer_matches_the_target_mean_and_deviation():
    rng = np.random.default_rng(0)
    harsh, soft = (rng.normal(*shape, (200, 200, 3)).clip(0, 255).astype(np.uint8) for shape in ((120, 40), (150, 12)))
    result = cv2.transform(
        harsh, colours.transfer_palette(colours.fit_palette(harsh), colours.fit_palette(soft), 1)[:3]
    )
    assert (result.mean(), result.std()) == pytest.approx((soft.mean(), soft.std()), abs=1)


def test_a_tone_curve_keeps_black_white_and_the_order_of_the_greys():
    ramp = np.arange(256, dtype=np.uint8).repeat(3).reshape(1, 256, 3)
    curves = np.array([colours.apply_tone_curve(ramp, np.random.default_rng(seed))[0, :, 0] for seed in range(20)], int)
    assert (np.diff(curves) >= 0).all()
    assert (curves[:, [0, -1]] == (0, 255)).all()
    assert curves[:, 64].min() < 48 < 80 < curves[:, 64].max()


def test_leaf_texture_sharpens_crowns_and_skips_smooth_ground():
    rng = np.random.default_rng(0)
    pixels = np.full((64, 128, 3), 120, np.uint8)
    pixels[:, :64] = cv2.resize(rng.integers(40, 200, (12, 12, 3), np.uint8), (64, 64), interpolation=cv2.INTER_CUBIC)
    leafy = colours.add_leaf_texture(pixels, rng.integers(0, 255, (50, 50, 3), np.uint8), rng)
    assert cv2.Laplacian(leafy[:, :60], cv2.CV_32F).std() > 3 * cv2.Laplacian(pixels[:, :60], cv2.CV_32F).std()
    assert (leafy[:, 80:] == 120).all()
