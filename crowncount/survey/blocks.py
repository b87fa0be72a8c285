"""Divides an image into blocks of tiles, builds their inference requests, and merges their detections."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
import shapely
from rasterio import features

from crowncount.engines.model import Model
from crowncount.engines.pixels import downscale_image
from crowncount.engines.runtime import Candidates, InferenceRequest, Precision
from crowncount.survey.detection import merging
from crowncount.survey.detection.plot_extent import PlotExtent
from crowncount.survey.detection.scale import choose_scale
from crowncount.survey.detection.threshold import MIN_THRESHOLD, choose_threshold, has_adaptive_threshold
from crowncount.survey.detection.tiling import Cell, TileGrid, compute_overlap
from crowncount.survey.detection.vegetation import measure_vegetation
from crowncount.survey.geo.plots import Plots
from crowncount.survey.imagery.photo import Photo
from crowncount.survey.imagery.raster import Raster
from crowncount.survey.imagery.source import ImageRegion, ImageSource
from crowncount.survey.imagery.window import Window
from crowncount.survey.inventory.result import Result
from crowncount.survey.options import Options
from crowncount.survey.records.trees import Trees, meets_threshold

LOW_CONFIDENCE_FRACTION = 0.5  # of the threshold: the lowest score that `keep_low_confidence` retains
_OUTLINE_PX = 1024  # the maximum size at which a block's no-data mask is traced
_SPECK_PX = 16


class BlockDetections(NamedTuple):
    """The detections of one block. Blocks are independent, so they can be run in any order and anywhere."""

    crowns: np.ndarray  # the columns of `select_tile_crowns`, then any of `measure_vegetation`
    imaged_px: float
    empty: shapely.Geometry | None  # the outline of its no-data region


@dataclass
class Block:
    region: ImageRegion
    core: Window
    cells: list[Cell]  # those that contain valid pixels
    ndvi: np.ndarray | None = None  # of the region's pixels


class TiledImage:
    """An open image with its scale and its tile grid. `keep_low_confidence` retains detections below the threshold."""

    def __init__(self, source: ImageSource, model: Model, options: Options, keep_low_confidence: bool = False) -> None:
        self.source, self.model = source, model
        self.confidence = model.confidence if options.confidence is None else options.confidence
        self.min_confidence = self.confidence * LOW_CONFIDENCE_FRACTION if keep_low_confidence else self.confidence
        self._chooses_threshold = options.confidence is None and has_adaptive_threshold(model)
        if self._chooses_threshold:
            self.min_confidence = min(self.min_confidence, MIN_THRESHOLD)
        self.iou = model.iou if options.iou is None else options.iou
        self._options = options
        self._scale = choose_scale(source.width, source.height, source.ground, model, options.scale, options.crown_px)
        scaled = self._scale.scale_size(source.width, source.height)
        self._source_scale = np.array([source.width / scaled[0], source.height / scaled[1]] * 2)
        self.grid = TileGrid.cover_image(scaled[::-1] if source.orientation.swap else scaled, model)
        self._extent: PlotExtent | None = None
        # The engine decodes an encoded photo, possibly on a GPU, so its pixels are not in this process.
        has_pixels = not isinstance(source, Photo) or isinstance(source.image, np.ndarray)
        self._measures_vegetation = bool(source.ground.pixel_area_m2) and (has_pixels or options.vigour)

    def restrict_to_plots(self, plots: Plots) -> None:
        """Read and count only the ground in `plots`. Call it before `blocks` is used."""
        source, margin_px = self.source, compute_overlap(self.model) // 2  # as at a seam between tiles
        assert source.ground.placement
        size = source.width, source.height
        self._extent = PlotExtent(plots, source.ground.placement, size, self.to_source_pixels, margin_px)

    @cached_property
    def tile_count(self) -> int:
        return sum(map(len, self.blocks)) if self._extent else len(self.grid)

    @cached_property
    def blocks(self) -> Sequence[list[Cell]]:
        if self.source.block_shape is None:  # a photo is decoded whole for each block
            blocks: Sequence[list[Cell]] = [self.grid.cells]
        else:
            blocks = self.grid.split_into_blocks(*self.source.block_shape)
        return list(filter(None, map(self._extent.select_cells, blocks))) if self._extent else blocks

    def read_block(self, cells: list[Cell]) -> Block:
        if self._extent:
            view, core = self._extent.get_windows(cells)
        else:
            view, core = (
                Window(*cells[0].view[:2], *cells[-1].view[2:]),
                Window(*cells[0].core[:2], *cells[-1].core[2:]),
            )
        region = self.source.read(view, self.grid.size)
        valid_cells = [cell for cell in cells if (valid := region.get_mask(cell.view)) is None or valid.any()]
        if valid_cells and self._measures_vegetation and isinstance(self.source, Raster):
            return Block(region, core, valid_cells, self.source.read_ndvi(view, self.grid.size))
        return Block(region, core, valid_cells)

    def build_request(self, block: Block, deadline: float | None, background: bool) -> InferenceRequest:
        window = block.region.window
        origins = [(cell.x.origin - window.left, cell.y.origin - window.top) for cell in block.cells]
        min_score = (
            self.min_confidence if len(self.grid) == 1 else self.min_confidence * merging.FRAGMENT_SCORE_FRACTION
        )
        return InferenceRequest(
            self.model.sha256,
            block.region.image,
            window.size,
            origins,
            min_score,
            deadline,
            background,
            tile_size=self.grid.tile,
        )

    def collect_detections(self, block: Block, candidates: Candidates) -> BlockDetections:
        tiles = zip(block.cells, candidates, strict=True)
        tile_crowns = [merging.select_tile_crowns(rows, cell, self.grid.size, self.iou) for cell, rows in tiles]
        crowns = np.concatenate(tile_crowns) if tile_crowns else np.empty((0, merging.SEAM_COLUMNS))
        if self._measures_vegetation:
            image, window = block.region.image, block.region.window
            pixels = image if isinstance(image, np.ndarray) else downscale_image(image, window.size)
            boxes = (crowns[:, :4] - window[:2] * 2) * np.tile(np.divide(pixels.shape[1::-1], window.size), 2)
            crowns = np.hstack([crowns, measure_vegetation(pixels, block.ndvi, boxes)])
        core_px = math.prod(block.core.size)
        if (valid := block.region.get_mask(block.core)) is None:
            return BlockDetections(crowns, core_px, None)
        crowns = crowns[block.region.sample_mask(merging.compute_centres(crowns))]
        return BlockDetections(
            crowns, core_px * np.count_nonzero(valid) / valid.size, _trace_empty_ground(valid, block.core)
        )

    def build_result(self, blocks: list[BlockDetections], backend: str, precision: Precision) -> Result:
        source, ground, scale = self.source, self.source.ground, self._scale
        imaged_fraction = sum(block.imaged_px for block in blocks) / math.prod(self.grid.size)
        crowns = blocks[0].crowns
        if len(self.grid) > 1:
            crowns = merging.merge_tile_crowns(
                np.concatenate([block.crowns for block in blocks]), self.grid.size, self.iou
            )
            crowns = crowns[meets_threshold(crowns[:, 4], self.min_confidence)]
        notes = [*source.warnings, *ground.warnings, *scale.warnings]
        boxes = np.minimum(self.to_source_pixels(crowns[:, :4]), (source.width, source.height) * 2)
        empty = self._unite_empty_ground(blocks)
        if self._extent:
            is_inside = self._extent.contains_boxes(boxes)
            boxes, crowns, empty = boxes[is_inside], crowns[is_inside], self._extent.extend_empty(empty)
            imaged_fraction = self._extent.outline.difference(empty).area / (source.width * source.height)
            notes.append("Only the ground inside the plots was surveyed (`within_plots`).")
        if not imaged_fraction:
            notes.append("The image holds no ground: every pixel is empty.")
        confidence = self.confidence
        if self._chooses_threshold:
            confidence = choose_threshold(boxes, crowns[:, 4], imaged_fraction * source.width * source.height)
        applied = {"confidence": confidence, "iou": self.iou, "scale": round(math.sqrt(scale.x * scale.y), 3)}
        detections, index_name = Trees.from_detections(boxes, crowns[:, 4], crowns[:, 5].astype(np.intp)), None
        if self._measures_vegetation:
            box_areas_m2 = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) * (ground.pixel_area_m2 or 0)
            detections = replace(
                detections, crown_areas_m2=box_areas_m2 * crowns[:, -2], vegetation_indexes=crowns[:, -1]
            )
            index_name = "NDVI" if isinstance(source, Raster) and source.get_band_reader().infrared_band else "GLI"
        return Result(
            model=self.model,
            backend=backend,
            precision=precision,
            options=applied | {"scale_source": scale.source} | self._options.model_dump(exclude_defaults=True),
            width=source.width,
            height=source.height,
            ground=ground,
            area_ha=ground.pixel_area_m2
            and float(imaged_fraction * source.width * source.height * ground.pixel_area_m2 / 1e4),
            empty=empty,
            detections=detections,
            vegetation_index_name=index_name,
            min_confidence=self.min_confidence,
            notes=tuple(notes),
        )

    def to_source_pixels(self, boxes: np.ndarray) -> np.ndarray:
        """Convert boxes from the tile grid's pixels to those of the source image."""
        return self.source.orientation.restore_boxes(boxes, *self.grid.size) * self._source_scale

    def _unite_empty_ground(self, blocks: list[BlockDetections]) -> shapely.Geometry | None:
        if not (parts := [block.empty for block in blocks if block.empty is not None]):
            return None
        empty = shapely.union_all(parts).simplify(2)  # removes the pixel steps along diagonal edges
        return shapely.transform(empty, lambda points: self.to_source_pixels(np.tile(points, 2))[:, :2])


def _trace_empty_ground(valid: np.ndarray, core: Window) -> shapely.Geometry | None:
    """Return the outline of the zeros in a mask that covers `core`, ignoring regions under `_SPECK_PX`."""
    if valid.all():
        return None
    if not valid.any():
        return shapely.box(*core)
    size = [math.ceil(side / math.ceil(max(valid.shape) / _OUTLINE_PX)) for side in valid.shape[::-1]]
    empty = (cv2.resize(valid, size, interpolation=cv2.INTER_AREA) < 128).view(np.uint8)
    if empty.size > _SPECK_PX:
        empty = features.sieve(empty, _SPECK_PX)
    outline = shapely.union_all([shapely.geometry.shape(part) for part, _ in features.shapes(empty, empty)])
    return shapely.transform(outline, lambda points: points * core.size / size + core[:2])
