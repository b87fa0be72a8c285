"""Response schemas for a finished job. Large responses are built as plain data, which tests validate against these."""

from datetime import datetime

from pydantic import BaseModel

from crowncount.service.http.schemas import Detection, Figures, Gap, Interval, PlausibleRange, Tree
from crowncount.survey.records.edits import Edit
from crowncount.survey.records.review import PatchState


class _JobSchema(BaseModel, extra="forbid", use_attribute_docstrings=True):
    pass


class Changed(_JobSchema):
    revision: int
    """The job's revision number, which every change increments."""


class ImageFailure(_JobSchema):
    file: str
    error: str


class ImageResult(Detection):
    file: str


class SetResult(_JobSchema):
    images: list[ImageResult]
    failures: list[ImageFailure]
    warnings: list[str]


class Thresholds(_JobSchema):
    used: float
    job: float
    least: float
    """The lowest threshold for which the job stored trees."""
    model: float


class ImageCounts(_JobSchema):
    image: int
    file: str
    count: int
    counts: dict[str, int]
    estimate: Interval | None
    plausible_range: PlausibleRange | None
    warnings: int
    mapped: bool


class Summary(Changed):
    confidence: Thresholds
    images: list[ImageCounts]
    failures: list[ImageFailure]
    warnings: list[str]
    """The warnings that apply to a set as a whole."""
    image: int
    """The index of the image that `result` describes."""
    result: Figures
    gaps: list[Gap] | None


class ListedTree(Tree):
    image: int | None = None
    """Given for a set, in which ids restart with each image."""
    file: str | None = None


class TreePage(Changed):
    trees: list[ListedTree]
    next: str | None
    """The `after` of the next page. Null on the last."""


class SpeciesColour(_JobSchema):
    name: str
    colour: str


class PlotOutline(_JobSchema):
    name: str
    rings: list[list[list[float]]]
    label: list[float]
    """A point well inside the plot, for its name."""
    label_radius: float
    """How far that point is from the plot's edge."""


class Layers(Changed):
    """Positions are in the image's pixels. The trees are given as columns."""

    width: int
    height: int
    details: list[list[float]]
    """For each detailed picture: its number, then its box."""
    ids: list[int]
    boxes: list[float]
    """Four numbers for each tree."""
    confidences: list[float | None]
    """Null for a tree that a person has edited or checked, which is listed at any threshold."""
    labels: list[int]
    """Indexes into `species`."""
    crowns_m: list[float | None] | None
    heights_m: list[float | None] | None
    weaknesses: list[str | None] | None
    """At the job's own threshold."""
    species: list[SpeciesColour]
    plots: list[PlotOutline]


class DrawnPatch(_JobSchema):
    id: int
    box: list[float]
    outline: list[list[list[list[float]]]]
    """The ground to check, as a MultiPolygon's coordinates: the part of `box` that is imaged and in a plot."""
    state: PatchState
    author: str | None
    at: datetime | None
    trained: bool
    """Whether the job's model learned from it."""


class TreeInView(Tree):
    inside: bool
    """Whether the patch holds its centre."""


class PatchInView(DrawnPatch, Changed):
    view: list[int]
    """The patch's box, with some ground around it."""
    trees: list[TreeInView]


class Standing(Changed):
    """The state of one image's review."""

    count: int
    model_count: int
    counts: dict[str, int]
    estimate: Interval | None
    basis: str
    """A sentence that states the basis of the count. Show it beside the count."""
    warnings: list[str]
    species: list[SpeciesColour]
    patches: list[DrawnPatch]
    pending_patches: list[int]
    """The ids of the open patches to check, in order. Those outside the current plots are left out."""
    edits: int
    """The length of the log."""
    can_undo: bool


class Plan(_JobSchema):
    """The patches that remain to be checked to reach a target."""

    patch_count: int
    undrawn_count: int
    """How many of them have not been drawn yet."""
    by_plot: dict[str, int]
    is_lower_bound: bool
    """Whether more may be needed, because there is no estimate yet."""
    message: str


class Edited(Standing):
    ids: list[int]
    """The id of each edit's tree, including the new id of an added tree."""


class EditLog(Changed):
    edits: list[Edit]
