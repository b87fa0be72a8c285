"""Selects the visible-light imagery among a site's files, which may also hold other sensors' data of the same ground.

Metadata decides where it can: a thermal camera's tags, or a raster's bands. A colourised elevation model or index is
an RGB raster like any other, so rasters that cover the same ground are also compared by their pixels.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cache
from itertools import permutations
from math import prod

import cv2
import numpy as np
import shapely

from crowncount.engines.runtime import PADDING_VALUE
from crowncount.errors import BadInput
from crowncount.names import format_truncated_list
from crowncount.survey.geo.camera import Camera
from crowncount.survey.geo.placement import get_outline
from crowncount.survey.imagery.source import ImageSource, read_crop
from crowncount.survey.site.tiles import MosaicTile, transform_points

NOT_VISIBLE = "It is not a visible-light image."
_OTHER_CAMERA = "Another camera photographed the same ground, with more pixels or a wider view."
_SAME_POSITION_DEG = 3e-5  # about 3 m
_MIN_COVERED, _MIN_PARTIAL_OVERLAP, _MIN_PAIR_OVERLAP = 0.8, 0.15, 0.05  # fractions of a tile's area
_SAMPLE_PX, _MIN_VALID = 96, 0.1
_MAX_DIFFERENCE, _MIN_CORRELATION, _MAX_CHROMA_SHIFT = 6, 0.6, 0.08
_COLOUR_CLUSTERS = 16
_MAX_RAMP_THICKNESS = 0.55  # photographs measure 0.7 to 0.85, and losslessly stored colour ramps under 0.3


def find_other_cameras(cameras: dict[int, Camera]) -> dict[int, str]:
    """Return the reason to exclude each photo that does not come from the flight's main visible-light camera.

    A payload with several cameras triggers them together. If most of one camera's photos share their position with
    another's, the one with fewer pixels or the narrower view is excluded: it is a thermal or a zoom camera.
    """
    excluded = {index: NOT_VISIBLE for index, camera in cameras.items() if not camera.is_visible_light}
    if len(excluded) == len(cameras):
        return {}
    by_sensor: dict[tuple[int, int], list[int]] = defaultdict(list)
    for index, camera in cameras.items():
        if index not in excluded and camera.focal_px:
            by_sensor[prod(camera.size), -round(10 * camera.focal_px / max(camera.size))].append(index)
    for lesser, greater in permutations(by_sensor, 2):
        if lesser < greater:
            first, second = (shapely.points([cameras[i].lonlat for i in by_sensor[key]]) for key in (lesser, greater))
            paired = shapely.STRtree(second).query(first, "dwithin", _SAME_POSITION_DEG)[0]
            if len(np.unique(paired)) > len(first) / 2:
                excluded |= dict.fromkeys(by_sensor[lesser], _OTHER_CAMERA)
    return excluded


def find_false_colour_tiles(
    tiles: list[MosaicTile], names: Sequence[str], open_tile: Callable[[int], ImageSource]
) -> dict[int, str]:
    """Return the reason to exclude each tile that is a rendering of other data.

    A tile that others mostly cover is compared with each of them. If two differ and only one is a colour ramp, that
    one is excluded. Raises BadInput if they differ and that does not decide it, as with the mosaics of two dates.
    Tiles that overlap only partly may differ, as neighbouring flights do, unless exactly one is a colour ramp.
    """
    reference = tiles[0].placement
    footprints = shapely.polygons([transform_points(get_outline(t.size), t.placement, reference) for t in tiles])
    footprints[~shapely.is_valid(footprints)] = shapely.Polygon()  # outside the first tile's CRS
    spatial_index = shapely.STRtree(footprints)

    def read_samples(tile: MosaicTile, region: shapely.Geometry, side: float) -> np.ndarray:
        with closing(open_tile(tile.index)) as source:
            corners = [transform_points(box, reference, tile.placement) for box in _choose_squares(region, side)]
            boxes = [(*points.min(axis=0), *points.max(axis=0)) for points in corners]
            crops = [source.orientation.orient_pixels(read_crop(source, box, (_SAMPLE_PX,) * 2)) for box in boxes]
        return np.reshape(crops, (-1, 3))

    @cache
    def is_ramp(row: int) -> bool:
        side = _SAMPLE_PX * tiles[row].gsd_m / tiles[0].gsd_m
        return _is_colour_ramp(read_samples(tiles[row], footprints[row], side))

    def is_different(row: int, other: int, overlap: shapely.Geometry) -> bool:
        side = _SAMPLE_PX * max(tiles[row].gsd_m, tiles[other].gsd_m) / tiles[0].gsd_m
        return not _is_same_picture(read_samples(tiles[row], overlap, side), read_samples(tiles[other], overlap, side))

    conflicts = set()
    for row, footprint in enumerate(footprints):
        others = spatial_index.query(footprint, "intersects")
        others = others[others != row]
        overlaps = shapely.intersection(footprints[others], footprint)
        is_covered = shapely.union_all(overlaps).area >= _MIN_COVERED * footprint.area
        min_area = (_MIN_PAIR_OVERLAP if is_covered else _MIN_PARTIAL_OVERLAP) * footprint.area
        differing = [
            other
            for other, overlap in zip(others.tolist(), overlaps, strict=True)
            if overlap.area > min_area
            and (is_covered or is_ramp(row) != is_ramp(other))
            and is_different(row, other, overlap)
        ]
        if not is_covered or shapely.union_all(footprints[differing]).intersection(footprint).area > footprint.area / 2:
            conflicts |= {(row, other) for other in differing}
    if not conflicts:
        return {}
    ramps = {row for row in range(len(tiles)) if is_ramp(row)}  # a rendering may extend beyond the photographs
    undecided = {row for pair in conflicts if ramps.isdisjoint(pair) or len(ramps) == len(tiles) for row in pair}
    if undecided:
        listed = format_truncated_list([names[tiles[row].index] for row in sorted(undecided)], 10)
        raise BadInput(
            f"These rasters cover the same ground and show different pictures: {listed}. Give `as_one` only the "
            "visible-light orthomosaic of one flight, without elevation models, indexes or other dates."
        )
    return {tiles[row].index: NOT_VISIBLE for row in ramps}


def _choose_squares(region: shapely.Geometry, side: float) -> list[np.ndarray]:
    """Return the corners of sample squares, at the centre of `region` and halfway to each corner of its bounds."""
    low, high = np.reshape(region.bounds, (2, 2))
    side = min(side, *(high - low) / 2)
    centres = low + (high - low) * np.array([(2, 2), (1, 1), (3, 1), (1, 3), (3, 3)]) / 4
    return [centre + (get_outline((1, 1)) - 0.5) * side for centre in centres]


def _is_same_picture(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two samples of one piece of ground are equal but for exposure, resampling and compression."""
    is_valid = (first != PADDING_VALUE).any(axis=1) & (second != PADDING_VALUE).any(axis=1)
    if is_valid.mean() < _MIN_VALID:  # the bounds overlap, but the imaged ground does not
        return True
    first, second = first[is_valid], second[is_valid]
    if _is_grey(first) != _is_grey(second):
        return False
    if np.abs(first - second.astype(np.float32)).mean() < _MAX_DIFFERENCE:
        return True
    if _is_colour_ramp(first) != _is_colour_ramp(second):
        return False
    one, other = first - first.mean(axis=0), second - second.mean(axis=0)
    products, norms = (one * other).sum(axis=0), np.linalg.norm(one, axis=0) * np.linalg.norm(other, axis=0)
    # Infrared false colour has the texture of the photograph, but not its hue.
    chroma = [samples.mean(axis=0) / max(samples.mean(), 1) for samples in (first, second)]
    return bool((products > _MIN_CORRELATION * norms).all() and np.abs(chroma[0] - chroma[1]).max() < _MAX_CHROMA_SHIFT)


