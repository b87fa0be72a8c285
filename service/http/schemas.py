"""The schemas of detection responses. Responses are built as plain data for speed, and tests validate them."""

from typing import Literal

from pydantic import BaseModel, create_model

from crowncount.engines.runtime import Precision
from crowncount.survey.records.trees import Tree as Row


class _DetectionSchema(BaseModel, extra="forbid", use_attribute_docstrings=True):
    pass


class ModelUsed(_DetectionSchema):
    name: str
    version: str
    sha256: str
    backend: Literal["tensorrt", "openvino"]
    precision: Precision | None


class OptionsUsed(_DetectionSchema):
    confidence: float
    iou: float
    scale: float
    """Model pixels per image pixel."""
    scale_source: Literal["option", "crown", "resolution", "letterbox", "assumed"]
    gsd_m: float | None = None
    canopy_height_m: float | None = None
    heading_deg: float | None = None
    crown_px: float | None = None
    bands: str | None = None
    heights: bool = False
    heights_unit: str | None = None
    min_height_m: float | None = None
    within_plots: bool = False
    vigour: bool = False
    gaps: bool = False
    row_spacing_m: float | None = None
    tree_spacing_m: float | None = None


class Bounds(_DetectionSchema):
    """The values that a photo's figure can have if the height of its canopy is unknown."""

    low: float
    high: float


class ImageFacts(_DetectionSchema):
    width: int
    height: int
    gsd_m: float | None
    """Metres of ground per pixel."""
    gsd_source: Literal["option", "geotiff", "drone"] | None
    estimated: bool
    """Whether sizes, area and positions are estimated from a drone's altitude and heading."""
    crs: str | None
    area_ha: float | None
    """The ground that was imaged: empty pixels are left out."""
    area_range_ha: Bounds | None = None
    """In place of `area_ha`, for a drone photo."""


# Derived from the library's row type, so that a new column is declared once.
Tree = create_model(
    "Tree",
    __base__=_DetectionSchema,
    __doc__="`box` is left, top, right and bottom, in pixels of the upright image as sent. "
    "`crown_m` is the mean of its sides. "
    "A tree that a person added has a point for its box, and no confidence.",
    **{name: (kind, Row._field_defaults.get(name, ...)) for name, kind in Row.__annotations__.items()},  # type: ignore[call-overload]
)


class Interval(_DetectionSchema):
    """An estimate of the true count, with its 95% interval."""

    count: int
    low: int
    high: int


class PlausibleRange(_DetectionSchema):
    """A rough guide to how far an unchecked count may be wrong. It is not a confidence interval."""

    low: int
    high: int


class ClassifierUsed(_DetectionSchema):
    species: list[str]
    examples: int
    """The number of this survey's trees that it was fitted to. It is 0 for a saved or the bundled classifier."""


class Heights(_DetectionSchema):
    mean: float
    top: float
    """The mean of the 100 tallest trees of each hectare."""


class SizeClass(_DetectionSchema):
    min_m2: float
    max_m2: float | None
    count: int


class VigourFigures(_DetectionSchema):
    index: Literal["NDVI", "GLI"]
    """The name of the trees' `vegetation_index`."""
    mean_index: float | None
    mean_crown_area_m2: float | None
    small: int
    """The number of trees that are much smaller than their neighbours."""
    pale: int


class Stocking(_DetectionSchema):
    pattern: Literal["rows", "square", "triangular"] | None
    spacing_m: float | None
    row_spacing_m: float | None
    count: int | None
    """The number of empty planting positions."""
    uncertain: int | None
    stocked_share: float | None
    reason: str | None
    """Why gap detection was skipped for all or part of the image."""


class Gap(_DetectionSchema):
    x: float
    y: float
    uncertain: bool
    """Whether the model detected a crown there with a score below the threshold."""
    lon: float | None = None
    lat: float | None = None
    plot: str | None


class CrownSizes(_DetectionSchema):
    mean: float
    median: float
    min: float
    max: float


class Scope(_DetectionSchema):
    """The ground that an inventory describes: the whole image or, once there is an estimate, the plots if any."""

    within_plots: bool
    area_ha: float | None
    count: int
    """The number of trees listed on that ground."""


class _Density(_DetectionSchema):
    estimated_count: int | None
    """If it is not null, densities and shares are computed from it, and otherwise from the listed count."""
    trees_per_ha: float | None
    trees_per_ha_range: Bounds | None = None
    crown_m: CrownSizes | None


class SpeciesInventory(_Density):
    count: int | None
    estimate: Interval | None
    share: float | None


class Inventory(_Density):
    species: dict[str, SpeciesInventory]
    scope: Scope | None = None
    """Absent for a plot."""
    height_m: Heights | None = None
    canopy_cover: float | None = None
    """The listed crowns' total area, as a fraction of the ground."""
    size_classes: list[SizeClass] | None = None
    vigour: VigourFigures | None = None
    gaps: Stocking | None = None


class PlotInventory(Inventory):
    name: str
    fields: dict[str, str | int | float | bool | None]
    """The plot's attributes in the plots file."""
    area_ha: float
    imaged_ha: float
    """The part of the plot that the image covers. Densities are over this area."""
    imaged_share: float
    count: int | None
    """Null for a plot that was not imaged."""
    counts: dict[str, int | None]
    estimate: Interval | None
    """Null until 20 random patches in this plot are checked, or all of it."""
    plausible_range: PlausibleRange | None
    checked_patches: int
    basis: str
    """How this plot's figures were obtained."""


class Figures(_DetectionSchema):
    """A detection result without its list of trees."""

    model: ModelUsed
    options: OptionsUsed
    image: ImageFacts
    count: int
    """The number of trees listed."""
    counts: dict[str, int]
    estimate: Interval | None
    """Once patches are checked. With plots, it is of the ground within them."""
    basis: str
    """How the count was obtained. Show it beside the count."""
    plausible_range: PlausibleRange | None
    """Null once there is an `estimate`. Show it beside the count."""
    classifier: ClassifierUsed | None = None
    inventory: Inventory
    plots: list[PlotInventory] | None = None
    plots_note: str | None = None
    """Why some plots have no interval. Show it under a table of plots."""
    warnings: list[str]
    """Reasons to doubt the count, and assumptions behind it. Show them to whoever acts on the count."""


class Detection(Figures):
    trees: list[Tree]  # type: ignore[valid-type]
    gaps: list[Gap] | None = None


class ServedModel(ModelUsed):
    reference: str
    """NAME@VERSION, to pass as `model`. A version that is loaded on demand has a null `precision` here."""
    default: bool
    classes: list[str]
    input_width: int
    input_height: int
    gsd_m: float | None
    """The ground resolution that the model was trained at."""
    confidence: float
    iou: float


class ServedModels(_DetectionSchema):
    models: list[ServedModel]


class Status(_DetectionSchema):
    status: Literal["ok"] = "ok"
