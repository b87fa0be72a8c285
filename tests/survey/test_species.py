"""Naming species from a few examples. Only the tests that use `backbone_file` need the pretrained weights."""

import json
import os
import subprocess
import sys
from contextlib import closing

import numpy as np
import pyogrio
import pytest

import crowncount
from crowncount import BadInput, BadModel, Change, Classifier, EngineError
from crowncount.cli import main
from crowncount.engines.backbone import weights
from crowncount.engines.backbone.runner import Backbone
from crowncount.survey.imagery.opening import open_image
from crowncount.survey.inventory import stored
from crowncount.survey.options import Options, SurveySettings
from crowncount.survey.species import naming
from crowncount.survey.species.features import FEATURE_SIZE, read_crown_crops
from tests.support.images import ROOT, get_shared_path, write_geotiff
from tests.support.models import write_marker_model
from tests.support.species import draw_mixed_stand, get_backbone_file, get_true_species
from tests.support.surveys import make_random_points, make_result

# Every 128th value for a seeded crop, from the transformers library's Dinov2Model: the normalised hidden_states[6].
REFERENCE_EMBEDDING = [-0.9621, -2.2957, 1.0537, -0.8546, -2.2221, -0.2184]
SPECIES = np.array(["oak", "birch", "oak", "birch", "oak", "birch", "oak", "birch", "oak", "rowan"] * 100)


@pytest.fixture(scope="module")
def features():
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(3, FEATURE_SIZE))[np.unique(SPECIES, return_inverse=True)[1]]
    return rng.normal(centres, 0.6).astype(np.float16)


@pytest.fixture
def backbone_file(monkeypatch):
    monkeypatch.setenv("CROWNCOUNT_BACKBONE_FILE", str(get_backbone_file()))


def rename_trees(result, ids, species=None):
    return result.corrected([Change(op="rename", id=id, species=species or SPECIES[id - 1]) for id in ids], "ann")


def make_examples(ids=range(1, 9)):
    return rename_trees(make_result(make_random_points(len(SPECIES))), ids)


def list_species(result):
    return [tree.species for tree in result.trees]


def test_trees_take_the_species_of_similar_examples_and_the_rest_stay_trees(features):
    named = naming.predict_species(make_examples(), features)
    assert list_species(named) == np.where(SPECIES == "rowan", "tree", SPECIES).tolist()
    assert all(0.5 <= tree.species_probability <= 1 for tree in named.trees)
    assert named.to_summary()["classifier"] == {"species": ["birch", "oak"], "examples": 8}
    assert list_species(naming.predict_species(rename_trees(named, [10, 20]), features)) == SPECIES.tolist()


@pytest.mark.parametrize("ids", [[1], [1, 3, 5]])
def test_examples_of_one_species_name_only_that_species(features, ids):
    named = np.array(list_species(naming.predict_species(make_examples(ids), features)))
    assert set(named[SPECIES != "oak"]) == {"tree"}
    assert np.mean(named[SPECIES == "oak"] == "oak") > 0.95


def test_users_names_are_never_overwritten_and_undo_restores_the_rest(features):
    examples = rename_trees(make_examples(range(1, 41)), [41], "birch")  # Tree 41 looks like an oak.
    examples = examples.corrected([Change(op="add", x=5, y=5, species="ash"), Change(op="remove", id=2)], "ann")
    named = naming.predict_species(examples, features)
    trees = {tree.id: tree for tree in named.trees}
    assert (trees[41].species, trees[41].species_probability, trees[1001].species) == ("birch", 1, "ash")
    assert named.count == examples.count
    assert named.with_predictions(None).to_dict() == examples.to_dict()


def test_predictions_and_classifier_survive_storage(features, tmp_path):
    named = naming.predict_species(make_examples(), features)
    reopened = stored.from_bytes(stored.to_bytes(crowncount.Survey([named]))).result
    assert reopened.to_dict() == named.to_dict()
    Classifier.from_result(reopened).save(tmp_path / "mine.json")
    unnamed = make_result(make_random_points(len(SPECIES)))
    reused = naming.predict_species(unnamed, features, Classifier.load(tmp_path / "mine.json"))
    assert list_species(reused) == list_species(named)


def test_species_estimates_rest_only_on_names_that_a_checker_saw(features):
    patch_ids = range(1, 26)
    checked = make_examples().with_patches(25, seed=1).marked(patch_ids, "checked", "ann")
    named = naming.predict_species(checked, features)
    assert named.estimate == checked.estimate
    assert named.inventory()["species"]["oak"]["estimate"] is None
    assert any("no estimates by species" in warning for warning in named.warnings)

    confirmed = named.marked(patch_ids, "checked", "ann")
    estimate = confirmed.inventory()["species"]["oak"]["estimate"]
    assert estimate["low"] <= 500 <= estimate["high"]
    assert confirmed.with_predictions(None).inventory()["species"]["oak"]["estimate"] == estimate


def test_survey_without_examples_is_rejected_before_the_image_is_read():
    with pytest.raises(BadInput, match="no examples"):
        crowncount.classify(make_result([(50, 50)]), "missing.tif")


@pytest.mark.parametrize("change", [{"version": 2}, {"biases": []}, {"feature_means": [1]}, {"species": ["a\nb"] * 3}])
def test_invalid_classifier_file_is_rejected(change):
    with pytest.raises(BadInput, match="not a classifier"):
        Classifier.from_bytes(json.dumps(Classifier.load("bundled").model_dump() | change).encode())


