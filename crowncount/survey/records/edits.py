"""Corrections to trees: the entries of the edit log, and the state that results from them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import AfterValidator, BaseModel, Field, model_validator

from crowncount.names import normalize_name


def normalize_species(name: str) -> str:
    """Normalize a species as a user typed it. A name with no visible character becomes "tree"."""
    return normalize_name(name) or "tree"


Species = Annotated[
    str, Field(max_length=100, pattern=r"^[^\x00-\x1f]*[^\x00-\x20][^\x00-\x1f]*$"), AfterValidator(normalize_species)
]
_REQUIRED_FIELDS = {"add": {"x", "y", "species"}, "move": {"id", "x", "y"}, "rename": {"id", "species"}}
# `point` is NaN for a tree that was not moved. `species` indexes `EditState.species_counts`, or is -1.
_TABLE_DTYPE = np.dtype([("id", np.int64), ("listed", bool), ("point", float, 2), ("species", np.intp)])


class FrozenModel(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True):
    pass


class Change(FrozenModel, frozen=True):
    """A requested correction. `restore` lists a tree that was removed or is below the confidence threshold."""

    op: Literal["add", "remove", "restore", "move", "rename"]
    id: Annotated[int, Field(ge=1)] | None = None
    x: float | None = None
    y: float | None = None
    species: Species | None = None

    @model_validator(mode="after")
    def _check_required_fields(self) -> Self:
        required = _REQUIRED_FIELDS.get(self.op, {"id"})
        if any(getattr(self, name) is None for name in required):
            raise ValueError(f"to {self.op} a tree, give its {', '.join(sorted(required))}")
        return self


class Edit(Change, frozen=True):
    """An entry of the edit log."""

    id: int
    author: str
    at: datetime
    undoes: int | None = None
    """The index in the log, from 0, of the edit that this entry repeats and cancels."""

    @property
    def assigned_species(self) -> str | None:
        return self.species if self.op in ("add", "rename") else None


class TreeCorrection(NamedTuple):
    """The combined effect of one tree's active edits. A field that is None keeps the model's value."""

    listed: bool = True
    point: tuple[float, float] | None = None
    species: str | None = None
    log_index: int = -1  # of the tree's last active edit

    def apply_edit(self, edit: Edit, log_index: int) -> TreeCorrection:
        point = self.point
        if edit.op in ("add", "move") and edit.x is not None and edit.y is not None:
            point = edit.x, edit.y
        return TreeCorrection(edit.op != "remove", point, edit.assigned_species or self.species, log_index)


@dataclass(frozen=True, eq=False)
class EditState:
    """The result of replaying an edit log. Appending to the log replays only the new entries."""

    log_length: int = 0
    max_tree_id: int = 0  # including undone edits, so that an id is never reused
    active_edits: dict[int, Edit] = field(default_factory=dict)  # the edits that are not undone, by log index
    corrections: dict[int, TreeCorrection] = field(default_factory=dict)  # by tree id
    superseded: dict[int, TreeCorrection] = field(default_factory=dict)  # what undoing an edit restores, by log index
    species_counts: Counter[str] = field(default_factory=Counter)  # active edits per species, in order of first use
    table: np.ndarray = field(default_factory=lambda: np.empty(0, _TABLE_DTYPE))  # `corrections`, sorted by id

    def apply_edits(self, edits: Sequence[Edit]) -> EditState:
        active_edits, corrections = self.active_edits.copy(), self.corrections.copy()
        superseded, species_counts = self.superseded.copy(), self.species_counts.copy()
        for index, edit in enumerate(edits, self.log_length):
            if edit.undoes is None:
                if edit.id in corrections:
                    superseded[index] = corrections[edit.id]
                active_edits[index] = edit
                corrections[edit.id] = corrections.get(edit.id, TreeCorrection()).apply_edit(edit, index)
            else:  # only a tree's last active edit can be undone
                del active_edits[edit.undoes], corrections[edit.id]
                if edit.undoes in superseded:
                    corrections[edit.id] = superseded.pop(edit.undoes)
            if edit.assigned_species:
                species_counts[edit.assigned_species] += 1 if edit.undoes is None else -1

        edited_ids = sorted({edit.id for edit in edits})
        species_codes = {name: code for code, name in enumerate(species_counts)}
        rows = [
            (id, tree.listed, tree.point or (np.nan, np.nan), species_codes.get(tree.species or "", -1))
            for id in edited_ids
            if (tree := corrections.get(id))
        ]
        table, updates = self.table[~np.isin(self.table["id"], edited_ids)], np.array(rows, _TABLE_DTYPE)
        table = np.insert(table, np.searchsorted(table["id"], updates["id"]), updates)
        log_length, max_tree_id = self.log_length + len(edits), max([self.max_tree_id, *edited_ids])
        return EditState(log_length, max_tree_id, active_edits, corrections, superseded, species_counts, table)
