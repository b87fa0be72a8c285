import base64
import io
import subprocess
import sys

import numpy as np
import pytest
from lxml import html
from PIL import Image
from typer.testing import CliRunner

from crowncount.cli.dataset import app
from crowncount.errors import BadInput
from crowncount.survey.export.picture import get_label_colour
from crowncount.training.dataset import load
from tests.support.images import get_shared_path
from tests.training.dataset.factories import make_canopy, make_voc_xml, write_file, write_yolo_dataset


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_voc_tiles_are_split_then_augmented_and_the_input_is_untouched(tmp_path):
    for index in range(10):
        write_file(tmp_path / f"in/JPEGImages/{index}.jpg", make_canopy(200, 100, index))
        write_file(tmp_path / f"in/Annotations/{index}.xml", make_voc_xml(("核桃", 80, 30, 120, 70)))
    before = read_files(tmp_path / "in")
    run_command("split", tmp_path / "in", "--gsd-m", 0.05, "--rename", "核桃=walnut", "-o", tmp_path / "split")
    run_command("augment", tmp_path / "split", "--species", "walnut", "-o", tmp_path / "more")
    dataset = load(tmp_path / "more")
    assert {name: len(samples) for name, samples in dataset.splits.items()} == {"train": 40, "val": 1, "test": 1}
    assert (dataset.classes, dataset.gsd_m) == (["walnut"], 0.05)
    assert read_files(tmp_path / "in") == before


def test_existing_directory_is_never_overwritten(tmp_path):
    before = read_files(write_yolo_dataset(tmp_path, {"a.txt": ""}))
    with pytest.raises(BadInput, match="already exists"):
        run_command("convert", tmp_path, "--to", "coco", "-o", tmp_path)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("ratios", ["8:1", "8,1,1", "0:1:1", "8:-1:1"])
def test_bad_ratios_are_refused(tmp_path, ratios):
    with pytest.raises(BadInput, match="8:1:1"):
        run_command(
            "split", write_yolo_dataset(tmp_path / "in", {"a.txt": ""}), "--ratios", ratios, "-o", tmp_path / "out"
        )


def test_the_summary_shows_names_as_text_and_draws_each_class_in_its_colour(tmp_path):
    names = ["<script>x</script>", "[/b] 核桃 :pine:"]
    write_yolo_dataset(tmp_path / "in", {"a.txt": "0 0.25 0.5 0.2 0.4\n1 0.75 0.5 0.2 0.4\n"}, names=repr(names))
    output = run_command("summary", tmp_path / "in", "-o", tmp_path / "sheet.html")
    page = html.fromstring((tmp_path / "sheet.html").read_bytes())
    assert all(name in output for name in names)
    assert [key.text_content() for key in page.find_class("key")] == names
    assert not page.xpath("//script")
    ((_, _, link, _),) = page.iterlinks()
    picture = np.asarray(Image.open(io.BytesIO(base64.b64decode(link.removeprefix("data:image/jpeg;base64,")))), int)
    for label, left in enumerate((75, 325)):
        assert np.abs(picture[125, left - 2 : left + 3] - get_label_colour(label)).max(axis=1).min() < 60


def test_the_summary_names_a_leak_and_a_missing_class(tmp_path):
    write_yolo_dataset(tmp_path, {"a.txt": "0 0.5 0.5 0.2 0.2"}, extra="test: images/test")
    write_file(tmp_path / "images/test/b.png", make_canopy(200, 100)[::-1])
    write_file(tmp_path / "labels/test/b.txt", "1 0.5 0.5 0.2 0.2")
    output = run_command("summary", tmp_path)
    assert "a.jpg and b.png" in output
    assert "The train split has no pine." in output


def test_preparing_and_evaluating_need_no_pytorch():
    script = (
        "import sys, crowncount.training.evaluation, crowncount.training.dataset.summary;"
        "from crowncount.training.dataset.cutting import tiles, video;"
        "sys.exit('torch' in sys.modules or 'ultralytics' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_idtrees_plots_become_a_species_dataset_with_duplicate_plots_in_one_split(tmp_path):
    source = get_shared_path("data/idtrees")
    run_command(
        *("tiles", source / "rgb", "--labels", source / "train_MLBS.shp", "--labels", source / "train_OSBS.shp"),
        *("--field", "indvdID", "--species-table", source / "train_data.csv", "--species-column", "scientificName"),
        *("--unidentified", "unknown", "--rename", "Quercus*=oak", "--rename", "*=other", "-o", tmp_path / "tiles"),
    )
    run_command("split", tmp_path / "tiles", "--no-compare-pixels", "--ratios", "1:1:1", "-o", tmp_path / "species")
    dataset = load(tmp_path / "species")
    split_by_stem = {sample.image.stem: name for name, samples in dataset.splits.items() for sample in samples}
    assert (len(split_by_stem), dataset.classes, dataset.gsd_m) == (85, ["oak", "other"], 0.1)
    assert split_by_stem["OSBS_16_x0_y0"] == split_by_stem["OSBS_35_x0_y0"]
