"""Runs detection in the calling process, for the Python API and the command line."""

import asyncio
import atexit
import logging
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from crowncount.engines.backbone.runner import Backbone
from crowncount.engines.batcher import Batcher
from crowncount.engines.devices import open_runtime
from crowncount.engines.hardware import choose_gpus, list_devices
from crowncount.engines.model import BUNDLED_MODEL, Model
from crowncount.engines.runtime import Candidates, InferenceRequest, Precision, Runtime
from crowncount.errors import BadImage, BadInput, CrowncountError
from crowncount.survey.export.formats import get_format
from crowncount.survey.geo.plots import Plots
from crowncount.survey.imagery.height_model import CanopyHeightModel
from crowncount.survey.imagery.opening import ImageInput
from crowncount.survey.inventory.result import Result
from crowncount.survey.options import Options, SurveySettings
from crowncount.survey.pipeline import DetectionRequest, detect_trees
from crowncount.survey.remote import resolve_file
from crowncount.survey.site.opening import fit_site, open_site
from crowncount.survey.species.classifier import Classifier
from crowncount.survey.species.naming import apply_classifier

log = logging.getLogger("crowncount.survey")
_MAX_READ_AHEAD_BYTES = 256 << 20
Image = TypeVar("Image", bound=ImageInput)
DetectOptions = dict[str, Any]  # values for the fields of `Options`


class LocalEngine:
    """An engine with one batcher for each device. A request goes to the batcher with the lowest load."""

    def __init__(self, runtimes: list[Runtime]) -> None:
        self.backend = runtimes[0].backend
        self.capacity = sum(runtime.stream_count * runtime.max_batch_size for runtime in runtimes)
        self._runtimes = runtimes
        self._batchers = [Batcher(runtime) for runtime in runtimes]

    async def get_precision(self, model: Model) -> Precision:
        return self._runtimes[0].get_precision(model.sha256)

    async def infer(self, request: InferenceRequest) -> Candidates:
        batcher = min(self._batchers, key=lambda batcher: batcher.pending_load)
        return await asyncio.wrap_future(batcher.submit_request(request))

    def close(self) -> None:
        for batcher, runtime in zip(self._batchers, self._runtimes, strict=True):
            batcher.close()
            runtime.close()


