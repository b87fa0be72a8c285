"""A survey that QGIS itself has edited and saved, with a style and a project, is recounted in place."""

import subprocess
from pathlib import Path

import pytest

from crowncount import open_survey, save
from crowncount.cli import main
from tests.support.stores import require_dependency
from tests.support.surveys import make_random_points, make_result


def run_qgis(action, path):
    require_dependency(Path("/usr/lib/python3/dist-packages/qgis").exists(), "python3-qgis")
    command = ["/usr/bin/python3", Path(__file__).with_name("edit_in_qgis.py"), action, path]
    env = {"QT_QPA_PLATFORM": "offscreen", "HOME": str(path.parent)}  # without the paths of this environment's GDAL
    process = subprocess.run(command, env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.split()


def test_edits_saved_by_qgis_are_recounted_and_its_project_still_opens(tmp_path):
    result = make_result(make_random_points(600)).with_patches(20, seed=0)
    save(result, path := tmp_path / "site.gpkg")
    run_qgis("edit", path)

    with pytest.raises(SystemExit, match=r"^0$"):
        main(["recount", str(path)])

    recounted = open_survey(path).result
    trees = {tree.id: tree for tree in recounted.trees}
    assert 1 not in trees and (trees[2].species, trees[601].species) == ("Scots pine", "björk")
    assert recounted.listed.centres[1] == pytest.approx(result.listed.centres[2:4].mean(axis=0), abs=0.1)
    assert len(recounted.review.corrections) == 4 and len(recounted.review.checked) == 20 and recounted.estimate
    assert run_qgis("print", path) == ["600", "forester"]
