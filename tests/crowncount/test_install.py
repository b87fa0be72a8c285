"""The installed package must work outside the checkout, using only the files that it ships."""

import os
import subprocess
import sys
import sysconfig
import venv

import pytest

from crowncount.engines.probe import draw_canopy
from tests.support.images import ROOT, encode_image
from tests.support.server import Server


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_serves_and_detects(tmp_path, source):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    venv.create(home := tmp_path / "venv", symlinks=False)  # a copied interpreter does not find its own libexpat first
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    subprocess.run([*pip, "--python", home / "bin/python", "install", "--no-deps", package], check=True)
    # Adding the libraries as a plain path excludes this environment's editable install of the checkout.
    (next(home.glob("lib/*/site-packages")) / "libraries.pth").write_text(sysconfig.get_path("purelib"))

    (tmp_path / "a.jpg").write_bytes(image := encode_image(draw_canopy(640, 640, seed=0), "JPEG"))
    command = home / "bin/crowncount"
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    completed = subprocess.run(
        [command, "detect", "a.jpg", "--format=json"], cwd=tmp_path, env=env, capture_output=True
    )
    with Server(tmp_path, command=[command], cwd=tmp_path) as server:
        response = server.detect(image)
    assert response.json()["count"] >= 30
    assert completed.stdout == response.content