class BaseDetector:
    """A model, loaded on every visible GPU or else on the CPU. Threads may share it, and their tiles share batches."""

    def __init__(self, model: str | Path | None = None, device: Literal["auto", "gpu", "cpu"] | None = None) -> None:
        self.model = Model.load(model or BUNDLED_MODEL)
        self._settings = SurveySettings.resolve(device=device)
        gpus = choose_gpus(self._settings.device)
        self._engine = LocalEngine([open_runtime(gpu, [self.model], self._settings) for gpu in list_devices(gpus)])
        self._backbone: Backbone | None = None  # loaded when a classifier is first used
        self._backbone_lock = threading.Lock()
        # A private event loop, so that this works whether or not the caller runs one (as Jupyter does).
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="crowncount_detector", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def detect(
        self,
        image: ImageInput,
        *,
        plots: Plots | str | Path | None = None,
        heights: str | Path | None = None,
        formats: Collection[str] = (),
        classifier: Classifier | str | Path | None = None,
        progress: Callable[[int, int], None] | None = None,
        **options: Any,
    ) -> Result:
        """Find the trees in a file, its bytes, or an array of uint8 RGB pixels.

        `formats` names the formats that the result will be saved in. An unsupported one then fails before detection,
        and one that shows the image, such as "jpeg" or "html", keeps a preview. `heights` is a canopy height model.
        `classifier` names the species: it is a `Classifier`, the path of one, or "bundled".
        """
        report_progress = (lambda _, done, total: progress(done, total)) if progress else None
        ((_, outcome),) = self.detect_many(
            [image],
            plots=plots,
            heights=heights,
            formats=formats,
            classifier=classifier,
            progress=report_progress,
            **options,
        )
        if isinstance(outcome, BadInput):
            raise outcome
        return outcome

    def detect_many(
        self,
        images: Iterable[Image],
        *,
        plots: Plots | str | Path | None = None,
        heights: str | Path | None = None,
        formats: Collection[str] = (),
        classifier: Classifier | str | Path | None = None,
        progress: Callable[[Image, int, int], None] | None = None,
        **options: Any,
    ) -> Iterator[tuple[Image, Result | BadInput]]:
        """Yield each image in order, with its result or its BadInput error. Later images are read ahead."""
        request = self._build_request(plots, heights, formats, classifier, options)
        running: deque[tuple[Image, int, Future[Result]]] = deque()
        preview_formats = [format for format in formats if get_format(format).shows_image]
        max_running = 4 if preview_formats else 4 * self._engine.capacity
        running_bytes = 0

        def pop_oldest_outcome() -> tuple[Image, Result | BadInput]:
            nonlocal running_bytes
            image, size, future = running[0]
            running_bytes -= size
            try:
                outcome: Result | BadInput = future.result()
            except BadInput as error:
                outcome = error
            except _CallbackError as error:
                raise error.args[0] from None
            except CrowncountError, CancelledError:
                raise
            except Exception as error:  # a library's failure on one file must not lose the other results
                log.exception("Detection failed with an unexpected error.")
                outcome = BadImage(f"The image could not be processed: {error!r}.")
            running.popleft()
            return image, outcome

        try:
            for image in images:
                image_request = replace(
                    request, image=image, progress=progress and partial(_report_progress, progress, image)
                )
                future = asyncio.run_coroutine_threadsafe(
                    detect_trees(image_request, self._engine, self._settings), self._loop
                )
                running.append((image, _estimate_memory_bytes(image), future))
                running_bytes += running[-1][1]
                while len(running) >= max_running or (running_bytes > _MAX_READ_AHEAD_BYTES and len(running) > 1):
                    yield pop_oldest_outcome()
            while running:
                yield pop_oldest_outcome()
        finally:
            for _, _, future in running:
                future.cancel()

    def detect_as_one(
        self,
        files: Iterable[str | Path],
        *,
        plots: Plots | str | Path | None = None,
        heights: str | Path | None = None,
        formats: Collection[str] = (),
        classifier: Classifier | str | Path | None = None,
        progress: Callable[[int, int], None] | None = None,
        **options: Any,
    ) -> Result:
        """Count the tiles of a mosaic, or the overlapping photos of a flight, as one image with each tree once.

        `progress` runs from start to end twice: as the files are placed, and as they are counted.
        """
        request = self._build_request(plots, heights, formats, classifier, options)
        paths = [resolve_file(file, self._settings) for file in files]
        site = fit_site(paths, request.options, self._settings, progress=progress)
        request = replace(
            request, image=partial(open_site, site, paths, request.options, self._settings), progress=progress
        )
        future = asyncio.run_coroutine_threadsafe(detect_trees(request, self._engine, self._settings), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def close(self) -> None:
        if self._loop.is_closed():
            return
        atexit.unregister(self.close)
        self._engine.close()
        asyncio.run_coroutine_threadsafe(_wait_for_pending_tasks(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        if self._backbone:
            self._backbone.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _build_request(
        self,
        plots: Plots | str | Path | None,
        heights: str | Path | None,
        formats: Collection[str],
        classifier: Classifier | str | Path | None,
        options: DetectOptions,
    ) -> DetectionRequest:
        """Validate the arguments that all images share, and return a request that has no image yet."""
        if self._loop.is_closed():
            raise CrowncountError("The detector is closed.")
        parsed = Options.parse(options)
        for format in formats:
            get_format(format)
        height_model = CanopyHeightModel(heights, parsed.heights_unit) if heights else None
        plots = Plots.read(plots) if isinstance(plots, str | Path) else plots
        request = DetectionRequest(b"", self.model, parsed, plots, formats, heights=height_model)
        if classifier is None:
            return request
        if not isinstance(classifier, Classifier):
            classifier = Classifier.load(classifier)
        with self._backbone_lock:
            self._backbone = self._backbone or Backbone(self._settings)
        return replace(request, name_species=partial(apply_classifier, classifier, self._backbone))


class _CallbackError(Exception):
    """Wraps an exception from the caller's progress callback, so that it is not reported as a bad image."""


def _report_progress[Image: ImageInput](
    progress: Callable[[Image, int, int], None], image: Image, done: int, total: int
) -> None:
    try:
        progress(image, done, total)
    except Exception as error:
        raise _CallbackError(error) from error


async def _wait_for_pending_tasks() -> None:
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)


def _estimate_memory_bytes(image: ImageInput) -> int:
    """Estimate the memory needed for an image. A TIFF is decoded as it is read, and takes many times its size."""
    if isinstance(image, str | Path):
        with suppress(OSError):
            return Path(image).stat().st_size * (10 if Path(image).suffix.lower() in (".tif", ".tiff") else 1)
        return 0
    return len(image) if isinstance(image, bytes) else getattr(image, "nbytes", 0)
