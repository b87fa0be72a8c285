"""The detection pipeline, shared by HTTP requests, jobs, the command line and the Python API.

It has three stages: `open_tiled_image` validates the request and divides the image into blocks of tiles,
`detect_blocks` runs blocks through the engine, and `complete_detection` merges their detections into a result.
`detect_trees` runs all three. A job calls the stages itself, so that several workers can share one image's blocks.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from crowncount.engines.hardware import count_usable_cores
from crowncount.engines.model import Model
from crowncount.engines.runtime import Candidates, InferenceRequest, Precision
from crowncount.errors import BadInput, TooLarge
from crowncount.survey.blocks import Block, BlockDetections, TiledImage
from crowncount.survey.detection.tiling import Cell
from crowncount.survey.export.formats import FORMATS, check_format_supported
from crowncount.survey.export.picture import get_picture_size
from crowncount.survey.geo.plots import Plots
from crowncount.survey.imagery.canopy_grid import map_canopy
from crowncount.survey.imagery.height_model import CanopyHeightModel
from crowncount.survey.imagery.heights import check_coverage, measure_heights, measure_photo_ground
from crowncount.survey.imagery.opening import ImageInput, is_jpeg, open_image
from crowncount.survey.imagery.photo import Photo
from crowncount.survey.imagery.source import ImageSource
from crowncount.survey.inventory.result import Result
from crowncount.survey.options import Options, SurveySettings
from crowncount.survey.records.grids import CanopyGrid
from crowncount.survey.remote import get_display_path

_MAX_BLOCKS_IN_FLIGHT = 4  # later blocks are read while earlier ones are in the engine
_MAX_CANDIDATES_ON_EVENT_LOOP = 1000


class InferenceEngine(Protocol):
    @property
    def backend(self) -> str: ...

    async def get_precision(self, model: Model) -> Precision: ...

    async def infer(self, request: InferenceRequest, /) -> Candidates: ...


@dataclass(frozen=True)
class DetectionRequest:
    """One image to survey, with the model, options and supporting files to use."""

    image: ImageInput | Callable[[], ImageSource]  # a callable opens the image, as for a site made of many files
    model: Model
    options: Options
    plots: Plots | None = None
    formats: Collection[str] = ()  # the output formats that the result must support
    deadline: float | None = None  # on time.monotonic(), for the first block to start; a started image is finished
    progress: Callable[[int, int], None] | None = None  # receives the number of finished tiles and the total
    heights: CanopyHeightModel | None = None
    keep_low_confidence: bool = False  # keeps detections below the threshold, so that it can be lowered later
    background: bool = False  # yields the engine to interactive requests
    on_block_read: Callable[[Block], None] | None = None  # receives each block of a raster, off the event loop
    name_species: Callable[[Result, ImageSource], Result] | None = None  # applies a classifier, off the event loop


async def detect_trees(request: DetectionRequest, engine: InferenceEngine, settings: SurveySettings) -> Result:
    slow_to_open = not is_jpeg(request.image) or bool(request.heights) or request.options.within_plots
    image = await run_in_thread_if(slow_to_open, open_tiled_image, request, settings)
    try:
        detections = await detect_blocks(request, image, engine, image.blocks)
        return await complete_detection(request, image, engine, detections)
    finally:
        # Closing a raster blocks until any abandoned read has returned.
        await run_in_thread_if(image.source.block_shape is not None, image.source.close)


def open_tiled_image(request: DetectionRequest, settings: SurveySettings) -> TiledImage:
    """Open the image, or raise BadInput if the request cannot be met. The caller closes the image's `source`."""
    options = request.options
    source = request.image() if callable(request.image) else open_image(request.image, options, settings)
    try:
        _check_ground(request, source)
        if request.heights and isinstance(source, Photo) and source.ground.min_scale:
            source.ground = measure_photo_ground(request.heights, source, options)
        # A GeoPackage may later be compared with another survey, which looks for missed trees among these.
        keep_low_confidence = request.keep_low_confidence or options.gaps or "gpkg" in request.formats
        image = TiledImage(source, request.model, options, keep_low_confidence)
        in_memory = isinstance(request.image, bytes)
        _check_scaled_size(image, 4 * settings.max_pixels if in_memory else settings.max_mosaic_pixels)
        if options.within_plots and request.plots:
            image.restrict_to_plots(request.plots)
    except BaseException:
        source.close()
        raise
    return image


