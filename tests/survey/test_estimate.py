"""The estimate, its interval, and planning the checks for a target precision."""

import numpy as np
import pytest

from crowncount import BadInput, Change
from crowncount.survey.checking.sampling import list_pending_patches
from loadtest.counts import coverage
from loadtest.counts.checker import check_open_patches
from loadtest.counts.sites import LabelledSite
from tests.support.surveys import (
    DETECTED,
    SPECIES,
    TRUE_POINTS,
    check_sample,
    make_plots,
    make_random_points,
    make_result,
)

SITE = LabelledSite(None, None, TRUE_POINTS, SPECIES)
THIRDS = {"west": (0, 0, 1000, 3000), "middle": (1000, 0, 2000, 3000), "east": (2000, 0, 3000, 3000)}


def contains_count(interval, count):
    return interval["low"] <= count <= interval["high"]


def make_plotted_result(detected=DETECTED, **boxes):
    result = make_result(detected)
    return result.with_plots(make_plots(result, **boxes or THIRDS))


def check_planned(result, precision_percent=None, plots=()):
    return check_open_patches(result.with_planned_patches(precision_percent, plots=plots), TRUE_POINTS, SPECIES)


@pytest.mark.parametrize(
    "detected", [DETECTED, TRUE_POINTS[::2], np.vstack([TRUE_POINTS[100:], make_random_points(100, seed=3)])]
)
def test_intervals_cover_the_true_count(detected):
    census = coverage.check_all_cells(make_result(detected), SITE)
    (coverage_20, wide), (coverage_60, narrow) = (coverage.measure_coverage(census, size, 300) for size in (20, 60))
    assert min(coverage_20, coverage_60) >= 0.93 and narrow < wide / 2


@pytest.mark.parametrize(("bad_fraction", "error"), [(0.1, 15), (0.1, -15), (0.05, 15), (0.14, 15)])
@pytest.mark.parametrize("sample_size", [20, 40])
def test_intervals_cover_large_errors_in_few_cells(bad_fraction, error, sample_size):
    assert coverage.measure_coverage(coverage.simulate_rare_errors(bad_fraction, error), sample_size, 300)[0] >= 0.93


def test_interval_covers_clustered_false_positives():
    census = coverage.check_all_cells(make_result(np.vstack([TRUE_POINTS, make_random_points(200, 4, 400)])), SITE)
    assert coverage.measure_coverage(census, 20, 300)[0] >= 0.93


def test_interval_is_skewed_upwards_only_if_model_misses_trees():
    clusters = (make_random_points(30, 5, 2900)[:, None] + make_random_points(40, 6, 100)).reshape(-1, 2)

    def measure_asymmetry(detected, true):
        estimate = check_sample(make_result(detected), true=true, species=["tree"] * len(true)).estimate
        return (estimate["high"] - estimate["count"]) / (estimate["count"] - estimate["low"])

    assert measure_asymmetry(TRUE_POINTS, np.vstack([TRUE_POINTS, clusters])) > 1.1
    assert measure_asymmetry(np.vstack([TRUE_POINTS, make_random_points(1000, seed=3)]), TRUE_POINTS) == pytest.approx(
        1, abs=0.03
    )


def test_interval_needs_twenty_patches_and_is_exact_after_a_census():
    few, some, every = (check_sample(make_result(TRUE_POINTS), patches) for patches in (19, 20, 1000))
    assert few.estimate is None and "needs 1 more checked patch (1 still to be drawn)." in few.basis
    assert some.estimate["low"] < 1980 and some.estimate["count"] == 2000 and some.estimate["high"] > 2020
    assert every.estimate == {"count": 2000, "low": 2000, "high": 2000}


def test_site_with_fewer_than_twenty_cells_needs_all_of_them():
    result = check_sample(make_result(TRUE_POINTS[:60]), true=TRUE_POINTS[:60], species=SPECIES[:60])
    assert result.estimate == {"count": 60, "low": 60, "high": 60}
    assert "needs 1 more checked patch." in result.marked([2], "open", "Ann").basis
    skipped = result.marked([2], "skipped", "Ann")
    assert skipped.estimate["low"] < 60 < skipped.estimate["high"] and "skipped" in skipped.plan_checks(1).message


