from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from crowncount.errors import BadInput
from crowncount.training.architectures import Architecture
from crowncount.training.dataset import Dataset, Sample
from crowncount.training.plan import TrainingPlan, get_serving_scale
from crowncount.training.recipe import PRESETS, Recipe, load_recipe


def make_plan(side=640, gsd_m=0.1, crown_px=50, labels=(0, 1), start=(), **fields):
    boxes = np.tile([0.0, 0, crown_px, crown_px / 2], (len(labels), 1))
    samples = [Sample(Path("plot.png"), side, side, boxes, np.array(labels, int), gsd_m)]
    dataset = Dataset(["oak", "pine"], {"train": samples, "val": samples})
    return TrainingPlan.from_dataset(Architecture("yolov8n"), Recipe(**fields), dataset, *start)


@pytest.mark.parametrize(
    ("given", "gsd_m", "crown_px"),
    [
        ({"side": 400}, 0.0625, 80),  # enlarged to fill a tile
        ({"side": 200}, 0.05, 100),  # but no more than twice
        ({"side": 1024}, 0.1, 50),  # cropped, not shrunk
        ({"side": 4000, "gsd_m": 0.02, "crown_px": 576}, 0.06, 192),  # shrunk until its crowns fit
        ({"side": 320, "gsd_m": None}, None, 100),  # letterboxed, as it will be served
        ({"side": 1024, "gsd_m": None}, None, 50),  # tiled at its own size, as it will be served
        ({"gsd_m": None, "sources": {"plot*": {"gsd_m": 0.2}}}, 0.2, 50),
    ],
)
def test_the_model_learns_at_the_scale_at_which_it_will_be_served(given, gsd_m, crown_px):
    plan = make_plan(**given)
    assert (plan.recipe.gsd_m, plan.crown_px) == pytest.approx((gsd_m, crown_px))


@pytest.mark.parametrize(
    ("given", "warning"),
    [
        ({"labels": [0]}, "val split has no pine"),
        ({"gsd_m": None, "side": 4000, "crown_px": 900}, "span 900 px"),
        ({"sources": {"other*": {}}}, "other* matches no image"),
    ],
)
def test_risky_data_gives_a_warning(given, warning):
    assert make_plan().warnings == []
    assert warning in " ".join(make_plan(**given).warnings)


def test_untrainable_data_is_rejected():
    with pytest.raises(BadInput, match="no labelled crowns"):
        make_plan(labels=[])
    with pytest.raises(BadInput, match="names elm"):
        make_plan(sources={"*": {"unlabelled": ["elm"]}})
    with pytest.raises(BadInput, match="fallback is tree"):
        make_plan(fallback="tree")


def test_a_coarse_image_is_enlarged_no_more_than_serving_enlarges_it():
    sample = Sample(Path("plot.png"), 640, 640, np.zeros((0, 4)), np.zeros(0, int), 0.5)
    assert get_serving_scale(sample, Recipe(gsd_m=0.07)) == 4


def test_a_val_image_of_unknown_resolution_is_refused_before_training_and_not_after():
    (known,) = make_plan().train
    dataset = Dataset(["oak", "pine"], {"train": [known], "val": [replace(known, gsd_m=None)]})
    with pytest.raises(BadInput, match=r"resolution of plot\.png is unknown"):
        TrainingPlan.from_dataset(Architecture("yolov8n"), Recipe(), dataset)


def test_a_change_of_labels_changes_the_description():
    assert make_plan().to_dict() == make_plan().to_dict() != make_plan(labels=(1, 0)).to_dict()


@pytest.mark.parametrize("preset", sorted(path.stem for path in PRESETS.glob("*.yaml")))
def test_options_override_a_preset(preset):
    assert load_recipe(preset, {"epochs": 3, "lr": None}) == load_recipe(preset).model_copy(update={"epochs": 3})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("epoch: 3", "epoch: Extra"),
        ("imgsz: 100", "multiple of 32"),
        ("lr: .nan", "lr"),
        ("[", "read"),
        ("", "mapping"),
    ],
)
def test_a_bad_recipe_is_refused_by_name(text, cause, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(BadInput, match=cause):
        load_recipe(str(tmp_path / "mine.yaml"))


@pytest.mark.parametrize(
    ("start_classes", "crown_px", "expected_gsd_m", "warns"),
    [
        (["tree", "Pine"], 100, 0.08, False),
        (["tree"], 100, 0.0188, False),  # no class is inherited
        (["pine"], 32, 0.05, True),  # at 8 cm/px the crowns would span only 10 px
    ],
)
def test_a_run_keeps_the_resolution_of_a_starting_model_that_knows_its_species(
    start_classes, crown_px, expected_gsd_m, warns
):
    plan = make_plan(side=480, gsd_m=0.025, crown_px=crown_px, start=(start_classes, 0.08))
    assert plan.recipe.gsd_m == pytest.approx(expected_gsd_m, abs=1e-4)
    assert ("8 cm/px cannot be kept" in " ".join(plan.warnings)) == warns
