import json

import numpy as np
import pytest
import typer
from lxml import html
from typer.testing import CliRunner

from crowncount.cli.evaluate import evaluate as command
from crowncount.errors import BadInput
from crowncount.survey.detector import BaseDetector
from crowncount.training.dataset import load
from crowncount.training.evaluation import evaluate, evaluating, html_report, json_report
from crowncount.training.evaluation.tables import build_tables
from tests.support.images import get_shared_path
from tests.support.models import draw_markers, get_marker_boxes, write_marker_model
from tests.training.dataset.factories import make_voc_xml, write_file


def write_model_file(path, names=("red", "blue"), **metadata):
    path.parent.mkdir(exist_ok=True)
    return write_marker_model(path, (128, 128), names=names, **metadata)


def write_marker_dataset(root, names=("Blue", "RED"), side=128, zoom=1):
    """Two images with a blue mark and a red one that scores 0.42. The classes are in the model's opposite order."""
    rgb = draw_markers((side, side), blue=[(16, 16)])
    rgb[side - 24 : side - 16, side - 24 : side - 16] = (187, 0, 0)
    boxes = np.array(get_marker_boxes([(16, 16), (side - 24, side - 24)])) * zoom
    for stem in "ab":
        write_file(root / f"{stem}.png", rgb.repeat(zoom, axis=0).repeat(zoom, axis=1))
        write_file(
            root / f"{stem}.xml", make_voc_xml((names[0], *boxes[0]), (names[1], *boxes[1]), size=(side * zoom,) * 2)
        )
    return root


def get_overall_score(result, name):
    return result.model.scores["all"].overall[name].value


def test_classes_are_matched_by_name_and_counts_follow_the_models_threshold(tmp_path):
    model, data = write_model_file(tmp_path / "m.onnx", confidence=0.6), write_marker_dataset(tmp_path / "data")
    default, lower = evaluate(model, data, draws=20), evaluate(model, data, confidence=0.3, draws=20)
    assert default.classes == ["Blue", "RED"]
    assert (
        get_overall_score(default, "ap50_95"),
        get_overall_score(default, "counted"),
        get_overall_score(default, "recall"),
    ) == (1, 2, 0.5)
    assert (
        get_overall_score(lower, "ap50_95"),
        get_overall_score(lower, "counted"),
        get_overall_score(lower, "recall"),
    ) == (1, 4, 1)


def test_images_are_letterboxed_or_scaled_by_ground_resolution(tmp_path):
    model = write_model_file(tmp_path / "m.onnx", gsd_m=0.1)
    data = load(write_marker_dataset(tmp_path / "data", side=256, zoom=2)).with_default_gsd(0.05)
    by_ground, letterboxed = (evaluate(model, data, resize=mode, draws=0) for mode in ("ground", "letterbox"))
    assert (get_overall_score(by_ground, "ap50"), by_ground.model.models[0]["resized"]) == (1, "2 by resolution")
    assert (get_overall_score(letterboxed, "ap50"), letterboxed.model.models[0]["resized"]) == (0, "2 letterboxed")
    with BaseDetector(model) as detector:
        assert get_overall_score(by_ground, "counted") == 2 * detector.detect(data.samples[0].image, gsd_m=0.05).count


def test_a_species_that_the_model_lacks_counts_as_missed(tmp_path):
    result = evaluate(
        write_model_file(tmp_path / "m.onnx"), write_marker_dataset(tmp_path / "data", ("blue", "elm")), draws=0
    )
    assert (result.classes, get_overall_score(result, "ap50")) == (["blue", "elm", "red"], 0.5)
    assert result.model.scores["all"].species["red"]["counted"].value == 2
    assert "has no class for elm" in result.warnings[0]
    assert "50% of the labels, count as missed, so mAP cannot exceed 50%" in result.warnings[0]
    assert "No crown in this split is labelled red" in result.warnings[1]


def test_with_no_name_in_common_only_crowns_can_be_scored(tmp_path):
    model, data = write_model_file(tmp_path / "m.onnx"), write_marker_dataset(tmp_path / "data", ("oak", "elm"))
    with pytest.raises(BadInput, match="share no class name"):
        evaluate(model, data)
    assert get_overall_score(evaluate(model, data, any_species=True, draws=0), "ap50") == 1


