"""Runs a job's images through the stages of `survey.pipeline`, and stores the output of each part."""

import logging
import math
import threading
from collections.abc import Coroutine, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from crowncount.errors import BadInput
from crowncount.service.store.state import Store
from crowncount.service.store.tables import Task
from crowncount.service.tasks.background_engine import BackgroundEngine
from crowncount.service.tasks.jobs.images import JobImages, encode_jpeg
from crowncount.service.tasks.jobs.parts import PART_BLOCKS, PartialResult, assemble_overview
from crowncount.service.tasks.jobs.spec import (
    JobSpec,
    get_image_result_key,
    get_model_key,
    get_part_key,
    get_picture_key,
    get_site_key,
)
from crowncount.service.tasks.progress import TaskProgress
from crowncount.survey import pipeline
from crowncount.survey.blocks import Block, TiledImage
from crowncount.survey.export.picture import get_picture_size
from crowncount.survey.inventory import stored
from crowncount.survey.inventory.result import Result
from crowncount.survey.inventory.survey import Survey
from crowncount.survey.site.opening import fit_site

log = logging.getLogger("crowncount.worker")
_SITE_FITTING_FRACTION = 0.4  # of the progress of a job that first aligns its files
_MAX_PARTS_MERGED_CONCURRENTLY = 16
_large_merge_lock = threading.Lock()  # merging holds all of an image's detections in memory


