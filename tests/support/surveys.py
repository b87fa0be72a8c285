"""Results with known trees, made without a model. Their pixels are 10 cm wide."""

import json

import numpy as np
import shapely
from pyproj import CRS

from crowncount.engines.model import Model
from crowncount.survey.geo.ground import measure_raster_ground
from crowncount.survey.geo.plots import Plots
from crowncount.survey.inventory.result import Result
from crowncount.survey.records.trees import Trees
from loadtest.counts.checker import check_open_patches
from tests.support.images import UTM, make_north_up_transform

MODEL = Model("made", "1", "0" * 64, ("tree", "palm"), 640, 640, 0.1, 0.5, 0.5, 40)


def make_result(points, size=(3000, 3000), confidences=0.9, empty=None, **options):
    points = np.reshape(points, (-1, 2)).astype(float)
    ground = measure_raster_ground(CRS(UTM).to_wkt(), make_north_up_transform(0.1), *size)
    boxes = np.hstack([points - 15, points + 15])
    detections = Trees.from_detections(boxes, np.full(len(points), confidences), np.zeros(len(points), np.intp))
    area_ha = (size[0] * size[1] - (empty.area if empty else 0)) * ground.pixel_area_m2 / 1e4
    options = {"confidence": 0.5, "iou": 0.5, "scale": 1.0, "scale_source": "resolution"} | options
    return Result(MODEL, "openvino", "fp32", options, *size, ground, area_ha, empty, detections, 0.25, ())


def make_plots(result, fields=None, **boxes):
    """Build plots from boxes in the result's pixels."""
    features = [
        {
            "type": "Feature",
            "properties": {"name": name} | (fields or {}).get(name, {}),
            "geometry": shapely.geometry.mapping(shapely.transform(shapely.box(*box), result.ground.to_lonlat)),
        }
        for name, box in boxes.items()
    ]
    return Plots.read(json.dumps({"type": "FeatureCollection", "features": features}).encode())


def make_random_points(count, seed=0, size=3000):
    return np.random.default_rng(seed).uniform(0, size, (count, 2))


TRUE_POINTS = make_random_points(2000)
SPECIES = np.where(np.arange(2000) % 4, "tree", "Oak")
# A model that finds nothing in a strip, and three in four of the rest.
DETECTED = TRUE_POINTS[(TRUE_POINTS[:, 0] > 400) & (np.arange(2000) % 8 > 1)]


def check_sample(result, patches=20, seed=1, true=TRUE_POINTS, species=SPECIES, plots=()):
    return check_open_patches(result.with_patches(patches, seed, plots=plots), true, species)
