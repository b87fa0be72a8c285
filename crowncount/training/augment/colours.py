"""Colour augmentation. Colour changes are affine maps of RGB, so that several compose into one pass over the image."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from crowncount.training.dataset.images import compute_excess_green

Pixels = NDArray[np.uint8]
ColourMap = NDArray[np.float64]  # 4x4, acting on (r, g, b, 1)

GREY = np.full((3, 3), 1 / 3)


def _build_affine_map(
    matrix: NDArray[np.float64], source: NDArray[np.float64], target: NDArray[np.float64]
) -> ColourMap:
    """Return the colour map with the linear part `matrix` that maps the colour `source` to `target`."""
    result = np.eye(4)
    result[:3, :3], result[:3, 3] = matrix, target - matrix @ source
    return result


def fit_palette(pixels: Pixels) -> ColourMap:
    """Return the map from white noise to colours with the image's mean and covariance."""
    colours = pixels[::4, ::4].reshape(-1, 3).astype(np.float64)
    # The added variance keeps the map invertible for a grey or blank image.
    variances, axes = np.linalg.eigh(np.cov(colours.T, bias=True) + 4 * np.eye(3))
    return _build_affine_map(axes * np.sqrt(variances) @ axes.T, np.zeros(3), colours.mean(0))


def transfer_palette(source: ColourMap, target: ColourMap, amount: float) -> ColourMap:
    """Return the map from the `source` palette towards the `target` palette; an `amount` of 1 reaches it."""
    return amount * target @ np.linalg.inv(source) + (1 - amount) * np.eye(4)


def sample_jitter(mean: NDArray[np.float64], brightness: float, colour: float, rng: np.random.Generator) -> ColourMap:
    """Return a map with random exposure, contrast, saturation, hue and white balance about the colour `mean`."""
    contrast, saturation = np.exp(rng.uniform(-colour, colour, 2) * (1.0, 1.4))
    hue = cv2.Rodrigues(np.full(3, rng.uniform(-colour, colour) / np.sqrt(3)))[0]
    gains = (1 + rng.uniform(-brightness, brightness)) * (1 + rng.uniform(-colour, colour, 3) / 6)
    tint = np.diag(gains) @ hue @ (GREY + saturation * (np.eye(3) - GREY))
    return _build_affine_map(contrast * tint, mean, tint @ mean)


def sample_false_colour(rng: np.random.Generator) -> ColourMap:
    """Return a map that permutes the bands and mixes them towards grey, as multispectral cameras do."""
    grey = rng.uniform(0, 1)
    return _build_affine_map(grey * GREY + (1 - grey) * rng.permutation(np.eye(3)), np.zeros(3), np.zeros(3))


def downsample_and_restore(pixels: Pixels, factor: float, rng: np.random.Generator) -> Pixels:
    """Simulate a camera with pixels `factor` times as wide: downsample, JPEG-compress, and upsample as serving does."""
    height, width = pixels.shape[:2]
    small = cv2.resize(pixels, (math.ceil(width / factor), math.ceil(height / factor)), interpolation=cv2.INTER_AREA)
    _, encoded = cv2.imencode(".jpg", small, (cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(60, 98))))
    return np.asarray(cv2.resize(np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR)), (width, height)))


def apply_tone_curve(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    """Apply a random monotonic tone curve, as cameras and mosaicking software do."""
    knots = np.linspace(0, 255, 5)
    levels = np.concatenate(([0], np.exp(rng.uniform(-0.7, 0.7, 4)).cumsum()))
    curve = np.interp(np.arange(256), knots, levels / levels[-1] * 255)
    return np.asarray(cv2.LUT(pixels, curve.astype(np.uint8)))


def blur_or_sharpen(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    """Blur the image, as in aircraft imagery, or sharpen it and add noise, as in downsampled drone photos."""
    amount = rng.uniform(-1, 1.5)
    blurred = cv2.GaussianBlur(pixels, (5, 5), 1.2)
    result = cv2.addWeighted(pixels, 1 + amount, blurred, -amount, 0)
    if amount > 0:
        # The noise is proportional to the local texture, so lawns and roads stay smooth.
        texture = cv2.blur(cv2.absdiff(pixels, blurred)[..., 1], (7, 7))
        grain = rng.standard_normal(texture.shape, np.float32) * texture * rng.uniform(0, 4)
        result = cv2.add(result, cv2.merge([grain] * 3), dtype=cv2.CV_8U)
    return np.asarray(result)


def add_leaf_texture(pixels: Pixels, canopy: Pixels, rng: np.random.Generator) -> Pixels:
    """Add leaf-like texture to crowns, taken from the high frequencies of a downsampled `canopy` image.

    Without it only downsampled images are sharp, and the network learns that sharpness means small crowns.
    """
    height, width = pixels.shape[:2]
    shrink = rng.uniform(0.3, 0.8)
    texture = cv2.resize(np.rot90(canopy[..., 1], int(rng.integers(4))), None, fx=shrink, fy=shrink).astype(np.float32)
    texture -= cv2.GaussianBlur(texture, (0, 0), rng.uniform(1.5, 4))
    padded = cv2.copyMakeBorder(texture / (texture.std() + 1), 0, height, 0, width, cv2.BORDER_REFLECT)
    luminance = pixels[..., 1].astype(np.float32) + 16
    local_mean = cv2.blur(luminance, (9, 9))
    # Lawns, roads and shadows are smooth, and stay so.
    roughness = cv2.blur(cv2.absdiff(luminance, local_mean), (9, 9)) / local_mean
    depth = (roughness / rng.uniform(0.02, 0.06) - 0.5).clip(0, 1) * rng.uniform(0.1, 0.35)
    gain = (1 + depth * (padded[:height, :width] - 0.3)) * (luminance / local_mean) ** rng.uniform(-0.3, 0.7)
    return np.asarray(cv2.multiply(pixels, cv2.merge([gain.astype(np.float32)] * 3), dtype=cv2.CV_8U))


def compute_vegetation_mask(pixels: Pixels) -> NDArray[np.bool_]:
    """Return the mask of positive excess-green index, blurred to include the shade between leaves."""
    return compute_excess_green(cv2.blur(pixels, (15, 15))) > 0
