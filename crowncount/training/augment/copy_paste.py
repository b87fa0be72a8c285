"""Copy-paste augmentation: pastes crowns from closed forest onto open ground, with a shadow.

Forest plots contain no isolated trees beside a lawn or a road, so a network trained on them misses such trees or
detects the lawn. Distractors prevent it from learning that every object with a shadow is a tree.
"""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from crowncount.training.augment.colours import Pixels
from crowncount.training.augment.distractors import generate_distractor, generate_noise
from crowncount.training.dataset import Sample

MIN_DONOR_PX = 24
CORE_FRACTION = 0.8  # of a donor's box, whose margin may show neighbouring crowns
MIN_COVER_FRACTION = 0.1  # of a crown's widest row or column; thinner ones do not widen its box
MAX_OVERLAP = 0.2
MAX_ROWS = 6
MISSING_FRACTION = 0.08
OVERHANG = 0.3  # the fraction of a box that may extend beyond the crop
DISTRACTOR_PX = (14, 190)


class DonorCrowns:
    """The crowns that can be pasted: those of `samples[indices]` that lie entirely inside their image."""

    def __init__(self, samples: Sequence[Sample], indices: Sequence[int]) -> None:
        self._crowns = [
            (index, box, int(label))
            for index in indices
            for box, label in zip(samples[index].boxes, samples[index].labels, strict=True)
            if min(*box[:2], samples[index].width - box[2], samples[index].height - box[3]) > 2
            and min(box[2:] - box[:2]) >= MIN_DONOR_PX
        ]
        # Crowns are sampled in proportion to their area, because large ones are rare.
        self._cumulative_area = np.cumsum([np.prod(box[2:] - box[:2]) for _, box, _ in self._crowns])

    def __len__(self) -> int:
        return len(self._crowns)

    def sample_crown(self, rng: np.random.Generator) -> tuple[int, tuple[slice, slice], int]:
        """Return a random crown: its sample's index, the row and column slices of its core, and its label."""
        area = rng.random() * self._cumulative_area[-1]
        index, box, label = self._crowns[np.searchsorted(self._cumulative_area, area)]
        margin = (1 - CORE_FRACTION) / 2 * (box[2:] - box[:2])
        left, top, right, bottom = np.concatenate((box[:2] + margin, box[2:] - margin)).astype(int)
        return index, (slice(top, bottom), slice(left, right)), label


def find_free_box(
    size: NDArray[np.int64], side: int, occupied: np.ndarray, rng: np.random.Generator
) -> np.ndarray | None:
    """Return a random box of `size` in a crop that barely overlaps `occupied`, or None after four attempts."""
    if size.max() >= side:
        return None
    overhang = (OVERHANG * size).astype(np.int64)
    for corner in rng.integers(-overhang, side - size + overhang, (4, 2)):
        extents = np.minimum(occupied[:, 2:], corner + size) - np.maximum(occupied[:, :2], corner)
        intersections = extents.clip(0).prod(1)
        if (intersections <= MAX_OVERLAP * np.minimum((occupied[:, 2:] - occupied[:, :2]).prod(1), size.prod())).all():
            return np.concatenate((corner, corner + size))
    return None


def sample_orchard_centres(side: int, crown_px: float, rng: np.random.Generator) -> NDArray[np.float64]:
    """Return crown centres in straight rows across a square crop. Neighbours may touch, and some are missing."""
    along = crown_px * rng.uniform(0.75, 1.5)
    across = max(along, crown_px * rng.uniform(1, 2.4))
    rows = np.arange(-MAX_ROWS // 2, MAX_ROWS // 2) * across
    grid = np.stack(np.meshgrid(np.arange(-side, side, along), rows), 2).reshape(-1, 2)
    centres = grid @ cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 180), 1)[:, :2] + side * rng.uniform(0.4, 0.6, 2)
    centres += rng.normal(0, 0.04 * crown_px, centres.shape)
    return centres[((centres > 0) & (centres < side)).all(1) & (rng.random(len(centres)) > MISSING_FRACTION)]