async def detect_blocks(
    request: DetectionRequest, image: TiledImage, engine: InferenceEngine, blocks: Sequence[list[Cell]]
) -> list[BlockDetections]:
    """Read some of `image.blocks`, run them through the engine, and return their detections in the same order."""
    finished_tiles, deadline = 0, request.deadline

    async def detect_block(block: Block, tile_count: int, deadline: float | None) -> BlockDetections:
        nonlocal finished_tiles
        candidates = await engine.infer(image.build_request(block, deadline, request.background)) if block.cells else []
        slow = (
            tile_count > 1
            or block.region.valid is not None
            or sum(map(len, candidates)) > _MAX_CANDIDATES_ON_EVENT_LOOP
        )
        detections = await run_in_thread_if(slow, image.collect_detections, block, candidates)
        finished_tiles += tile_count
        if request.progress:
            request.progress(finished_tiles, image.tile_count)
        return detections

    if image.source.block_shape is None:
        return [await detect_block(image.read_block(cells), len(cells), deadline) for cells in blocks]
    finished: list[BlockDetections] = []
    running: deque[asyncio.Task[BlockDetections]] = deque()
    # A GPU consumes more pixels than one core decodes. With a CPU engine, more readers would only take more memory.
    reader_count = count_usable_cores() if engine.backend == "tensorrt" and image.source.reads_in_parallel else 1
    readers = ThreadPoolExecutor(reader_count)
    reads = ((cells, readers.submit(image.read_block, cells)) for cells in blocks)
    reading: deque[tuple[list[Cell], Future[Block]]] = deque()
    try:
        for _ in range(len(blocks)):
            reading.extend(islice(reads, reader_count - len(reading)))
            cells, read = reading.popleft()
            start_time = time.monotonic()
            block = await asyncio.wrap_future(read)
            if deadline:  # it limits time spent queued, so time spent reading is added back
                deadline += time.monotonic() - start_time
            running.append(asyncio.create_task(detect_block(block, len(cells), deadline)))
            if request.on_block_read:
                await asyncio.to_thread(request.on_block_read, block)
            if block.cells:
                deadline = None
            while running and (len(running) >= max(_MAX_BLOCKS_IN_FLIGHT, reader_count // 2) or running[0].done()):
                finished.append(await running.popleft())
        return finished + await asyncio.gather(*running)
    finally:
        readers.shutdown(wait=False, cancel_futures=True)
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)


async def complete_detection(
    request: DetectionRequest, image: TiledImage, engine: InferenceEngine, detections: list[BlockDetections]
) -> Result:
    """Merge the detections of all the image's blocks, and add the requested heights, plots and preview."""
    precision = await engine.get_precision(request.model)
    slow = len(image.grid) > 1 or bool(image.grid.tile or request.plots or request.heights or request.options.gaps)
    result = await run_in_thread_if(slow, _build_result, request, image, detections, engine.backend, precision)
    if request.name_species:
        result = await asyncio.to_thread(request.name_species, result, image.source)
    if any(FORMATS[format].shows_image for format in request.formats):
        size = get_picture_size(image.source.width, image.source.height)
        result = replace(result, preview=await asyncio.to_thread(image.source.read_preview, size))
    return replace(result, file=get_display_path(request.image)) if isinstance(request.image, str | Path) else result


async def run_in_thread_if[T](slow: bool, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in a thread if it is `slow`. For a single tile, switching threads costs more than the call."""
    return await asyncio.to_thread(function, *arguments) if slow else function(*arguments)


def _build_result(
    request: DetectionRequest, image: TiledImage, detections: list[BlockDetections], backend: str, precision: Precision
) -> Result:
    result = image.build_result(detections, backend, precision)
    if result.ground.min_scale:  # the result has a range in its place
        result = replace(result, area_ha=None)
    if request.heights:
        heights = measure_heights(
            request.heights, result.ground, (result.width, result.height), result.detections.boxes
        )
        trees, notes = replace(result.detections, heights_m=heights.heights_m), (*result.notes, *heights.warnings)
        options = result.options | {"heights": True}
        result = replace(result, detections=trees, height_grid=heights.grid, options=options, notes=notes)
    if request.options.gaps:
        result = replace(result, canopy_grid=CanopyGrid(map_canopy(image.source, result.boxes)))
    return result.with_plots(request.plots) if request.plots else result


def _check_ground(request: DetectionRequest, source: ImageSource) -> None:
    ground = source.ground
    for format in request.formats:
        check_format_supported(format, ground, request.plots is not None)
    if ground.placement is None and (request.plots or request.heights):
        purpose = "counted by plot" if request.plots else "given heights"
        raise BadInput(f"The image cannot be {purpose}: {ground.why_unmapped}.")
    if request.options.within_plots and not request.plots:
        raise BadInput("`within_plots` needs `plots`. Supply their polygons.", parameter="plots")
    for name in ("min_height_m", "heights_unit"):
        if getattr(request.options, name) is not None and not request.heights:
            raise BadInput(f"`{name}` needs `heights`, a canopy height model.", parameter=name)
    for name in ("row_spacing_m", "tree_spacing_m"):
        if getattr(request.options, name) and not request.options.gaps:
            raise BadInput(f"`{name}` needs `gaps`.", parameter=name)
    if request.options.gaps and not ground.pixel_area_m2:
        raise BadInput("`gaps` needs an image of known resolution, taken straight down. Set `gsd_m`.")
    if request.heights:
        check_coverage(request.heights, [source])


def _check_scaled_size(image: TiledImage, max_pixels: int) -> None:
    width, height = image.grid.size
    if width * height > max_pixels or len(image.grid) > 100 + max_pixels / 100_000:
        raise TooLarge(
            f"At the model's scale the image would be {width} x {height} pixels in {len(image.grid):,} tiles, "
            "which is over the limit. Check `gsd_m` and `scale`."
        )
