"""Transferring a review to another model's survey of the same image."""

import numpy as np
from scipy.spatial import KDTree

from crowncount.errors import BadInput
from crowncount.survey.inventory.result import Result
from crowncount.survey.records.edits import Change
from crowncount.survey.records.review import Review
from crowncount.survey.records.trees import Trees


def transfer_review(old: Result, new: Result, trained: bool = True) -> Result:
    """Return `new` with the plots, patches and corrections of `old`.

    Every confirmed tree (one in a checked patch, or edited anywhere) is listed at its position and with its species. It
    uses the new model's box if one contains it. The new model's other trees are removed inside checked patches, and
    where a user had removed the old model's tree. With `trained`, the checked patches are marked as training data of
    the new model, which excludes them from the sample for its estimate.
    """
    if (old.width, old.height) != (new.width, new.height):
        raise BadInput(f"The survey is of an image of {old.width} x {old.height} pixels, and this one is not.")
    review, confidence = old.review, new.options["confidence"]
    new = new.with_plots(old.plot_map.plots if old.plot_map else None).with_review(Review())
    authors = _find_patch_authors(review, old.listed) | {
        edit.id: edit.author for edit in review.get_active_edits().values()
    }
    confirmed = old.listed[np.isin(old.ids, list(authors))]
    removed = old.detections[
        np.isin(old.detections.ids, [id for id, tree in review.corrections.items() if not tree.listed])
    ]

    changes: dict[str, list[Change]] = {author: [] for author in authors.values()}
    tree_changes, unmatched = plan_tree_changes(
        confirmed.centres, [old.classes[label] for label in confirmed.labels], new.listed, new.classes
    )
    for id, changes_to_tree in zip(confirmed.ids.tolist(), tree_changes, strict=True):
        changes[authors[id]] += changes_to_tree
    removal_authors = _find_patch_authors(review, unmatched)
    if len(removed) and old.count:  # a removed box may have been a duplicate of a tree that is still listed
        neighbours = np.unique(KDTree(old.listed.centres).query(removed.centres, min(old.count, 4))[1])
        neighbours = neighbours[~np.isin(old.ids[neighbours], confirmed.ids)]
        duplicate_rows = [row for row in _match_points(old.listed.centres[neighbours], unmatched) if row is not None]
        unmatched = unmatched[np.delete(np.arange(len(unmatched)), duplicate_rows)]
    for id, row in zip(removed.ids, _match_points(removed.centres, unmatched), strict=True):
        if row is not None:
            removal_authors[int(unmatched.ids[row])] = authors[id]
    for id, author in removal_authors.items():
        changes.setdefault(author, []).append(Change(op="remove", id=id))

    patches = tuple(
        patch.model_copy(update={"confidence": confidence, "trained": patch.trained or trained})
        if patch.state == "checked"
        else patch
        for patch in review.patches
    )
    transferred = new.with_review(Review(patches=patches, grid=review.grid, removed_gaps=review.removed_gaps))
    for author, author_changes in changes.items():
        transferred = transferred.corrected(author_changes, author)
    return transferred


def plan_tree_changes(
    points: np.ndarray, species: list[str], trees: Trees, classes: tuple[str, ...]
) -> tuple[list[list[Change]], Trees]:
    """Return, for each point, the changes that put a tree of its species there, and the unmatched `trees`.

    A point that matches one of `trees` moves and renames that tree. Any other point adds a tree.
    """
    matches, changes = _match_points(points, trees), []
    for (x, y), name, row in zip(points.tolist(), species, matches, strict=True):
        if row is None:
            changes.append([Change(op="add", x=x, y=y, species=name)])
            continue
        changes.append([Change(op="move", id=trees.ids[row], x=x, y=y)])
        if classes[trees.labels[row]] != name:
            changes[-1].append(Change(op="rename", id=trees.ids[row], species=name))
    return changes, trees[np.delete(np.arange(len(trees)), [row for row in matches if row is not None])]


def _find_patch_authors(review: Review, trees: Trees) -> dict[int, str]:
    """Map the id of each tree in a checked patch to the user who checked the patch."""
    patch_rows = zip(review.checked, review.find_points_in_patches(review.checked, trees.centres), strict=True)
    return {id: patch.author or "" for patch, rows in patch_rows for id in trees.ids[rows].tolist()}


def _match_points(points: np.ndarray, trees: Trees) -> list[int | None]:
    """Return the row of a box that contains each point, or None. Matching is one to one, nearest pairs first."""
    matches: list[int | None] = [None] * len(points)
    if not (len(points) and len(trees)):
        return matches
    distances, rows = KDTree(trees.centres).query(points, k=list(range(1, min(len(trees), 4) + 1)))
    matched_rows = set()
    for point, rank in zip(*np.unravel_index(np.argsort(distances, axis=None), distances.shape), strict=True):
        row = int(rows[point, rank])
        inside = (trees.boxes[row, :2] <= points[point]).all() and (points[point] <= trees.boxes[row, 2:]).all()
        if inside and matches[point] is None and row not in matched_rows:
            matches[point] = row
            matched_rows.add(row)
    return matches
