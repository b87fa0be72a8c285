"""Training settings, read from a preset in `recipes/` or from a YAML file of the same form."""

from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from crowncount.errors import BadInput
from crowncount.training.architectures import Activation

PRESETS = Path(__file__).with_name("recipes")

UnitFraction = Annotated[float, Field(ge=0, le=1)]
PositiveNumber = Annotated[float, Field(gt=0)]
SideLength = Annotated[int, Field(ge=64, le=4096, multiple_of=32)]


class _RecipeSection(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ImageGroup(_RecipeSection):
    """Settings for the images whose file names match a glob."""

    weight: PositiveNumber = 1.0
    gsd_m: PositiveNumber | None = None
    box_scale: PositiveNumber = 1.0
    zoom: tuple[PositiveNumber, PositiveNumber] | None = None
    coarsest_m: PositiveNumber = 0.25
    recolour: UnitFraction = 0.0
    leafy: UnitFraction = 0.0
    letterbox: UnitFraction = 0.0
    donor: bool = False
    unlabelled: tuple[str, ...] = ()
    trust: UnitFraction = 0.0


class Augmentation(_RecipeSection):
    mosaic: UnitFraction = 0.0
    zoom: tuple[PositiveNumber, PositiveNumber] = (1.0, 1.0)
    stretch: UnitFraction = 0.0
    flip: Literal["none", "horizontal", "all"] = "none"
    rotate: UnitFraction = 0.0
    brightness: UnitFraction = 0.0
    colour: UnitFraction = 0.0
    tone: UnitFraction = 0.0
    sharpness: UnitFraction = 0.0
    false_colour: UnitFraction = 0.0
    coarsen: UnitFraction = 0.0
    transplant: UnitFraction = 0.0
    orchard: UnitFraction = 0.0
    least_visible: UnitFraction = 0.25


class Recipe(_RecipeSection):
    epochs: int = Field(100, ge=1)
    minutes: PositiveNumber | None = None
    batch: int = Field(16, ge=1)
    imgsz: SideLength = 640
    crop: SideLength | None = None
    gsd_m: PositiveNumber | None = None
    activation: Activation | None = None
    fallback: str | None = None
    optimizer: Literal["sgd", "adam", "adamw", "muon"] = "adamw"
    lr: PositiveNumber = 0.001
    schedule: Literal["linear", "cosine"] = "cosine"
    warmup: UnitFraction = 0.03
    momentum: float = Field(0.937, gt=0, lt=1)
    weight_decay: UnitFraction = 0.0005
    freeze: int = Field(0, ge=0, le=10)
    validations: int = Field(10, ge=1)
    validate_letterboxed: bool = False
    confidence: float | None = Field(None, ge=0.01, le=1)
    iou: UnitFraction | None = None
    count_feedback: float = Field(0, ge=0)
    seed: int = Field(0, ge=0, lt=2**32)
    augment: Augmentation = Augmentation()
    sources: dict[str, ImageGroup] = {}

    @model_validator(mode="after")
    def _check_feedback_thresholds(self) -> Self:
        if self.count_feedback and None in (self.confidence, self.iou):
            raise ValueError("`count_feedback` needs `confidence` and `iou`")
        return self

    def get_source(self, image: Path) -> ImageGroup:
        return next((source for glob, source in self.sources.items() if fnmatch(image.name, glob)), ImageGroup())


def load_recipe(name: str, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Read a preset by name or a file by path. Overrides that are None are ignored."""
    presets = {path.stem: path for path in sorted(PRESETS.glob("*.yaml"))}
    path = presets.get(name, Path(name))
    if not path.is_file():
        raise BadInput(f"The recipe {name!r} is neither a file nor a preset ({', '.join(presets)}).")
    try:
        fields = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise BadInput(f"The recipe {path} cannot be read: {error}") from error
    if not isinstance(fields, dict):
        raise BadInput(f"The recipe {path} must be a YAML mapping, such as `epochs: 50`.")
    try:
        return Recipe.model_validate(
            fields | {key: value for key, value in (overrides or {}).items() if value is not None}
        )
    except ValidationError as error:
        details = [f"{'.'.join(map(str, detail['loc'])) or name}: {detail['msg']}" for detail in error.errors()]
        raise BadInput(f"Bad training setting. {'; '.join(details)}") from error