def test_each_site_is_scored_class_agnostic_with_its_misnamed_fraction(tmp_path):
    model = write_model_file(tmp_path / "m.onnx", ("palm", "tree"), confidence=0.3)
    strict = write_model_file(tmp_path / "strict.onnx", ("palm", "tree"), confidence=0.6)
    data = {
        "forest": write_marker_dataset(tmp_path / "a", ("oak", "oak")),
        "estate": write_marker_dataset(tmp_path / "b", ("palm", "palm")),
    }
    forest, estate = evaluate(model, data, against=strict, draws=0).sites
    assert [(site.name, site.images) for site in (forest, estate)] == [("forest", 2), ("estate", 2)]
    assert (forest.misnamed, estate.misnamed) == ({"model": 0.5, "against": 0}, {"model": 0, "against": 0})
    assert forest.scores["model"]["ap50"].value == 1
    assert [forest.scores[side]["relative_bias"].value for side in ("model", "against")] == [0, -0.5]

    by_rule = evaluate(model, data["estate"], site=["B.*=north"], draws=0)
    assert [site.name for site in by_rule.sites] == ["other images", "north"]
    assert build_tables(by_rule)[1].rows[1] == ["north", "m.onnx", "1", "2", "2", "+0.0", "100.0", "0.0"]


def test_a_large_image_of_unknown_resolution_is_refused_by_name(tmp_path):
    with pytest.raises(BadInput, match=r"^a\.png: .*`gsd_m`"):
        evaluate(write_model_file(tmp_path / "m.onnx", gsd_m=0.1), write_marker_dataset(tmp_path / "data", side=256))


def test_a_pt_file_is_converted_first(tmp_path, monkeypatch):
    model = write_model_file(tmp_path / "m.onnx")
    monkeypatch.setattr(evaluating, "ensure_onnx", {tmp_path / "m.pt": model}.get)
    assert get_overall_score(evaluate(tmp_path / "m.pt", write_marker_dataset(tmp_path / "data"), draws=0), "ap50") == 1


@pytest.mark.parametrize(
    ("metadata", "options", "cause"),
    [
        ({}, {"resize": "ground"}, "does not state its ground resolution"),
        ({"gsd_m": 0.1}, {"resize": "ground"}, "resolution of a.png, b.png is unknown"),
        ({}, {"split": "test"}, "no images in a split named 'test'"),
        ({}, {"site": ["c*=north"]}, "matches no image"),
        ({}, {"site": ["north"]}, "PATTERN=SITE"),
        ({}, {"confidence": 25}, "confidence=25"),
    ],
)
def test_invalid_options_are_rejected(tmp_path, metadata, options, cause):
    with pytest.raises(BadInput, match=cause):
        evaluate(write_model_file(tmp_path / "m.onnx", **metadata), write_marker_dataset(tmp_path / "data"), **options)


def test_the_command_compares_two_models_in_reports_that_keep_names_as_text(tmp_path):
    name = "<img> [/b] 核桃"
    new, old = (
        write_model_file(tmp_path / directory / "model.onnx", (name, "blue"), confidence=confidence)
        for directory, confidence in (("new", 0.3), ("old", 0.6))
    )
    data = write_marker_dataset(tmp_path / "data", ("blue", "red"))
    app = typer.Typer()
    app.command()(command)
    arguments = ["--model", new, "--against", old, "--data", data, "--rename", f"red={name}"]
    arguments += ["-o", tmp_path / "r.html", "-o", tmp_path / "r.json"]
    output = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output
    assert "Difference: new/model.onnx less old/model.onnx" in output
    assert name in output
    assert json.loads((tmp_path / "r.json").read_bytes())["difference"]["all"]["overall"]["recall"]["value"] == 0.5
    page = html.fromstring((tmp_path / "r.html").read_bytes())
    assert name in page.xpath("//th/text()")
    assert not page.xpath("//img | //script")
    assert not list(page.iterlinks())
    assert len(page.xpath("//svg")) == 2
    assert len(page.xpath("//h2[starts-with(., 'Confusion matrix')]")) == 2


def test_the_stock_model_scores_what_ultralytics_gave_it():
    result = evaluate(get_shared_path("models/yolov8n-crowns.onnx"), get_shared_path("data/crowns"), iou=0.7, draws=0)
    assert get_overall_score(result, "ap50") == pytest.approx(0.681, abs=0.015)
    assert get_overall_score(result, "relative_bias") == pytest.approx(0.31, abs=0.015)


def test_a_score_of_zero_from_wrong_names_is_explained_in_every_report(tmp_path):
    model, data = write_model_file(tmp_path / "m.onnx"), write_marker_dataset(tmp_path / "data", ("red", "blue"))
    result = evaluate(model, data, draws=0)
    reason = "m.onnx detects 100% of the red crowns as blue. They count as missed"
    assert get_overall_score(result, "ap50") == 0
    assert reason in html.fromstring(html_report(result, "Scores")).find_class("warnings")[0].text_content()
    assert reason in " ".join(json.loads(json_report(result))["warnings"])
