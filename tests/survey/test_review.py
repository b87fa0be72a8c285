"""The edit log, drawing patches, and storing and transferring a review."""

import pickle
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
import shapely

from crowncount import BadInput, Change, Survey
from crowncount.errors import Conflict, NotFound
from crowncount.survey.inventory import stored
from crowncount.survey.inventory.transfer import transfer_review
from crowncount.survey.records.review import Review
from tests.support.surveys import DETECTED, TRUE_POINTS, check_sample, make_plots, make_random_points, make_result


def test_corrections_change_listed_trees_and_preserve_detections():
    uncorrected = make_result([(100, 100), (200, 200), (300, 300)])
    changes = [
        Change(op="remove", id=1),
        Change(op="move", id=2, x=2000, y=50),
        Change(op="rename", id=3, species=" PALM "),
        Change(op="add", x=10, y=20, species="Oak"),
        Change(op="add", x=30, y=20, species="oak"),
    ]
    result = uncorrected.with_plots(
        make_plots(uncorrected, west=(0, 0, 1000, 1000), east=(1000, 0, 3000, 1000))
    ).corrected(changes, "Ann")
    assert [(item.id, item.species, item.plot, item.confidence) for item in result.trees] == [
        (2, "tree", "east", 0.9),
        (3, "palm", "west", 0.9),
        (4, "Oak", "west", None),
        (5, "Oak", "west", None),
    ]
    assert result.inventory()["crown_m"]["min"] == 3 and result.estimate is None and "unchecked" in result.basis
    assert {edit.author for edit in result.review.edits} == {"Ann"}
    assert result.with_review(Review()).with_plots(None).to_dict() == uncorrected.to_dict()
    assert uncorrected.basis == "This is the model's own count, unchecked."


def test_undo_cancels_only_the_authors_last_edit():
    result = make_result([(100, 100)]).corrected(
        [Change(op="add", x=5, y=5, species="elm"), Change(op="remove", id=1)], "Ann"
    )
    assert result.undo_last_edit("Ann").ids.tolist() == [1, 2]
    undone = result.undo_last_edit("Ann").undo_last_edit("Ann")
    assert (undone.counts, len(undone.review.edits)) == ({"tree": 1, "palm": 0}, 4)
    assert undone.corrected([Change(op="add", x=5, y=5, species="tree")], "Ann").ids.tolist() == [1, 3]
    with pytest.raises(Conflict, match="no edit"):
        result.undo_last_edit("Bo")
    with pytest.raises(Conflict, match="Bo has since"):
        result.corrected([Change(op="restore", id=1)], "Bo").undo_last_edit("Ann")


@pytest.mark.parametrize(
    ("change", "error"),
    [({"op": "remove", "id": 9}, NotFound), ({"op": "add", "x": -1, "y": 0, "species": "a"}, BadInput)],
)
def test_invalid_correction_is_rejected(change, error):
    with pytest.raises(error):
        make_result([(100, 100)]).corrected([Change(**change)], "Ann")


def test_site_cells_are_sampled_uniformly():
    result = make_result(make_random_points(240, size=1500), empty=shapely.box(0, 2250, 3000, 3000))
    result = result.with_plots(make_plots(result, only=(0, 0, 3000, 2600)))
    drawn = Counter(patch.cell for seed in range(200) for patch in result.with_patches(4, seed).review.patches)
    everything = result.with_patches(1000).review.patches
    assert shapely.union_all([item.shape for item in everything]).area == pytest.approx(3000 * 2250, rel=1e-4)
    assert set(drawn) == {patch.cell for patch in everything}
    expected = 800 / len(drawn)
    assert sum((count - expected) ** 2 / expected for count in drawn.values()) < 2 * len(drawn)


def test_patches_hold_about_fifteen_trees_and_more_can_be_drawn():
    result = make_result(TRUE_POINTS).with_patches(30, seed=2)
    assert np.mean(
        [len(item) for item in result.review.find_points_in_patches(result.review.patches, TRUE_POINTS)]
    ) == pytest.approx(15, abs=2)
    strips = make_result(TRUE_POINTS).with_plots(
        make_plots(result, **{str(x): (x, 0, x + 200, 3000) for x in range(50, 3000, 470)})
    )
    review = strips.with_patches(1000).review
    assert np.mean([len(item) for item in review.find_points_in_patches(review.patches, TRUE_POINTS)]) == pytest.approx(
        15, abs=4
    )
    assert make_result(TRUE_POINTS).with_patches(10, seed=2).with_patches(20).review == result.review


def test_transferred_review_keeps_corrections_and_requires_new_patches():
    old = check_sample(make_result(DETECTED))
    outside = np.setdiff1d(
        old.ids, old.ids[np.concatenate(old.review.find_points_in_patches(old.review.checked, old.listed.centres))]
    )
    old = old.corrected([Change(op="remove", id=outside[0]), Change(op="rename", id=outside[1], species="elm")], "Bo")
    new = transfer_review(old, make_result(np.vstack([TRUE_POINTS, make_random_points(200, seed=5)])))
    for before, after in zip(
        *(item.review.find_points_in_patches(item.review.checked, item.listed.centres) for item in (old, new)),
        strict=True,
    ):
        assert Counter(np.take(old.classes, old.labels[before])) == Counter(np.take(new.classes, new.labels[after]))
    assert [edit.op for edit in new.review.edits if edit.author == "Bo"] == ["move", "rename", "remove"]
    assert new.estimate is None and check_sample(new).estimates.site.patches == 40


def test_a_survey_is_the_same_after_storing_or_pickling():
    result = make_result(DETECTED, empty=shapely.box(0, 0, 100, 3000))
    result = check_sample(result.with_plots(make_plots(result, {"a": {"year": 2019}}, a=(0, 0, 2000, 2000))), 5)
    for copy in (pickle.loads(pickle.dumps(result)), stored.from_bytes(stored.to_bytes(Survey([result]))).result):
        assert copy.to_dict() == result.to_dict()
        assert copy.with_patches(3).review == result.with_patches(3).review
        assert copy.with_plots(make_plots(result, b=(0, 0, 200, 200))).plot_summaries()[0]["imaged_share"] == 0.5


def test_removing_a_second_box_does_not_remove_the_tree_from_a_new_survey():
    old = make_result([(100, 100), (104, 100), (500, 500)])
    old = old.corrected([Change(op="remove", id=2), Change(op="remove", id=3)], "Ann")
    assert transfer_review(old, make_result([(103, 100), (500, 500)])).ids.tolist() == [1]


def test_appending_edits_gives_the_same_trees_as_replaying_the_log():
    rng, result = np.random.default_rng(0), make_result(TRUE_POINTS[:6])
    for _ in range(150):
        op = rng.choice(["add", "remove", "restore", "move", "rename", "undo"])
        fields = {
            "id": rng.integers(1, 9),
            "x": rng.uniform(0, 99),
            "y": 5,
            "species": rng.choice(["Oak", "oak", "elm"]),
        }
        with suppress(Conflict, NotFound):
            result = (
                result.undo_last_edit("Ann") if op == "undo" else result.corrected([Change(op=op, **fields)], "Ann")
            )
        assert result.with_review(Review(edits=result.review.edits)).trees == result.trees
    assert len(result.review.edits) > 100
