"""How models are run. Each field is also a CROWNCOUNT_* variable."""

from pathlib import Path
from typing import Literal, Self

import platformdirs
from pydantic import Field, ValidationError
from pydantic_settings import BaseSettings

from crowncount.errors import BadInput

CpuPrecision = Literal["auto", "float", "fp32"]  # "float" is "auto" without INT8


class EngineSettings(BaseSettings, env_prefix="CROWNCOUNT_", env_ignore_empty=True, allow_inf_nan=False):
    data_dir: Path = Field(default_factory=lambda: platformdirs.user_data_path("crowncount"))
    device: Literal["auto", "gpu", "cpu"] = "auto"
    max_batch: int | None = Field(None, ge=1, le=256)
    best_batch: int | None = Field(None, ge=1, le=256)  # that a GPU's engine is tuned for; by default the largest
    gpu_lanes: int = Field(2, ge=1, le=8)  # CUDA streams: one computes while the other gets its next batch
    cpu_precision: CpuPrecision = "auto"
    backbone_file: Path | None = None  # the weights of DINOv2-S, instead of a download
    optimization_level: int = Field(3, ge=0, le=5)

    @classmethod
    def resolve(cls, **overrides: object) -> Self:
        """Build settings from `overrides`, then the environment, then the defaults. A None override is ignored."""
        try:
            return cls(**{name: value for name, value in overrides.items() if value is not None})  # type: ignore[arg-type]
        except ValidationError as error:
            name, reason = error.errors()[0]["loc"][0], error.errors()[0]["msg"]
            raise BadInput(f"The setting {name} (CROWNCOUNT_{str(name).upper()}) is not valid: {reason}.") from None
