"""The review of a survey: its edit log and its sample patches.

The model's detections are never modified. A review is applied over them, and is small enough to be stored separately.
Positions are in pixels of the upright image.
"""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Literal

import numpy as np
import shapely

from crowncount.errors import NotFound
from crowncount.names import get_name_key
from crowncount.survey.records.edits import Edit, EditState, FrozenModel, TreeCorrection
from crowncount.survey.records.trees import Trees, meets_threshold

PatchState = Literal["open", "checked", "skipped"]


class SamplingGrid(FrozenModel, frozen=True):
    """Equal cells that cover the image. Patches are drawn from them."""

    columns: int
    rows: int
    width: int
    height: int
    seed: int
    """Determines the random order in which the cells are drawn."""

    @property
    def cell_size(self) -> np.ndarray:
        return np.array([self.width / self.columns, self.height / self.rows])

    def locate_cells(self, points: np.ndarray) -> np.ndarray:
        """Return the row-major index of the cell that contains each point."""
        width, height = self.cell_size
        columns = np.minimum((points[:, 0] / width).astype(np.int64), self.columns - 1)
        return np.minimum((points[:, 1] / height).astype(np.int64), self.rows - 1) * self.columns + columns

    def get_cell_box(self, cell: int) -> shapely.Polygon:
        corner = np.array(divmod(cell, self.columns)[::-1])
        return shapely.box(*corner * self.cell_size, *(corner + 1) * self.cell_size)


class SamplePatch(FrozenModel, frozen=True):
    id: int
    cell: int
    outline: list[list[list[tuple[float, float]]]]
    """The part of the cell that was in the site when the patch was drawn, as GeoJSON MultiPolygon coordinates."""
    state: PatchState = "open"
    confidence: float | None = None
    """The threshold at which the patch was checked. It applies to the patch even if the survey's threshold changes."""
    author: str | None = None
    at: datetime | None = None
    trained: bool = False
    """Whether the survey's model was trained on the patch, which excludes it from the random sample."""

    @cached_property
    def shape(self) -> shapely.MultiPolygon:
        return shapely.MultiPolygon([(shell, holes) for shell, *holes in self.outline])

    @property
    def box(self) -> tuple[float, float, float, float]:
        return self.shape.bounds


class Review(FrozenModel, frozen=True):
    edits: tuple[Edit, ...] = ()
    patches: tuple[SamplePatch, ...] = ()
    """In the order in which they were drawn."""
    grid: SamplingGrid | None = None
    removed_gaps: tuple[tuple[float, float], ...] = ()
    """The positions at which a user deleted a gap."""

    @property
    def checked(self) -> list[SamplePatch]:
        return [patch for patch in self.patches if patch.state == "checked"]

    @cached_property
    def edit_state(self) -> EditState:
        return EditState().apply_edits(self.edits)

    @property
    def corrections(self) -> dict[int, TreeCorrection]:
        """The state of each edited tree, by its id."""
        return self.edit_state.corrections

    def get_active_edits(self) -> dict[int, Edit]:
        """Return the edits that have not been undone, by their indexes in the log."""
        return self.edit_state.active_edits

    def get_patch(self, patch_id: int) -> SamplePatch:
        if not 1 <= patch_id <= len(self.patches):
            raise NotFound(f"There is no patch {patch_id}.")
        return self.patches[patch_id - 1]

    def with_edits(self, edits: Sequence[Edit]) -> Review:
        """Append entries to the log, without replaying the earlier ones."""
        review = self.with_fields(edits=(*self.edits, *edits))
        review.__dict__["edit_state"] = self.edit_state.apply_edits(edits)
        return review

    def with_fields(self, **fields: Any) -> Review:
        """Return a copy with these fields replaced. They are not validated."""
        review = self.model_copy(update=fields)
        if "edits" in fields:
            review.__dict__.pop("edit_state", None)
        return review

    def extend_classes(self, model_classes: Iterable[str]) -> tuple[str, ...]:
        """Return the model's classes, followed by the species that edits introduce, in order of first use."""
        classes = list(model_classes)
        keys = set(map(get_name_key, classes))
        for species, edit_count in self.edit_state.species_counts.items():
            if edit_count and get_name_key(species) not in keys:
                keys.add(get_name_key(species))
                classes.append(species)
        return tuple(classes)

    def find_points_in_patches(self, patches: Iterable[SamplePatch], points: np.ndarray) -> list[np.ndarray]:
        """Return the indexes of the points in each patch. A point on the edge between two cells is in only one."""
        if not (patches := list(patches)) or self.grid is None:
            return []
        cells = self.grid.locate_cells(points)
        candidates = np.flatnonzero(np.isin(cells, [patch.cell for patch in patches], kind="table"))
        in_cells = ((patch, candidates[cells[candidates] == patch.cell]) for patch in patches)
        return [rows[shapely.intersects_xy(patch.shape, points[rows])] for patch, rows in in_cells]

    def apply_corrections(
        self, detections: Trees, counted: np.ndarray, eligible: np.ndarray, classes: tuple[str, ...]
    ) -> Trees:
        """Return the trees to list.

        `counted` masks the detections that pass every filter, and `eligible` those that pass all but the confidence
        threshold. A checked patch uses its own threshold. The edits then remove, restore, add, move and rename trees.
        """
        counted, table, detection_count = counted.copy(), self.edit_state.table, len(detections)
        for patch, rows in zip(
            self.checked, self.find_points_in_patches(self.checked, detections.centres), strict=True
        ):
            counted[rows] = eligible[rows] & meets_threshold(detections.confidences[rows], patch.confidence or 0)
        added_count = table["id"].max(initial=detection_count) - detection_count
        is_listed = np.concatenate([counted, np.zeros(added_count, bool)])
        is_listed[table["id"] - 1] = table["listed"]
        trees = detections[is_listed[:detection_count]]
        if added_count:
            boxes, confidences = np.zeros((added_count, 4)), np.full(added_count, np.nan)
            added = Trees.from_detections(boxes, confidences, np.zeros(added_count, int), detection_count + 1)
            trees += added[is_listed[detection_count:]]

        table = table[table["listed"]]
        rows = np.searchsorted(trees.ids, table["id"])
        is_moved, is_renamed = ~np.isnan(table["point"][:, 0]), table["species"] >= 0
        points, boxes = table["point"][is_moved], trees.boxes[rows[is_moved]]
        half_sizes = (boxes[:, 2:] - boxes[:, :2]) / 2
        trees.boxes[rows[is_moved]] = np.hstack([points - half_sizes, points + half_sizes])
        # Two of a model's classes may differ only in case, so an exact spelling takes precedence.
        labels = {get_name_key(name): label for label, name in enumerate(classes)}
        labels |= {name: label for label, name in enumerate(classes)}
        code_labels = [labels.get(name, labels.get(get_name_key(name), 0)) for name in self.edit_state.species_counts]
        trees.labels[rows[is_renamed]] = np.array(code_labels, np.intp)[table["species"][is_renamed]]
        return trees


def get_utc_now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)
