"""Cuts orthophotos into tiles, each labelled with the crowns that it shows."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import shapely
from affine import Affine
from rasterio.features import geometry_mask

from crowncount.engines.runtime import PADDING_VALUE
from crowncount.errors import BadInput
from crowncount.names import format_truncated_list
from crowncount.survey.detection.merging import compute_centres
from crowncount.survey.imagery.window import Window
from crowncount.training.dataset.cutting.coverage import LabelCoverage
from crowncount.training.dataset.cutting.north_up import MIN_IMAGE_PX, NorthUpRaster
from crowncount.training.dataset.cutting.outlines import Outlines
from crowncount.training.dataset.formats.annotations import list_files
from crowncount.training.dataset.images import compute_excess_green, compute_footprint, is_image, open_dataset_image
from crowncount.training.dataset.samples import MIN_VISIBLE_FRACTION, UNSPLIT, Dataset, Sample
from crowncount.training.dataset.writing import LabelFormat, open_dataset_writer

DEFAULT_SIZE_PX = 1024
# A small site is cut into about this many tiles so that it can be split, unless they would have too few crowns.
TARGET_TILE_COUNT, MIN_CROWNS_PER_TILE = 20, 12
# A remaining strip thinner than this fraction of a tile is dropped: its tile would nearly duplicate its neighbour.
MIN_STRIP_FRACTION = 0.02
MIN_VEGETATION = 0.01


@dataclass
class _RasterLabels:
    """The labelled regions and crown boxes of one raster, in the pixels of its north-up view."""

    regions: list[shapely.Geometry]  # the pieces of ground to cut: each labelled area, or else the whole raster
    crowns: np.ndarray = field(default_factory=lambda: np.empty(0, int))  # indexes into the outlines
    boxes: np.ndarray = field(default_factory=lambda: np.empty((0, 4)))

    @classmethod
    def from_outlines(cls, raster: NorthUpRaster, outlines: Outlines | None, index: shapely.STRtree) -> _RasterLabels:
        extent = shapely.box(0, 0, *raster.size)
        if outlines is None:
            return cls([extent])
        ground = compute_footprint(raster.source, np.array([0, 0, raster.source.width, raster.source.height]))
        crowns = np.sort(index.query(ground))
        boxes = shapely.bounds(raster.project_shapes(outlines.shapes[crowns]))
        if outlines.labelled is None or ground is None:
            return cls([extent], crowns, boxes)
        # Only the nearby part is projected, because distant ground may lie outside the domain of the raster's CRS.
        nearby = outlines.labelled.intersection(ground.buffer(ground.length / 10))
        parts = shapely.get_parts(shapely.make_valid(raster.project_shapes(nearby)).intersection(extent))
        return cls([part for part in parts if part.area >= MIN_IMAGE_PX**2 / 4], crowns, boxes)


def cut_tiles(
    rasters: Sequence[Path],
    output_directory: Path,
    outlines: Outlines | None = None,
    *,
    size: int | None = None,
    overlap: int = 0,
    gsd_m: float | None = None,
    background: bool = False,
) -> Dataset:
    """Write north-up tiles with YOLO labels or, without `outlines`, unlabelled tiles.

    Ground without outlines is more often unlabelled than treeless. It is used as background only within the outlines'
    labelled area, or if `background` is True.
    """
    if not 0 <= overlap < (size or DEFAULT_SIZE_PX):
        raise BadInput(f"`overlap` must be less than `size`, which is {size or DEFAULT_SIZE_PX}.")
    if gsd_m is not None and not 0 < gsd_m < math.inf:
        raise BadInput("`gsd_m` is metres per pixel, and must be above 0.")
    paths = [file for path in rasters for file in (filter(is_image, list_files(path)) if path.is_dir() else [path])]
    if not paths:
        raise BadInput(f"There are no images in {format_truncated_list(rasters)}.")
    keep_background = background or (outlines is not None and outlines.labelled is not None)
    sites = _project_labels(paths, outlines, gsd_m, check_coverage=not keep_background)
    small_size = None if size or overlap else _choose_small_tile_size(list(sites.values()))

    written_crowns: set[int] = set()
    skipped: Counter[str] = Counter()
    rasters_by_warning: dict[str, list[str]] = {}
    classes, warnings = (outlines.classes, outlines.warnings) if outlines else ([], [])
    with open_dataset_writer(output_directory, classes, LabelFormat.YOLO if outlines else None, warnings) as writer:
        for path, site in sites.items():
            with open_dataset_image(path) as source:
                raster = NorthUpRaster.from_source(source, gsd_m)
                for window, ground in _iter_tiles(site, small_size, size or DEFAULT_SIZE_PX, overlap):
                    rows, boxes = _clip_crowns(ground, site.boxes)
                    if outlines and not len(rows) and not keep_background:
                        skipped["no crown"] += 1
                        continue
                    patch, rgb = raster.read(window)
                    valid = patch.get_mask(window)
                    if valid is not None and not valid.any():
                        continue
                    imaged = patch.sample_mask(compute_centres(boxes))
                    has_trees = imaged.any() if outlines else measure_vegetation(rgb) >= MIN_VEGETATION
                    if not keep_background and not has_trees:
                        skipped["no crown" if outlines else "no vegetation"] += 1
                        continue
                    rgb[geometry_mask([ground], rgb.shape[:2], Affine.translation(*window[:2]))] = PADDING_VALUE
                    crowns = site.crowns[rows[imaged]]
                    written_crowns.update(crowns.tolist())
                    name = Path(f"{path.stem}_x{window.left}_y{window.top}.jpg")
                    boxes = (boxes[imaged] - window[:2] * 2).astype(np.float32)
                    labels = outlines.labels[crowns] if outlines else crowns
                    tile_footprint = compute_footprint(source, raster.to_source(window))
                    writer.add_sample(
                        UNSPLIT, Sample(name, *window.size, boxes, labels, raster.gsd_m, tile_footprint), rgb
                    )
                for warning in source.warnings:
                    rasters_by_warning.setdefault(warning, []).append(path.name)
        region_name = "labelled ground" if outlines and outlines.labelled else "imagery"
        if outlines and not written_crowns:
            raise BadInput(f"No crown lies on the {region_name}. Check each file's site and CRS.")
        if not writer.dataset.splits:
            raise BadInput("No tile shows any vegetation. `keep_background` keeps them all.")

    all_warnings = writer.dataset.warnings
    all_warnings += [f"{format_truncated_list(names)}: {warning}" for warning, names in rasters_by_warning.items()]
    for reason, count in skipped.items():
        all_warnings.append(f"Tiles with {reason} were left out ({count}); `keep_background` keeps them.")
    if outlines and (outside := len(outlines.shapes) - len(written_crowns)):
        all_warnings.append(f"Crowns that lie mostly off the {region_name} were left out ({outside}).")
    return writer.dataset


def measure_vegetation(rgb: np.ndarray) -> float:
    """Return the fraction of pixels that are green by the excess-green index."""
    sampled = rgb[::4, ::4]
    return float(np.mean(compute_excess_green(sampled) > 0.05 * sampled.sum(axis=2)))


def _project_labels(
    paths: Sequence[Path], outlines: Outlines | None, gsd_m: float | None, check_coverage: bool
) -> dict[Path, _RasterLabels]:
    index = shapely.STRtree(outlines.shapes if outlines else [])
    sites, coverages = {}, {}
    for path in paths:
        with open_dataset_image(path) as source:
            raster = NorthUpRaster.from_source(source, gsd_m)
            sites[path] = site = _RasterLabels.from_outlines(raster, outlines, index)
            if check_coverage and len(site.boxes):
                coverages[path] = LabelCoverage.from_boxes(site.boxes, *raster.sample_valid_points())
    # Coverage is summed over all rasters, because among many small plots a few have natural clearings.
    if coverages and (overall := LabelCoverage(*np.sum(list(coverages.values()), axis=0))).is_partial:
        ranked_paths = sorted(coverages, key=lambda path: -coverages[path].unlabelled_m2)
        raise BadInput(
            f"The crowns seem to cover only a part of {format_truncated_list(path.name for path in ranked_paths)}: "
            f"{overall.unlabelled_fraction:.0%} of the ground is far from any crown, and its trees would be trained as "
            "background. Set `labelled` to an outline of the ground where every crown is labelled, "
            "or set `keep_background` if the rest has no trees."
        )
    return sites


def _choose_small_tile_size(sites: Sequence[_RasterLabels]) -> int | None:
    """Return a minimum tile side if the labelled ground is too small to split in default tiles, or else None."""
    labelled = [site for site in sites if len(site.crowns)]
    area = sum(region.area for site in labelled for region in site.regions)
    if not 0 < area < TARGET_TILE_COUNT * DEFAULT_SIZE_PX**2:
        return None
    crowns = sum(len(_clip_crowns(region, site.boxes)[0]) for site in labelled for region in site.regions)
    tiles = np.clip(crowns / MIN_CROWNS_PER_TILE, 1, TARGET_TILE_COUNT)
    return max(int(math.sqrt(area / tiles)), MIN_IMAGE_PX)


def _iter_tiles(
    site: _RasterLabels, small_size: int | None, size: int, overlap: int
) -> Iterator[tuple[Window, shapely.Geometry]]:
    """Yield each tile's window and the part of it that lies in a labelled region."""

    def compute_spans(start: int, end: int) -> list[tuple[int, int]]:
        if small_size:  # equal parts, because overlapping tiles would have to stay in one split
            parts = max((end - start) // small_size, math.ceil((end - start) / size))
            return list(pairwise(np.linspace(start, end, parts + 1).round().astype(int).tolist()))
        # The last tile is moved back to fit, so that all have one size.
        last = max(end - size, start)
        origins = list(range(start, last + 1, size - overlap))
        if last - origins[-1] > MIN_STRIP_FRACTION * size:
            origins.append(last)
        return [(origin, min(origin + size, end)) for origin in origins]

    for region in site.regions:
        left, top, right, bottom = map(round, region.bounds)
        for (y0, y1), (x0, x1) in product(compute_spans(top, bottom), compute_spans(left, right)):
            ground = region.intersection(shapely.box(x0, y0, x1, y1))
            if ground.area > MIN_STRIP_FRACTION * (x1 - x0) * (y1 - y0) > 0:
                yield Window(x0, y0, x1, y1), ground


def _clip_crowns(ground: shapely.Geometry, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the boxes with at least MIN_VISIBLE_FRACTION on `ground`, and those boxes clipped to it."""
    bounds = ground.bounds
    rows = np.flatnonzero((boxes[:, :2] < bounds[2:]).all(axis=1) & (boxes[:, 2:] > bounds[:2]).all(axis=1))
    polygons = shapely.box(*boxes[rows].T)
    visible = shapely.intersection(polygons, ground)
    keep_mask = shapely.area(visible) >= MIN_VISIBLE_FRACTION * shapely.area(polygons)
    return rows[keep_mask], shapely.bounds(visible[keep_mask])