class JobDetector:
    """One job's images, for the duration of one step."""

    def __init__(self, store: Store, engine: BackgroundEngine, job: Task) -> None:
        self._settings, self._files, self._engine, self._job_id = store.settings, store.files, engine, job.id
        self.spec, self.progress = JobSpec(**job.spec), TaskProgress(store, job.id)
        self._images = JobImages(store, job.id, self.spec)
        self._image_fraction = 1 - _SITE_FITTING_FRACTION if self.spec.as_one else 1 / len(self.spec.images)

    def load_model(self) -> None:
        path = self._files.get_local_path(get_model_key(self._job_id, self.spec))
        self._run_coroutine(self._engine.load_model(replace(self.spec.model, path=path)))

    def survey_if_small(self, image_index: int) -> int:
        """Survey an image that needs only one part and return 0, or return a larger image's number of parts."""
        if self._files.has_file(key := get_image_result_key(self._job_id, image_index)):
            return 0
        if self.spec.as_one:
            self._fit_site()
        with self._record_bad_image(image_index), self._open_image(image_index) as image:
            # An image that can only be read from its first row would be decoded again for every part.
            if _count_parts(image) > 1 and not image.source.forward_only:
                return _count_parts(image)
            part = self._detect_blocks(image_index, image, range(len(image.blocks)))
            result = self._merge_parts(image_index, image, [part])
            self._files.write_bytes(key, stored.to_bytes(Survey([result])))
            self._log_part(image_index, 0)
        return 0

    def survey_part(self, image_index: int, part_index: int) -> None:
        key = get_part_key(self._job_id, image_index, part_index)
        if self._files.has_file(key) or self._files.has_file(get_image_result_key(self._job_id, image_index)):
            return
        with self._record_bad_image(image_index), self._open_image(image_index) as image:
            block_indexes = range(len(image.blocks))[part_index * PART_BLOCKS : (part_index + 1) * PART_BLOCKS]
            self._files.write_bytes(key, self._detect_blocks(image_index, image, block_indexes).to_bytes(image))
            self._log_part(image_index, part_index)

    def load_result(self, image_index: int, name: str) -> Result:
        """Return an image's result with its plots, merging its parts if it has several. Raises its stored BadInput."""
        self.progress.check_cancelled()
        if self._files.has_file(key := get_image_result_key(self._job_id, image_index)):
            content = self._files.read_bytes(key)
            if reason := stored.unpack_archive(content)[0].get("error"):
                raise BadInput(reason)
            result = stored.from_bytes(content).result
        else:
            with self._open_image(image_index) as image:
                part_count = _count_parts(image)
                with _large_merge_lock if part_count > _MAX_PARTS_MERGED_CONCURRENTLY else nullcontext():
                    parts = [self._load_part(image_index, image, index) for index in range(part_count)]
                    result = self._merge_parts(image_index, image, parts)
        return replace(result, file=Path(name)).with_plots(self._images.load_plots())

    @contextmanager
    def _record_bad_image(self, image_index: int) -> Iterator[None]:
        """In a set, store a BadInput as the image's outcome, which skips its other parts. Otherwise fail the job."""
        try:
            yield
        except BadInput as error:
            if self.spec.result_count == 1:
                raise
            content = stored.pack_archive({"error": str(error)}, {})
            self._files.write_bytes(get_image_result_key(self._job_id, image_index), content)

    @contextmanager
    def _open_image(self, image_index: int) -> Iterator[TiledImage]:
        image = pipeline.open_tiled_image(self._images.build_request(image_index), self._settings)
        with closing(image.source):
            yield image

    def _fit_site(self) -> None:
        if self._files.has_file(key := get_site_key(self._job_id)):
            return
        reported = 0.0

        def report_progress(done: int, total: int) -> None:
            nonlocal reported
            fraction = max(_SITE_FITTING_FRACTION * done / total, reported)
            self.progress.add_fraction(fraction - reported)
            reported = fraction
            self.progress.check_cancelled()

        names = [image.name for image in self.spec.images]
        layout = fit_site(self._images, self.spec.options, self._settings, names, report_progress)
        self._files.write_bytes(key, layout.to_bytes())

    def _detect_blocks(self, image_index: int, image: TiledImage, block_indexes: range) -> PartialResult:
        part, source = PartialResult(), image.source

        def store_pictures(block: Block) -> None:
            if isinstance(pixels := block.region.image, np.ndarray):
                part.add_thumbnail(image, block, pixels)
                if block.cells:
                    detail = block_indexes.start + len(part.details)
                    content = encode_jpeg(source.orientation.inverse.orient_pixels(pixels))
                    self._files.write_bytes(get_picture_key(self._job_id, image_index, detail), content)
                    box = image.to_source_pixels(np.array(block.region.window, float))
                    part.details.append([detail, *box.tolist()])

        overview_is_downscaled = get_picture_size(source.width, source.height)[0] < source.width
        request = replace(
            self._images.build_request(image_index),
            progress=lambda *_: self.progress.add_fraction(self._image_fraction / len(image.blocks)),
            on_block_read=store_pictures if overview_is_downscaled else None,
        )
        blocks = [image.blocks[index] for index in block_indexes]
        part.detections = self._run_coroutine(pipeline.detect_blocks(request, image, self._engine, blocks))
        part.warnings = source.warnings
        return part

    def _load_part(self, image_index: int, image: TiledImage, part_index: int) -> PartialResult:
        self.progress.check_cancelled()
        content = self._files.read_bytes(get_part_key(self._job_id, image_index, part_index))
        return PartialResult.from_bytes(content, image)

    def _merge_parts(self, image_index: int, image: TiledImage, parts: list[PartialResult]) -> Result:
        """Return an image's result without plots. Its overview is stored too, unless it is an uploaded photo."""
        if image.source.block_shape or self.spec.images[image_index].source:
            self._store_overview(image_index, image, parts)
        request = replace(self._images.build_request(image_index), plots=None, formats=())
        detections = [block for part in parts for block in part.detections]
        result = self._run_coroutine(pipeline.complete_detection(request, image, self._engine, detections))
        notes = [*(warning for part in parts for warning in part.warnings), *result.notes]
        details = tuple(detail for part in parts for detail in part.details)
        return replace(result, notes=tuple(dict.fromkeys(notes)), pictures=details)

    def _store_overview(self, image_index: int, image: TiledImage, parts: list[PartialResult]) -> None:
        size = get_picture_size(image.source.width, image.source.height)
        if (overview := assemble_overview(parts, size)) is None:
            overview = image.source.read_preview(size, self.progress.check_cancelled)
        if overview.shape[1] > size[0]:
            overview = cv2.resize(overview, size, interpolation=cv2.INTER_AREA)
        self._files.write_bytes(get_picture_key(self._job_id, image_index), encode_jpeg(overview))

    def _log_part(self, image_index: int, part_index: int) -> None:
        log.info("Surveyed a part", extra={"fields": {"job": self._job_id, "image": image_index, "part": part_index}})

    def _run_coroutine[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self._engine.run_coroutine(coroutine, self.progress.check_cancelled)


def _count_parts(image: TiledImage) -> int:
    return math.ceil(len(image.blocks) / PART_BLOCKS)