def test_result_without_detections_can_be_corrected():
    true = make_random_points(400, size=9000)
    assert contains_count(check_sample(make_result([], (9000, 9000)), true=true, species=["tree"] * 400).estimate, 400)


@pytest.mark.parametrize("state", ["skipped", "open"])
def test_skipped_patches_widen_the_interval(state):
    result = check_sample(make_result(DETECTED), 24)
    unfinished, passed_over = result.marked([21, 22, 23, 24], "open", "Ann"), result.marked([1, 2, 3, 4], state, "Ann")
    widths = [item.estimate["high"] - item.estimate["low"] for item in (unfinished, passed_over)]
    assert widths[1] > widths[0] + 150 and not unfinished.warnings and "4 patches skipped" in passed_over.warnings[0]


def test_checked_patch_keeps_its_trees_at_every_confidence():
    result = check_sample(make_result(DETECTED, confidences=np.linspace(0.99, 0.25, len(DETECTED))))
    for confidence in (0.25, 0.9):
        other = result.with_confidence(confidence)
        listed, true = (
            np.concatenate(result.review.find_points_in_patches(result.review.checked, points))
            for points in (other.listed.centres, TRUE_POINTS)
        )
        assert len(listed) == len(true) and contains_count(other.estimate, 2000)


def test_species_and_plots_add_up_and_derived_figures_use_the_estimate():
    plots = {"large": (0, 0, 3000, 2000), "small": (0, 2000, 600, 2500), "other": (600, 2000, 900, 2500)}
    result = check_sample(make_plotted_result(**plots, away=(9000, 0, 9100, 100)), 30)
    (x, y), inventory, summaries = TRUE_POINTS.T, result.inventory(), result.plot_summaries()
    in_plots, (large, small, _, away) = (y < 2000) | ((y < 2500) & (x < 900)), summaries
    assert contains_count(result.estimate, sum(in_plots)) and contains_count(large["estimate"], sum(y < 2000))
    assert contains_count(inventory["species"]["Oak"]["estimate"], sum(in_plots & (SPECIES == "Oak")))
    assert small["estimate"] is None and "site's correction" in small["basis"] and away["estimated_count"] is None
    assert sum(plot["estimated_count"] for plot in summaries[:3]) == result.estimate["count"]

    scope = inventory["scope"]
    assert scope["count"] == sum(plot["count"] for plot in summaries[:3]) < result.count
    assert f"The plots contain {scope['count']:,} of the {result.count:,} trees listed" in result.basis
    assert scope["area_ha"] == pytest.approx(sum(plot["imaged_ha"] for plot in summaries), rel=1e-4)
    for figures, area_ha in ((inventory, scope["area_ha"]), (large, large["imaged_ha"]), (small, small["imaged_ha"])):
        total, species = figures["estimated_count"], figures["species"].values()
        assert sum(row["estimated_count"] for row in species) == total
        assert figures["trees_per_ha"] == pytest.approx(total / area_ha, abs=0.06)
        assert [row["share"] for row in species] == [round(row["estimated_count"] / total, 4) for row in species]


def test_species_named_outside_the_patches_is_in_the_estimate():
    result = check_sample(make_result(TRUE_POINTS), species=["palm"] * 2000)
    checked_rows = np.concatenate(result.review.find_points_in_patches(result.review.checked, result.listed.centres))
    changes = [Change(op="rename", id=id, species="elm") for id in np.delete(result.ids, checked_rows)[:25]]
    species = result.corrected(changes, "Ann").inventory()["species"]
    assert {name: row["estimated_count"] for name, row in species.items()} == {"tree": 0, "palm": 1975, "elm": 25}
    assert species["tree"]["share"] == 0 and species["elm"]["estimate"]["low"] >= 20


def test_renaming_every_tree_does_not_confirm_false_ones():
    result = make_result(np.vstack([TRUE_POINTS, make_random_points(1000, seed=3)]))
    result = result.corrected([Change(op="rename", id=id, species="elm") for id in result.ids], "Ann")
    result = check_sample(result, species=["elm"] * 2000)
    elm = result.inventory()["species"]["elm"]["estimate"]
    assert contains_count(elm, 2000) and elm["count"] == result.estimate["count"]


