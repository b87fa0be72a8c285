"""Writes a finished job's result under its `output` prefix, in a directory named after the job.

The manifest is written last, so a reader that finds it knows that every file it names is complete.
"""

import io
from collections.abc import Callable
from functools import lru_cache
from typing import Any, BinaryIO

import orjson
from obstore import exceptions

from crowncount.errors import BadInput, Unavailable
from crowncount.service.store.s3_bucket import S3Bucket
from crowncount.service.store.state import Store
from crowncount.service.store.tables import Task
from crowncount.service.tasks.jobs import export_process, results
from crowncount.service.tasks.jobs.images import JobImages
from crowncount.service.tasks.jobs.spec import JobSpec
from crowncount.survey.export import formats
from crowncount.survey.inventory.survey import Survey

_MANIFEST_NAME = "manifest.json"
_PERMANENT_ERRORS = (
    exceptions.InvalidPathError,
    exceptions.NotFoundError,
    exceptions.PermissionDeniedError,
    exceptions.UnauthenticatedError,
)


class JobOutput:
    def __init__(self, store: Store, job: Task) -> None:
        self._store, self._job, self._spec = store, job, JobSpec(**job.spec)
        self._url = f"{self._spec.output}{job.id}/"
        bucket_name, _, self._prefix = self._url.partition("://")[2].partition("/")
        self._bucket = _open_bucket(store, bucket_name)

    def check_writable(self) -> None:
        self._bucket.check_writable(self._prefix + _MANIFEST_NAME)

    def write_survey(self, survey: Survey, check_cancelled: Callable[[], None]) -> list[str]:
        """Write the trees, any table of plots and the manifest, and return their URLs in that order."""
        self._bucket.abort_multipart_uploads(self._prefix)  # left by an attempt that was killed
        names = {self._spec.format: "trees" + formats.FORMATS[self._spec.format].suffixes[0]}
        if survey.plots:
            names["plots_csv"] = "plots.csv"
        files = []
        for format, name in names.items():
            with self._render_survey(survey, format, check_cancelled) as content:
                size = self._put_file(name, content, formats.FORMATS[format].media_type)
            files.append({"url": self._url + name, "format": format, "bytes": size})
        check_cancelled()
        manifest = orjson.dumps(self._build_manifest(survey) | {"files": files}, option=orjson.OPT_INDENT_2)
        self._put_file(_MANIFEST_NAME, io.BytesIO(manifest), "application/json")
        return [self._url + name for name in (*names.values(), _MANIFEST_NAME)]

    def _render_survey(self, survey: Survey, format: str, check_cancelled: Callable[[], None]) -> BinaryIO:
        survey = JobImages(self._store, self._job.id, self._spec).prepare_export(survey, format)
        if sum(result.count for result in survey.results) <= export_process.MAX_IN_PROCESS_TREES:
            return io.BytesIO(formats.render_survey(survey, format))
        return export_process.export_survey(self._store.disk, survey, format, False, check_cancelled)

    def _build_manifest(self, survey: Survey) -> dict[str, Any]:
        model = self._spec.model
        return results.summarize_survey(survey) | {
            "job_id": self._job.id,
            "name": self._job.name,
            "model": {"name": model.name, "version": model.version, "sha256": model.sha256},
            "options": self._spec.options.model_dump(mode="json", exclude_defaults=True),
            "metadata": self._spec.metadata,
            "images": [
                {"name": image.name, "bytes": image.bytes, "etag": image.digest if image.source else None}
                for image in self._spec.images
            ],
            "failures": [{"file": file, "error": error} for file, error in survey.failures or ()],
        }

    def _put_file(self, name: str, content: BinaryIO, media_type: str) -> int:
        try:
            return self._bucket.put_object(self._prefix + name, content, media_type)
        except (FileNotFoundError, ValueError, *_PERMANENT_ERRORS) as error:
            raise BadInput(f"{self._url}{name} cannot be written: {type(error).__name__}.") from error
        except exceptions.BaseError as error:
            raise Unavailable(f"{self._url} cannot be reached.", 5) from error


@lru_cache(maxsize=16)
def _open_bucket(store: Store, name: str) -> S3Bucket:
    return S3Bucket(name, store.settings)
