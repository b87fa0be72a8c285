import json
import subprocess
import sys

import pytest
from affine import Affine
from PIL import Image

import crowncount
from crowncount.cli import main
from tests.support.images import encode_image, get_shared_path, make_north_up_transform, write_geotiff
from tests.support.models import draw_markers, make_lattice


@pytest.fixture
def run_detect(markers, tmp_path):
    def run_detect(*arguments, model=markers):
        command = [sys.executable, "-m", "crowncount", "detect", "--model", model, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    return run_detect


def test_one_image_prints_a_table_and_writes_every_output(run_detect, tmp_path, markers):
    raster = write_geotiff(tmp_path / "a.tif", draw_markers((640, 640), make_lattice(7), [(320, 320)]))
    process = run_detect("a.tif", "-o", "a.json", "-o", "out/a.jpg", "-o", "a.gpkg", "--confidence", 0.6)
    assert process.returncode == 0, process.stderr
    rows = [line.split()[:2] for line in process.stdout.splitlines()]
    assert ["red", "7"] in rows and ["Total", "8"] in rows
    assert (
        json.loads((tmp_path / "a.json").read_text())
        == crowncount.detect(raster, model=markers, confidence=0.6).to_dict()
    )
    assert Image.open(tmp_path / "out/a.jpg").width == 1000


def test_directory_continues_after_bad_files_and_has_no_total(run_detect, tmp_path):
    (tmp_path / "flight/day 2").mkdir(parents=True)
    good = {"flight/[bold]1.JPG": 1, "flight/day 2/榆.png": 2, "flight/z.webp": 3}
    for name, count in good.items():
        (tmp_path / name).write_bytes(encode_image(draw_markers((640, 640), make_lattice(count))))
    for name in ("b.jpg", "._b.jpg", "notes.txt", "c.ecw", "z.dng"):
        (tmp_path / "flight" / name).write_text("not an image")
    process = run_detect("flight", "flight/z.webp", "missing.jpg", "-o", "all.json", "-o", "boxes.jpg")
    report = json.loads((tmp_path / "all.json").read_text())
    assert process.returncode == 1
    assert {image["file"]: image["count"] for image in report["images"]} == good
    assert [failure["file"] for failure in report["failures"]] == ["flight/b.jpg", "missing.jpg"]
    assert "[bold]1.JPG" in process.stdout and "Total" not in process.stdout and "count" not in report
    assert "passed over: flight/c.ecw." in process.stderr
    assert "Failed: flight/b.jpg" in process.stderr and "must not be added up" in process.stderr
    assert (tmp_path / "boxes/flight/day 2/榆.png.jpg").exists()


def test_tiles_are_counted_as_one_site(run_detect, tmp_path):
    (tmp_path / "tiles").mkdir()
    pixels = draw_markers((640, 640), make_lattice(60))
    for left, right in ((0, 308), (308, 640)):  # through a column of crowns
        write_geotiff(
            tmp_path / f"tiles/{left}.tif",
            pixels[:, left:right],
            transform=make_north_up_transform(0.1) @ Affine.translation(left, 0),
        )
    process = run_detect(
        "tiles", "--as-one", "--format", "json", "-o", "site.html", "-o", "site.gpkg", "--client", "Elm"
    )
    assert json.loads(process.stdout)["count"] == 60
    assert "60 trees, unchecked" in (tmp_path / "site.html").read_text()
    with pytest.raises(SystemExit, match="0"):
        main(["recount", f"{tmp_path}/site.gpkg", "--image", f"{tmp_path}/tiles", "-o", f"{tmp_path}/again.html"])
    assert "Client<dd>Elm" in (tmp_path / "again.html").read_text() == (tmp_path / "site.html").read_text()


def test_a_format_can_be_printed(run_detect, tmp_path):
    write_geotiff(tmp_path / "a.tif", draw_markers((640, 640), make_lattice(7)))
    assert len(json.loads(run_detect("a.tif", "--format", "geojson").stdout)["features"]) == 7


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("-o", "a.jpg"), "one of the inputs"),
        (("-o", "a.xlsx"), "gives no format"),
        (("-o", "a.jpg/b.json"), "Cannot write"),
        (("-o", "a.geojson"), "needs coordinates"),
        (("--confidence", 25), "confidence"),
        (("--plots", "none.gpkg"), "No such file"),
    ],
)
def test_invalid_arguments_are_reported_and_nothing_is_written(run_detect, tmp_path, arguments, cause):
    (tmp_path / "a.jpg").write_bytes(original := encode_image(draw_markers((64, 64)), "JPEG"))
    process = run_detect("a.jpg", *arguments)
    assert process.returncode and cause in process.stderr and "Traceback" not in process.stderr
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a.jpg": original}


def test_a_pt_file_gives_the_trees_of_its_export(run_detect):
    pytest.importorskip("ultralytics")
    arguments = get_shared_path("data/tile.jpg"), "--format", "json"
    pt, onnx = (
        json.loads(run_detect(*arguments, model=get_shared_path(f"models/yolov8n-crowns.{kind}")).stdout)
        for kind in ("pt", "onnx")
    )
    assert pt["model"]["name"] == "yolov8n-crowns"
    assert pt["counts"] == onnx["counts"] and pt["count"] > 0