def test_crops_do_not_depend_on_how_the_image_is_read(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (300, 4500, 3), np.uint8)
    corners = np.random.default_rng(1).uniform(0, (4470, 270), (40, 2))
    boxes = np.vstack([np.hstack([corners, corners + 30]), [[0, 0, 40, 10], [2030, 100, 2070, 140]]])

    def read_crops(image):
        with closing(open_image(image, Options(), SurveySettings())) as source:
            return np.array([crop for _, crop in sorted(read_crown_crops(source, boxes), key=lambda pair: pair[0])])

    assert np.array_equal(read_crops(write_geotiff(tmp_path / "a.tif", pixels, tiled=True)), read_crops(pixels))


def test_wrong_or_unavailable_weights_give_a_remedy(tmp_path, monkeypatch):
    (tmp_path / "other.safetensors").write_bytes(b"other")
    with pytest.raises(BadModel, match="SHA-256"):
        Backbone(SurveySettings(backbone_file=tmp_path / "other.safetensors"))

    def fail_download(*arguments, **options):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_download)
    with pytest.raises(EngineError, match="CROWNCOUNT_BACKBONE_FILE"):
        weights.download_weights(tmp_path)


def test_embedding_matches_the_reference_implementation(backbone_file):
    crop = np.random.default_rng(0).integers(0, 256, (84, 84, 3), np.uint8)
    with closing(Backbone(SurveySettings(device="cpu"))) as backbone:
        embedding = backbone.embed_crops([crop])[0]
    assert embedding[::128] == pytest.approx(REFERENCE_EMBEDDING, abs=2e-3)


def test_backbone_runs_as_an_fp16_engine(backbone_file, simulate_gpu):
    gpu = simulate_gpu()
    program = """
import numpy as np
from crowncount.engines.backbone.runner import Backbone
from crowncount.engines.settings import EngineSettings
backbone = Backbone(EngineSettings(device="gpu"))
print(backbone.embed_crops([np.random.default_rng(0).integers(0, 256, (84, 84, 3), np.uint8)])[0, ::128].tolist())
backbone.close()
"""
    process = subprocess.run([sys.executable, "-c", program], env=os.environ | gpu.env, capture_output=True, cwd=ROOT)
    assert process.returncode == 0, process.stderr.decode()
    assert json.loads(process.stdout) == pytest.approx(REFERENCE_EMBEDDING, abs=0.05)
    assert gpu.builds() == 1


def test_command_names_trees_from_species_edited_in_the_geopackage(backbone_file, tmp_path, monkeypatch, capsysbinary):
    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        return exit_info.value.code, capsysbinary.readouterr()

    def list_named_pairs(*arguments):
        status, output = run_command(*arguments, "--format", "json")
        assert status == 0, output.err
        return {(get_true_species(tree["box"]), tree["species"]) for tree in json.loads(output.out)["trees"]}

    monkeypatch.chdir(tmp_path)
    model = write_marker_model(tmp_path / "model.onnx", names=("tree", "palm"), gsd_m=0.1)
    write_geotiff("site.tif", draw_mixed_stand())
    write_geotiff("next.tif", draw_mixed_stand(seed=1))
    run_command("detect", "site.tif", "--model", model, "-o", "site.gpkg")
    trees = crowncount.open_survey("site.gpkg").result.trees
    metadata, _, points, columns = pyogrio.raw.read("site.gpkg", layer="trees")
    true_species = np.array([get_true_species(tree.box) for tree in trees])
    for species in ("oak", "birch"):
        columns[list(metadata["fields"]).index("species")][np.flatnonzero(true_species == species)[:5]] = species
    pyogrio.raw.write(
        "site.gpkg", points, columns, metadata["fields"], layer="trees", geometry_type="Point", crs="EPSG:4326"
    )

    expected = {("oak", "oak"), ("birch", "birch"), ("dead", "tree")}
    classify = "classify", "site.gpkg", "--image", "site.tif"
    assert list_named_pairs(*classify, "-o", "site.gpkg", "--save-classifier", "mine.json") == expected
    assert list_named_pairs("recount", "site.gpkg") == expected
    assert list_named_pairs("detect", "next.tif", "--model", model, "--classifier", "mine.json") == expected

    monkeypatch.setenv("CROWNCOUNT_BACKBONE_FILE", "missing")  # The cached features make the backbone unnecessary.
    assert list_named_pairs(*classify) == expected
    assert list_named_pairs("classify", "site.gpkg", "--undo") == expected | {("oak", "tree"), ("birch", "tree")}
    write_geotiff("other.tif", draw_mixed_stand(), gsd_m=0.2)
    status, output = run_command("classify", "site.gpkg", "--image", "other.tif")
    assert status == 2 and b"other ground" in output.err


def test_bundled_classifier_names_palms_and_leaves_a_forest_alone(backbone_file, detector):
    palms = next(get_shared_path("data/sites/oil-palm/images").glob("Stank*"))
    named = detector.detect(palms, gsd_m=0.084, classifier="bundled")
    assert named.counts["palm"] > 0.9 * named.count > 50
    forest = detector.detect(get_shared_path("data/rasters/forest-plot.tif"), classifier="bundled")
    assert forest.counts["tree"] == forest.count > 0
