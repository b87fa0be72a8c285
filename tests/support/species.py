"""The backbone's weights, and an image of marker trees that have crowns of three different colours."""

from pathlib import Path

import numpy as np
import pytest
from huggingface_hub.constants import HF_HOME

from crowncount.engines.backbone.weights import download_weights
from crowncount.errors import EngineError
from tests.support.clients import TRUE_10_CM
from tests.support.images import write_geotiff
from tests.support.models import RED, draw_markers, make_lattice

CROWN_COLOURS = {"oak": (40, 140, 40), "birch": (200, 220, 120), "dead": (20, 20, 20)}
CORNERS = make_lattice(60)
TRUE_SPECIES = ["oak", "birch"] * 26 + ["dead"] * 8


def get_backbone_file():
    """Return the weights, which are downloaded once into the user's cache, or skip the test."""
    try:
        return download_weights(Path(HF_HOME, "crowncount-tests"))
    except EngineError:
        pytest.skip("facebook/dinov2-small cannot be downloaded")


def install_backbone(server):
    """Link the weights into a running server's data directory, where it would otherwise download them."""
    (directory := server.log.parent / "data/backbone").mkdir(exist_ok=True)
    (directory / "model.safetensors").symlink_to(get_backbone_file())


def create_mixed_stand_job(user, model, directory, seed=0):
    raster = write_geotiff(directory / "stand.tif", draw_mixed_stand(seed), TRUE_10_CM)
    return user.run_job(files={"file": (raster.name, raster.read_bytes())}, model=model)


def draw_mixed_stand(seed=0):
    pixels, rng = draw_markers((640, 640)), np.random.default_rng(seed)
    for (x, y), species in zip(CORNERS, TRUE_SPECIES, strict=True):
        pixels[y - 8 : y + 16, x - 8 : x + 16] = rng.normal(CROWN_COLOURS[species], 4, (24, 24, 3)).clip(0, 255)
        pixels[y : y + 8, x : x + 8] = RED
    return pixels


def get_true_species(box):
    return TRUE_SPECIES[CORNERS.index((round(box[0]) + 4, round(box[1]) + 4))]
