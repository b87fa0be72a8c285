"""Changes to a record's review. Each function validates its change and returns the new `Review`."""

from collections.abc import Iterable

import numpy as np

from crowncount.errors import BadInput, Conflict, NotFound, TooLarge
from crowncount.survey.records.edits import Change, Edit
from crowncount.survey.records.record import SurveyRecord
from crowncount.survey.records.review import PatchState, Review, get_utc_now

_MAX_ADDED_SPECIES = 200


def append_edits(record: SurveyRecord, changes: Iterable[Change], author: str) -> Review:
    """Append `changes` to the log. Raise if one names an unknown or removed tree, or a position outside the image."""
    review, timestamp = record.review, get_utc_now()
    last_id = max(len(record.detections), review.edit_state.max_tree_id)
    edits = []
    is_listed: dict[int, bool] = {}  # the state of the trees that earlier items of `changes` edited
    for change in changes:
        if not (0 <= (change.x or 0) <= record.width and 0 <= (change.y or 0) <= record.height):
            raise BadInput(f"A tree cannot stand at {_format_position(record, change)}, which is outside the image.")
        id = change.id or 0
        if change.op == "add":
            id = last_id = last_id + 1
        elif id in is_listed or id in review.corrections:
            was_listed = is_listed[id] if id in is_listed else review.corrections[id].listed
            if not was_listed and change.op != "restore":
                raise Conflict(f"Tree {id} has been removed.")
        elif id > len(record.detections):
            raise NotFound(f"There is no tree {id}.")
        is_listed[id] = change.op != "remove"
        edits.append(Edit(**change.model_dump(exclude={"id"}), id=id, author=author, at=timestamp))
    review = review.with_edits(edits)
    if len(review.extend_classes(record.model.classes)) > len(record.model.classes) + _MAX_ADDED_SPECIES:
        raise TooLarge(f"A survey can gain {_MAX_ADDED_SPECIES} species at most.")
    return review


def undo_last_edit(review: Review, author: str) -> Review:
    """Append an entry that cancels the last active edit by `author`, unless its tree has been edited since."""
    active_edits = review.get_active_edits()
    index = next((index for index in reversed(active_edits) if active_edits[index].author == author), None)
    if index is None:
        raise Conflict("You have no edit to undo.")
    edit = active_edits[index]
    if (last_index := review.corrections[edit.id].log_index) != index:
        editor = active_edits[last_index].author
        raise Conflict(f"{editor} has since changed tree {edit.id}, so your edit cannot be undone.")
    return review.with_edits([edit.model_copy(update={"at": get_utc_now(), "undoes": index})])


def mark_patches(record: SurveyRecord, patch_ids: Iterable[int], state: PatchState, author: str) -> Review:
    """Set the state of these patches, and record the confidence threshold at which each was checked.

    Checking a patch confirms the classifier's species in it. They are logged as edits by `author`, so that neither
    another classifier nor the removal of this one changes the checked trees.
    """
    review, patches = record.review, list(record.review.patches)
    marked_patches = list(map(review.get_patch, patch_ids))
    if state == "checked" and record.predictions:
        confirmations = [
            Change(op="rename", id=record.ids[row], species=record.classes[record.labels[row]])
            for rows in review.find_points_in_patches(marked_patches, record.listed.centres)
            for row in rows[~record.named_by_user[rows]]
        ]
        review = append_edits(record, confirmations, author)
    for patch in marked_patches:
        confidence = patch.confidence if patch.state == "checked" else record.options["confidence"]
        update = {"state": state, "confidence": confidence, "author": author, "at": get_utc_now()}
        patches[patch.id - 1] = patch.model_copy(update=update)
    return review.with_fields(patches=tuple(patches))


def _format_position(record: SurveyRecord, change: Change) -> str:
    if record.ground.to_lonlat is None:
        return f"pixel {change.x:.0f}, {change.y:.0f}"
    return "longitude {:.6f}, latitude {:.6f}".format(*record.ground.to_lonlat(np.array([[change.x, change.y]]))[0])