def test_plot_has_no_interval_until_its_own_patches_support_one():
    is_missed = (TRUE_POINTS < 650).all(axis=1)
    result = check_sample(
        make_plotted_result(TRUE_POINTS[~is_missed], missed=(0, 0, 650, 650), rest=(650, 0, 3000, 3000))
    )
    assert result.plot_summaries()[0]["estimate"] is None and result.plots_note
    estimate = check_planned(result, plots=["MISSED"]).plot_summaries()[0]["estimate"]
    assert estimate == dict.fromkeys(("count", "low", "high"), is_missed.sum())


def test_patches_in_one_plot_estimate_that_plot_and_do_not_bias_the_site():
    covered_count = 0
    for seed in range(12):
        result = check_sample(make_plotted_result(), 30, seed, plots=["west"])  # where the model misses most
        assert all(patch.box[0] < 1000 for patch in result.review.patches)
        west, middle, _ = result.plot_summaries()
        assert result.estimate is None and west["estimate"] and middle["estimated_count"] is None
        result = check_planned(result)
        assert sum(plot["estimated_count"] for plot in result.plot_summaries()) == result.estimate["count"]
        covered_count += contains_count(result.estimate, 2000)
    assert covered_count >= 11


@pytest.mark.parametrize("seed", range(4))
def test_enlarged_plots_need_exactly_the_patches_that_the_basis_states(seed):
    result = check_sample(make_plotted_result(a=(1500, 0, 3000, 3000)), 24, seed)
    assert result.estimate
    enlarged = result.with_plots(make_plots(result, **THIRDS))
    plan = enlarged.plan_checks()
    assert enlarged.estimate is None and not enlarged.warnings
    assert f"needs {plan.patch_count} more checked patches" in enlarged.basis
    assert sum(plan.by_plot.values()) == plan.patch_count == plan.undrawn_count
    assert enlarged.with_planned_patches().estimate is None
    finished = check_planned(enlarged)
    assert contains_count(finished.estimate, 2000) and len(finished.review.patches) == 24 + plan.patch_count
    assert finished.marked([len(finished.review.patches)], "open", "Ann").estimate is None


def test_open_patches_outside_the_current_plots_are_not_pending():
    result = make_plotted_result().with_patches(30, seed=0)
    pending = list_pending_patches(result.with_plots(make_plots(result, east=THIRDS["east"])))
    assert pending == [patch for patch in result.review.patches if patch.box[2] > 2001] != []


def test_plots_that_miss_the_image_give_no_estimate():
    result = check_sample(make_result(DETECTED))
    assert result.with_plots(make_plots(result, away=(9000, 0, 9100, 100))).estimate is None


def test_following_the_plan_reaches_the_target_precision():
    assert make_plotted_result().plan_checks(5).is_lower_bound
    result = check_sample(make_plotted_result())
    plan = result.plan_checks(5)
    assert not plan.is_lower_bound and f"{plan.by_plot['east']} in east" in plan.message
    while result.plan_checks(5).patch_count:
        result = check_planned(result, 5)
    assert result.estimates.site.total.precision_percent <= 5 and "No more" in result.plan_checks(5).message
    assert len(result.review.patches) - 20 == pytest.approx(plan.patch_count, rel=0.4)


def test_plan_predicts_the_sample_size_and_stopping_at_the_target_keeps_coverage():
    covered_fraction, planned, used = coverage.follow_plans(coverage.check_all_cells(make_result(DETECTED), SITE), 60)
    assert covered_fraction >= 0.93 and used == pytest.approx(planned, rel=0.15)


@pytest.mark.parametrize(
    ("precision_percent", "plots", "cause"), [(0.05, [], "give 5"), (5, ["north"], "The plots are: west, middle")]
)
def test_invalid_plan_is_rejected(precision_percent, plots, cause):
    with pytest.raises(BadInput, match=cause):
        make_plotted_result().plan_checks(precision_percent, plots=plots)
