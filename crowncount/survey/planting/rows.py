"""Finds the gaps in rows of known spacing from a map of the canopy.

In a hedgerow the crowns touch, so the model's boxes do not mark the planting positions, and a missing box does not mean
a missing tree. The rows are therefore found in the canopy itself, as a wave whose length is the row spacing: Gabor
filters give its local direction and phase, so rows may bend and blocks may differ. Along each row's centre line, an
opening between two stretches of canopy holds as many gaps as tree spacings fit in it, after subtracting the usual
opening between young crowns. Openings that line up across several rows are a road or a clearing, and are discarded.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np
import shapely
from affine import Affine
from rasterio.features import rasterize

from crowncount.survey.imagery.canopy_grid import MAX_SCORE
from crowncount.survey.planting.lattice import merge_positions

_CELLS_PER_ROW = 5  # the resolution at which rows are found
_DIRECTIONS = 24
_WINDOW_ROWS = 1.5  # the standard deviation of the Gabor filters
_MIN_COHERENCE = 0.2  # the fraction of the canopy's local variance that the wave explains
_MIN_CONTRAST = 0.2  # between the canopy score on the rows and between them
_OPEN_LEVEL = 0.4  # from the score between the rows to that on them
_MAX_RUN = 6.5  # tree spacings; a longer opening is the end of the row
_ROAD_ROWS = 5
_BATCH_POINTS = 10_000
_ROW_SPACINGS_M = 2, 12  # the range that is searched if the row spacing is not given


class Rows(NamedTuple):
    gaps: np.ndarray  # [gaps, 2]
    position_count: int  # of planting positions, including the gaps
    canopy_fraction: float  # of the block's canopy that stands in rows
    row_spacing: float


class _Profiler(NamedTuple):
    """Samples the canopy along rows."""

    canopy: np.ndarray
    row_spacing: float

    def sample_scores(self, points: np.ndarray, normals: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """Return the mean score across the row at `distances` along it from each of the complex `points`."""
        centres = points[:, None] + 1j * normals[:, None] * distances
        offsets = 0.1 * self.row_spacing * normals[:, None]
        return np.sum([_look_up(self.canopy, centres + side * offsets) for side in (-1, 0, 1)], axis=0) / np.float32(3)


def find_rows(
    scores: np.ndarray, extent_m: np.ndarray, block: shapely.Geometry, row_m: float | None, tree_m: float | None
) -> Rows | None:
    """Return the rows of `block` in metres, or None if it has none. The canopy grid `scores` covers `extent_m`.

    Without `row_m`, the row spacing is estimated. Without `tree_m`, only that spacing is meaningful.
    """
    cell_m = extent_m / scores.shape[::-1]
    margin_m = _ROAD_ROWS * (row_m or _ROW_SPACINGS_M[1]) / 2
    bounds = np.add(block.bounds, (-margin_m, -margin_m, margin_m, margin_m)) / np.tile(cell_m, 2)
    left, top, right, bottom = bounds.clip(0, scores.shape[::-1] * 2).astype(int).tolist()
    canopy, unit_m = scores[top:bottom, left:right] / np.float32(MAX_SCORE), float(cell_m.mean())
    mask = rasterize([block], canopy.shape, transform=Affine.scale(*cell_m) @ Affine.translation(left, top)) > 0
    if not mask.any():
        return None
    row_spacing = row_m / unit_m if row_m else _estimate_row_spacing(canopy, mask, *np.divide(_ROW_SPACINGS_M, unit_m))
    tree_spacing = tree_m / unit_m if tree_m else row_spacing / 2
    if min(row_spacing, tree_spacing) < 2 or not (rows := _find_gaps(canopy, mask, row_spacing, tree_spacing)):
        return None
    if rows.canopy_fraction < (0.1 if row_m else 0.5):  # a forest has a few short rows by chance
        return None
    return rows._replace(gaps=(rows.gaps + np.array([left, top])) * cell_m, row_spacing=row_m or row_spacing * unit_m)


def _estimate_row_spacing(canopy: np.ndarray, mask: np.ndarray, shortest: float, longest: float) -> float:
    """Return the strongest wavelength of the canopy within `mask`, between `shortest` and `longest`."""
    window = tuple(slice(max(side // 2 - 512, 0), side // 2 + 512) for side in canopy.shape)
    size = cv2.getOptimalDFTSize(max(canopy[window].shape))
    power = np.abs(np.fft.rfft2((canopy[window] - canopy[mask].mean()) * mask[window], (size, size)))
    frequencies = np.hypot(np.fft.fftfreq(size)[:, None], np.fft.rfftfreq(size))
    power[(frequencies < 1 / longest) | (frequencies > 1 / shortest)] = -1
    return 1 / max(float(frequencies.flat[power.argmax()]), 1 / longest)


def _find_gaps(canopy: np.ndarray, mask: np.ndarray, row_spacing: float, tree_spacing: float) -> Rows | None:
    """Return the gaps within `mask`, or None if it has no such rows. `canopy` runs from 0 to 1; lengths are cells."""
    step = max(row_spacing / _CELLS_PER_ROW, 1)
    coarse, coarse_mask = (
        cv2.resize(values, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA)
        for values in (canopy, mask.astype(np.float32))
    )
    points, normals, is_in_rows = _find_centre_lines(coarse, coarse_mask, row_spacing / step)
    if not len(points):
        return None
    points *= step
    profiler = _Profiler(cv2.GaussianBlur(canopy, (0, 0), 0.1 * tree_spacing), row_spacing)
    every = len(points) // _BATCH_POINTS + 1
    one_tree = np.linspace(-0.5, 0.5, 16, endpoint=False) * tree_spacing
    profiles = profiler.sample_scores(points[::every], normals[::every], one_tree)
    on_row = np.percentile(profiles.max(axis=1), 60)
    between_rows = np.median(_look_up(profiler.canopy, points + normals * row_spacing / 2))
    if on_row - between_rows < _MIN_CONTRAST:
        return None
    threshold = between_rows + _OPEN_LEVEL * (on_row - between_rows)
    usual_opening = float(np.percentile((profiles < threshold).mean(axis=1), 40)) * tree_spacing
    min_opening = np.linspace(-0.5, 0.5, 7) * (usual_opening + 0.35 * tree_spacing)

    def is_open(points: np.ndarray, normals: np.ndarray) -> np.ndarray:
        return profiler.sample_scores(points, normals, min_opening).max(axis=1) < threshold

    # The planted ground is the canopy with its openings and roads filled in.
    diameter = 2 * math.ceil(max(_MAX_RUN * tree_spacing, 2 * row_spacing) / step / 2) + 1
    is_canopy = np.pad(cv2.resize((profiler.canopy > threshold).astype(np.float32), coarse.shape[::-1]) > 0, diameter)
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter, diameter))
    planted = cv2.morphologyEx(is_canopy.view(np.uint8), cv2.MORPH_CLOSE, kernel)[
        diameter:-diameter, diameter:-diameter
    ]

    repeats = math.ceil(4 * step / tree_spacing)  # so that no opening lies between two points
    batches = []
    for offset in np.arange(repeats) * step / repeats:
        for rows in np.array_split(np.arange(len(points)), every):
            seeds = points[rows] + 1j * normals[rows] * offset
            is_seed = is_open(seeds, normals[rows])
            seeds, seed_normals = seeds[is_seed], normals[rows][is_seed]
            batches.append(_divide_openings(profiler, seeds, seed_normals, threshold, usual_opening, tree_spacing))
    gaps, gap_normals = np.concatenate(batches, axis=1)

    is_road = np.zeros(len(gaps), bool)
    for slant in np.tan(np.radians(np.arange(-60, 61, 10))):
        row_counts = np.ones(len(gaps), int)
        for side in (-1, 1):
            rows = np.flatnonzero(~is_road)
            for number in range(1, _ROAD_ROWS):
                crossings = gaps[rows] + side * number * row_spacing * gap_normals[rows] * (1 + 1j * slant)
                rows = rows[is_open(crossings, gap_normals[rows]) & (_look_up(planted, crossings / step) > 0)]
                row_counts[rows] += 1
        is_road |= row_counts >= _ROAD_ROWS
    gaps = gaps[~is_road & _look_up(mask, gaps)]
    merged = merge_positions(np.column_stack([gaps.real, gaps.imag, np.full(len(gaps), tree_spacing)]))[:, :2]
    tree_count = np.mean(profiles >= threshold) * len(points) * step / max(tree_spacing - usual_opening, 1)
    cover = (coarse > threshold) * coarse_mask
    canopy_fraction = float(cover[is_in_rows].sum() / max(cover.sum(), 1))
    return Rows(merged, max(round(tree_count) + len(merged), 1), canopy_fraction, row_spacing)


def _find_centre_lines(canopy: np.ndarray, mask: np.ndarray, spacing: float) -> tuple[np.ndarray, ...]:
    """Return points on the rows' centre lines and the rows' unit normals, as complex numbers, and a mask of rows."""

    def blur_values(values: np.ndarray, sigma: float = _WINDOW_ROWS * spacing) -> np.ndarray:
        return cv2.GaussianBlur(values, (0, 0), sigma, borderType=cv2.BORDER_CONSTANT)

    background = blur_values(canopy * mask, spacing) / np.maximum(blur_values(mask, spacing), 1e-6)
    detail = (blur_values(canopy, 0.2 * spacing) - background) * mask  # single crowns are smoothed away
    y, x = (np.arange(side) + 0.5 for side in canopy.shape)
    best_energy, waves, wave_vectors = np.zeros_like(canopy), *np.zeros((2, *canopy.shape), np.complex64)
    for vector in 2 * np.pi / spacing * np.exp(1j * np.pi * np.arange(_DIRECTIONS) / _DIRECTIONS):
        carrier = np.outer(np.exp(1j * vector.imag * y), np.exp(1j * vector.real * x)).astype(np.complex64)
        demodulated = (detail * carrier.conj())[..., None].view(np.float32)
        envelope = blur_values(demodulated).view(np.complex64)[..., 0]
        energy = blur_values(np.abs(envelope) ** 2)
        rows, columns = np.nonzero(energy > best_energy)
        values = envelope[rows, columns]
        best_energy[rows, columns], waves[rows, columns] = energy[rows, columns], values * carrier[rows, columns]
        # The envelope's phase gradient corrects the filter's direction and wavelength to the rows' own.
        left, above = envelope[rows, np.maximum(columns - 1, 0)], envelope[np.maximum(rows - 1, 0), columns]
        wave_vectors[rows, columns] = vector + np.angle(values * left.conj()) + 1j * np.angle(values * above.conj())
    is_in_rows = 2 * best_energy > _MIN_COHERENCE * blur_values(blur_values(detail**2) * blur_values(mask)) + 1e-6
    distances = -np.angle(waves) / np.maximum(np.abs(wave_vectors), 1e-6)
    rows, columns = np.nonzero(is_in_rows & (mask > 0) & (np.abs(distances) <= 0.5))
    normals = np.exp(1j * np.angle(wave_vectors[rows, columns]))
    return x[columns] + 1j * y[rows] + distances[rows, columns] * normals, normals, is_in_rows


def _divide_openings(
    profiler: _Profiler, seeds: np.ndarray, normals: np.ndarray, threshold: float, usual_opening: float, spacing: float
) -> np.ndarray:
    """Measure the opening around each seed, and return the gap in it that is nearest the seed, and its normal.

    An opening at the end of a row holds a gap only where the rows on both sides continue.
    """
    distances = np.arange(0.05, _MAX_RUN, 0.1) * spacing
    is_canopy = np.array([profiler.sample_scores(seeds, normals, side * distances) >= threshold for side in (-1, 1)])
    behind, ahead = np.where(is_canopy.any(axis=2), is_canopy.argmax(axis=2) * 0.1 * spacing, 2 * distances[-1])
    lengths = behind + ahead - usual_opening
    counts, is_row_end = np.floor(lengths / spacing + 0.6), lengths >= _MAX_RUN * spacing
    widths = np.where(is_row_end, spacing, lengths / np.maximum(counts, 1))
    nearest = np.minimum(behind, ahead) - usual_opening / 2  # from the seed to the nearer end
    numbers = np.clip(np.floor(nearest / np.maximum(widths, 1e-6)), 0, counts - 1)
    gaps = seeds + 1j * normals * np.where(behind < ahead, 1, -1) * ((numbers + 0.5) * widths - nearest)
    beside = [
        profiler.sample_scores(gaps + side * profiler.row_spacing * normals, normals, np.zeros(1)) for side in (-1, 1)
    ]
    is_flanked = (np.minimum(*beside)[:, 0] >= threshold) & (nearest < 2 * spacing)
    return np.array([gaps, normals])[:, (counts >= 1) & (is_flanked | ~is_row_end)]


def _look_up(grid: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the cells of `grid` at complex `points`, and zero outside it."""
    rows, columns = np.floor(points.imag).astype(int), np.floor(points.real).astype(int)
    is_inside = (rows >= 0) & (rows < grid.shape[0]) & (columns >= 0) & (columns < grid.shape[1])
    return grid[rows * is_inside, columns * is_inside] * is_inside
