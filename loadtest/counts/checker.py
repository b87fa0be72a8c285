"""A simulated user who checks patches against ground-truth labels."""

from collections.abc import Sequence

import numpy as np

from crowncount.survey.inventory.result import Result
from crowncount.survey.inventory.transfer import plan_tree_changes
from crowncount.survey.records.edits import Change


def check_open_patches(result: Result, points: np.ndarray, species: Sequence[str] | np.ndarray) -> Result:
    """Check every open patch: keep the boxes that are on a label, remove the others, and add the rest as points."""
    review = result.review
    patches = [patch for patch in review.patches if patch.state == "open"]
    true_rows, listed_rows = (
        np.concatenate(review.find_points_in_patches(patches, candidates))
        for candidates in (points, result.listed.centres)
    )
    tree_changes, unmatched = plan_tree_changes(
        points[true_rows], np.asarray(species)[true_rows].tolist(), result.listed[listed_rows], result.classes
    )
    changes = [change for changes in tree_changes for change in changes] + [
        Change(op="remove", id=id) for id in unmatched.ids
    ]
    return result.corrected(changes, "labels").marked([patch.id for patch in patches], "checked", "labels")