def paste_crown(
    ground: Pixels, crown: Pixels, box: np.ndarray, shadow: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw `crown` within `box`, and its shadow `shadow` crown widths away. Return the tight box."""
    left, top, right, bottom = box.clip(0)
    # Match the surrounding brightness, slightly greener, so that the crown cannot be detected by colour alone.
    crown_mean, ground_mean = (np.array(cv2.mean(pixels)[:3]) for pixels in (crown, ground[top:bottom, left:right]))
    target = (
        (crown_mean + rng.uniform(0.3, 0.9) * (ground_mean - crown_mean))
        * rng.uniform(0.6, 1.1)
        * rng.uniform((0.85, 1, 0.7), (1, 1.1, 1.1))
    )
    crown = np.asarray(cv2.transform(crown, np.diag(target / (crown_mean + 1))))
    rows, columns = (np.linspace(-1, 1, count, dtype=np.float32) for count in crown.shape[:2])
    opacity = _generate_opacity(crown, 0.92 - np.hypot(rows[:, None], columns), rng)
    shading = (1 - rng.uniform(0, 0.6) * (shadow[1] * rows[:, None] + shadow[0] * columns)).astype(np.float32)
    shaded = np.asarray(cv2.multiply(crown, cv2.merge([shading] * 3), dtype=cv2.CV_8U), np.uint8)
    _draw_with_shadow(ground, shaded, opacity, box, shadow, rng)
    xs, ys = (np.flatnonzero(cover >= MIN_COVER_FRACTION * cover.max()) for cover in (opacity.sum(0), opacity.sum(1)))
    return (np.tile(box[:2], 2) + np.array([xs[0], ys[0], xs[-1] + 1, ys[-1] + 1])).clip(0, len(ground))


def draw_distractor(ground: Pixels, occupied: np.ndarray, shadow: np.ndarray, rng: np.random.Generator) -> None:
    """Draw a boulder, a car or a roof, with its shadow, outside `occupied`."""
    size = np.exp(rng.uniform(*np.log(DISTRACTOR_PX)) + rng.uniform(-0.4, 0.4, 2)).astype(np.int64)
    if (box := find_free_box(size, len(ground), occupied, rng)) is not None:
        _draw_with_shadow(ground, *generate_distractor(size, rng), box, shadow * rng.uniform(0.1, 0.6), rng)


def _generate_opacity(crown: Pixels, depth: np.ndarray, rng: np.random.Generator) -> NDArray[np.float32]:
    """Return the opacity of the disc where `depth` is positive, with a lobed edge that follows bright branches."""
    height, width = depth.shape
    luminance = crown[..., 1].astype(np.float32)
    depth += rng.uniform(0.05, 0.2) * (luminance - luminance.mean()) / (luminance.std() + 1)
    for cells, roughness in ((5, rng.uniform(0.05, 0.2)), (12, 0.07), (max(width // 4, 2), 0.04)):
        depth += roughness * generate_noise(cells, width, height, rng)
    return np.asarray((depth * min(height, width) / 4 + 0.5).clip(0, 1), np.float32)


def _draw_with_shadow(
    ground: Pixels, body: Pixels, opacity: np.ndarray, box: np.ndarray, shadow: np.ndarray, rng: np.random.Generator
) -> None:
    """Draw `body` at `box`, with its shadow. Both are clipped to `ground`."""
    # Shade is lit by the sky, so it loses less blue.
    dimming = (*(1 - rng.uniform(0.3, 0.8) * np.array([1, 0.95, 0.75])), 0)
    shadow_corner = (box[:2] + shadow * (box[2:] - box[:2])).astype(int)
    for corner, is_shadow in ((shadow_corner, True), (box[:2], False)):
        (left, top), (right, bottom) = np.clip((corner, corner + opacity.shape[::-1]), 0, len(ground))
        if left < right and top < bottom:
            background = ground[top:bottom, left:right]
            visible = np.s_[top - corner[1] : bottom - corner[1], left - corner[0] : right - corner[0]]
            foreground = cv2.multiply(background, dimming) if is_shadow else body[visible]
            background[:] = cv2.blendLinear(foreground, background, opacity[visible], 1 - opacity[visible])
