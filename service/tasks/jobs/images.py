"""Opens a job's images, to survey them and later to show any region of them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path

import numpy as np
import simplejpeg

from crowncount.errors import BadInput, Conflict, TooLarge
from crowncount.service.settings import Settings
from crowncount.service.store.state import Store
from crowncount.service.store.storage import Storage
from crowncount.service.tasks.jobs import results
from crowncount.service.tasks.jobs.spec import (
    JobSpec,
    get_heights_key,
    get_image_key,
    get_picture_key,
    get_plots_key,
    get_site_key,
)
from crowncount.service.tasks.lifecycle import get_task_prefix
from crowncount.survey.export import report
from crowncount.survey.export.formats import FORMATS
from crowncount.survey.export.picture import get_picture_size
from crowncount.survey.geo.plots import Plots
from crowncount.survey.imagery.height_model import CanopyHeightModel
from crowncount.survey.imagery.opening import is_windowed, open_image
from crowncount.survey.imagery.source import ImageSource, read_crop
from crowncount.survey.inventory.result import Result
from crowncount.survey.inventory.survey import Survey
from crowncount.survey.pipeline import DetectionRequest
from crowncount.survey.remote import RemoteFile
from crowncount.survey.site.layout import SiteLayout
from crowncount.survey.site.opening import open_site

IMAGES_NOT_STORED = "This survey was made by an earlier release, which did not keep its images. Survey them again."
MAX_PICTURE_PX = 2048
_MAX_BOX_PX = 16_384
_DOWNLOAD_CHUNK_BYTES = 8 << 20


class JobImages(Sequence[Path | RemoteFile]):
    """A job's images. As a sequence, they are the files of a site, which `survey.site` opens many times each."""

    def __init__(self, store: Store, job_id: str, spec: JobSpec) -> None:
        self._store, self._job_id, self._spec = store, job_id, spec
        self._remote_files: dict[int, RemoteFile] = {}

    def __len__(self) -> int:
        return len(self._spec.images)

    def __getitem__(self, index: int) -> Path | RemoteFile:  # type: ignore[override]
        """A remote raster is read by ranges. A remote photo is read whole, and so is downloaded once."""
        if (image := self._spec.images[index]).source:
            if index not in self._remote_files:
                self._remote_files[index] = image.connect_source(self._store.settings)
            if _is_read_by_windows(self._remote_files[index]):
                return self._remote_files[index]
        return self.get_local_path(index)

    def get_local_path(self, index: int) -> Path:
        """Return an image's file on this machine, downloading it on first use if it is stored elsewhere."""
        files, image, key = self._store.files, self._spec.images[index], get_image_key(self._job_id, index)
        if image.source:
            file = files.cache_file(key, lambda: _read_chunks(image.connect_source(self._store.settings)))
        else:
            file = files.get_local_path(key)
        if file.is_relative_to(files.cache_directory):
            os.utime(files.cache_directory / get_task_prefix(self._job_id))  # cleanup keeps recently used copies
        check_fits_memory(file, self._store.settings)
        return file

    def open_source(self, index: int) -> ImageSource:
        """Open the image behind one of the job's results. The caller closes it."""
        spec, settings = self._spec, self._store.settings
        if spec.as_one:
            return open_site(_load_site_layout(self._store.files, self._job_id), self, spec.options, settings)
        image = spec.images[index]
        return open_image(
            image.connect_source(settings) if image.source else self.get_local_path(index), spec.options, settings
        )

    def load_plots(self) -> Plots | None:
        if self._spec.adapted_from and self._spec.options.within_plots:
            return results.load_latest_revision(self._store, self._spec.adapted_from).survey.plots
        return _load_plots(self._store.files, self._job_id) if self._spec.has_plots else None

    @cached_property
    def _heights(self) -> CanopyHeightModel | None:
        spec = self._spec
        if spec.heights_source:
            return CanopyHeightModel(
                spec.heights_source.connect_source(self._store.settings), spec.options.heights_unit
            )
        if spec.has_heights:
            path = self._store.files.get_local_path(get_heights_key(self._job_id))
            return CanopyHeightModel(path, spec.options.heights_unit, "The heights file")
        return None

    def build_request(self, index: int) -> DetectionRequest:
        spec = self._spec
        formats = () if spec.format == "plots_csv" else (spec.format,)  # any plots were checked with the request
        return DetectionRequest(
            partial(self.open_source, index),
            spec.model,
            spec.options,
            self.load_plots(),
            formats,
            heights=self._heights,
            keep_low_confidence=True,
            background=True,
        )

    def prepare_export(self, survey: Survey, format: str) -> Survey:
        """Return `survey` with what `format` needs from the job: its id and metadata, and any overview pictures."""

        def attach_overview(result: Result) -> Result:
            result = replace(result, preview=self._read_overview_pixels(result.image_index or 0))
            return replace(result, preview=report.shrink_preview(result)) if survey.is_set else result

        exported = survey.map_results(attach_overview) if FORMATS[format].shows_image else survey
        return replace(exported, job_id=self._job_id, job_metadata=self._spec.metadata)

    def read_overview_jpeg(self, index: int) -> bytes:
        """Return a JPEG of a whole image. A photo's is made on demand, since that takes longer than detection."""
        files, key = self._store.files, get_picture_key(self._job_id, index)
        return files.read_bytes(key) if files.has_file(key) else encode_jpeg(self._read_preview(index))

    def _read_overview_pixels(self, index: int) -> np.ndarray:
        files, key = self._store.files, get_picture_key(self._job_id, index)
        return simplejpeg.decode_jpeg(files.read_bytes(key)) if files.has_file(key) else self._read_preview(index)

    def _read_preview(self, index: int) -> np.ndarray:
        with closing(self.open_source(index)) as source:
            return source.read_preview(get_picture_size(source.width, source.height))

    def crop_jpeg(self, index: int, box: Sequence[int]) -> bytes:
        """Return a JPEG of `box`, at full resolution unless a side would exceed `MAX_PICTURE_PX`."""
        if not self._spec.has_images:
            raise Conflict(IMAGES_NOT_STORED)
        left, top, right, bottom = box
        sides = right - left, bottom - top
        if max(sides) > _MAX_BOX_PX:
            raise BadInput(f"The `box` of a picture can be {_MAX_BOX_PX:,} pixels a side at most.")
        scale = min(MAX_PICTURE_PX / max(sides), 1)
        width, height = (max(round(side * scale), 1) for side in sides)
        with closing(self.open_source(index)) as source:
            if right <= 0 or bottom <= 0 or left >= source.width or top >= source.height:
                raise BadInput(f"The `box` lies outside the image, which is {source.width} x {source.height} pixels.")
            return encode_jpeg(read_crop(source, box, (width, height)))


def _is_read_by_windows(file: Path | RemoteFile) -> bool:
    with file.open("rb") as stream:
        return is_windowed(stream.read(64))


def check_fits_memory(file: Path, settings: Settings) -> None:
    if not _is_read_by_windows(file) and file.stat().st_size > settings.max_body_bytes:
        raise TooLarge(
            f"Only a TIFF or a JPEG 2000 may be larger than {settings.max_body_bytes:,} bytes: others are read whole."
        )


def _read_chunks(file: RemoteFile) -> Iterator[bytes]:
    with file.open() as stream:
        while chunk := stream.read(_DOWNLOAD_CHUNK_BYTES):
            yield chunk


def encode_jpeg(pixels: np.ndarray) -> bytes:
    return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), 85, colorsubsampling="420")


@lru_cache(maxsize=4)
def _load_site_layout(files: Storage, job_id: str) -> SiteLayout:
    return SiteLayout.from_bytes(files.read_bytes(get_site_key(job_id)))


@lru_cache(maxsize=16)
def _load_plots(files: Storage, job_id: str) -> Plots:
    return Plots.read(files.read_bytes(get_plots_key(job_id)))