def _is_grey(samples: np.ndarray) -> bool:
    return bool(np.ptp(samples, axis=-1).max() <= 2)


def _is_colour_ramp(samples: np.ndarray) -> bool:
    """Return whether the colours lie along one curve in RGB space, as those of a rendered scalar do.

    The colours are clustered. Within a cluster, a curve spreads along one axis only, and a photograph along two or
    three. The test is on the ratio of the second axis to the first.
    """
    colours = samples[(samples != PADDING_VALUE).any(axis=1)][::11].astype(np.float32)
    if len(colours) < _COLOUR_CLUSTERS:
        return False
    ranks = colours.sum(axis=1).argsort().argsort()
    labels = (ranks * _COLOUR_CLUSTERS // len(ranks)).astype(np.int32)[:, None]
    criteria = cv2.TERM_CRITERIA_MAX_ITER, 20, 0.0
    labels = cv2.kmeans(colours, _COLOUR_CLUSTERS, labels, criteria, 1, cv2.KMEANS_USE_INITIAL_LABELS)[1].ravel()
    variances = np.zeros(3)
    for label in np.unique(labels):
        centred = colours[labels == label] - colours[labels == label].mean(axis=0)
        variances += np.linalg.eigvalsh(centred.T @ centred)
    return bool(variances[1] <= _MAX_RAMP_THICKNESS**2 * variances[2])
