"""The stored description of a job, and the storage keys of its files."""

from typing import Any

from pydantic import BaseModel

from crowncount.engines.model import Model
from crowncount.service.models.storage import get_onnx_key
from crowncount.service.settings import Settings
from crowncount.service.tasks.lifecycle import get_task_prefix, get_temp_prefix
from crowncount.survey.options import FormatName, Options
from crowncount.survey.remote import RemoteFile


class JobImage(BaseModel):
    name: str
    bytes: int
    digest: str | None  # the SHA-256 of a file that was sent, the id of a resumable upload, or the ETag of a source
    source: str | None = None  # its URL, if it is read in place
    resumable: bool = False

    def connect_source(self, settings: Settings) -> RemoteFile:
        """Raises BadInput if the file's ETag has changed since the job was submitted."""
        return RemoteFile.connect(self.source or "", settings, self.digest)


class JobSpec(BaseModel):
    """What a job was submitted with. It is stored as JSON, so a new field needs a default or a migration."""

    model: Model
    options: Options
    format: FormatName
    images: list[JobImage]
    has_plots: bool
    request: dict[str, Any]  # the parameters and file digests that a repeat with the same idempotency key must match
    has_images: bool = True  # False for a job that 0.1.0 finished, which then deleted its images
    has_heights: bool = False
    heights_source: JobImage | None = None  # a canopy height model that is read in place, and so is not stored
    output: str | None = None  # the s3:// prefix to write the result under, ending in a slash
    as_one: bool = False
    metadata: dict[str, str] = {}
    own_model: bool = False  # an adapted model, which is stored with the job and is not among the service's versions
    adapted_from: str | None = None  # the job whose plots and corrections this one inherits

    @property
    def result_count(self) -> int:
        return 1 if self.as_one else len(self.images)


def get_image_key(job_id: str, image: int) -> str:
    return f"{get_task_prefix(job_id)}/images/{image}"


def get_model_key(job_id: str, spec: JobSpec) -> str:
    return f"{get_task_prefix(job_id)}/model.onnx" if spec.own_model else get_onnx_key(spec.model)


def get_heights_key(job_id: str) -> str:
    return f"{get_task_prefix(job_id)}/heights"


def get_site_key(job_id: str) -> str:
    """Return the key of the layout of a job whose files are counted as one site."""
    return f"{get_task_prefix(job_id)}/site"


def get_plots_key(job_id: str) -> str:
    return f"{get_temp_prefix(job_id)}/plots"


def get_replacement_plots_key(job_id: str, digest: str) -> str:
    return f"{get_task_prefix(job_id)}/plots/{digest}"


def get_part_key(job_id: str, image: int, part: int) -> str:
    return f"{get_temp_prefix(job_id)}/parts/{image}-{part}.npz"


def get_image_result_key(job_id: str, image: int) -> str:
    """Return the key of the result of an image that needed only one part, or of the error of any image."""
    return f"{get_temp_prefix(job_id)}/outcomes/{image}.npz"


def get_result_key(job_id: str) -> str:
    return f"{get_task_prefix(job_id)}/result.npz"


def get_picture_key(job_id: str, image: int, detail: int | None = None) -> str:
    name = str(image) if detail is None else f"{image}-{detail}"
    return f"{get_task_prefix(job_id)}/pictures/{name}.jpg"


def get_features_key(job_id: str, image: int) -> str:
    return f"{get_task_prefix(job_id)}/species/{image}-features.npy"


def get_predictions_key(job_id: str, image: int) -> str:
    return f"{get_task_prefix(job_id)}/species/{image}-predictions.npz"


def get_classifier_key(task_id: str) -> str:
    return f"{get_temp_prefix(task_id)}/classifier.json"
