import numpy as np
import pytest

from crowncount.training.augment.copy_paste import draw_distractor, find_free_box, paste_crown


def test_free_box_avoids_other_crowns_and_may_cross_the_edge():
    rng, size = np.random.default_rng(0), np.array([30, 30])
    assert find_free_box(size, 100, np.array([[0, 0, 100, 100]]), rng) is None
    attempts = (find_free_box(size, 100, np.array([[-50, -50, 150, 50]]), rng) for _ in range(100))
    boxes = np.array([box for box in attempts if box is not None])
    assert boxes[:, 1].min() >= 44
    assert -9 <= boxes.min() < 0
    assert 100 < boxes.max() <= 109


def test_pasted_crown_keeps_its_texture_and_changes_only_its_box_and_shadow():
    rng = np.random.default_rng(0)
    ground, crown = np.full((100, 100, 3), 150, np.uint8), rng.integers(0, 255, (30, 30, 3), np.uint8)
    paste_crown(ground, crown, np.array([10, 10, 40, 40]), np.array([1.0, 0]), rng)
    assert ground[20:30, 20:30].std() > 30
    assert ground[25, 55].max() < 130
    assert (ground[41:] == 150).all()


@pytest.mark.parametrize("left", [-15, 20, 115])
def test_pasted_crown_has_a_tight_box_that_excludes_its_shadow(left):
    errors = []
    for rng in map(np.random.default_rng, range(20)):
        ground, crown = np.full((160, 160, 3), 150, np.uint8), np.zeros((60, 60, 3), np.uint8)
        crown[..., 1] = rng.integers(150, 250, (60, 60))
        box = paste_crown(ground, crown, np.array([left, 10, left + 60, 70]), np.array([0, 1.2]), rng)
        rows, columns = np.nonzero(ground[..., 1].astype(int) - ground[..., 0] > 60)
        errors.append(np.abs(box - (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)).max())
        assert ground[112, left + 30].max() < 130
    assert np.median(errors) <= 3


def test_distractor_never_covers_a_crown():
    occupied_boxes, drawn = np.array([[100, 100, 200, 200]]), 0
    for rng in map(np.random.default_rng, range(40)):
        ground = np.zeros((300, 300, 3), np.uint8)
        draw_distractor(ground, occupied_boxes, np.zeros(2), rng)
        drawn += ground.any()
        assert ground[100:200, 100:200].any(axis=2).mean() <= 0.2
    assert drawn > 35
