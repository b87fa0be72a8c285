"""Builds synthetic imagery and labels for the tests."""

import json
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from crowncount.training.dataset import Sample
from tests.support.images import UTM


def make_canopy(width, height, seed=0):
    """Return green noise at several scales, different for every seed."""
    rng = np.random.default_rng(seed)
    layers = (rng.normal(size=(height // step + 2, width // step + 2)) for step in (4, 9, 20))
    grey = sum(cv2.resize(layer, (width, height), interpolation=cv2.INTER_CUBIC) for layer in layers)
    return np.clip(grey[..., None] * 22 + (80, 130, 70), 0, 255).astype(np.uint8)


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def make_sample(name, boxes=(), labels=None, size=(100, 100), **fields):
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    return Sample(Path(name), *size, boxes, np.array(labels or [0] * len(boxes), np.int64), **fields)


def write_yolo_dataset(root, labels, names="[oak, pine]", extra=""):
    """One 200 x 100 training image for each label file."""
    for name, content in labels.items():
        write_file(root / "images/train" / f"{Path(name).stem}.jpg", make_canopy(200, 100))
        write_file(root / "labels/train" / name, content)
    write_file(root / "data.yaml", f"train: images/train\nnames: {names}\n{extra}")
    return root


def make_voc_xml(*crowns, size=(200, 100), filename="a.jpg"):
    objects = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{left}</xmin><ymin>{top}</ymin>"
        f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>\n"
        for name, left, top, right, bottom in crowns
    )
    head = f"<filename>{filename}</filename><size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>{head}\n{objects}</annotation>"


def write_geojson(path, shapes, rows, crs=UTM):
    features = [
        {"type": "Feature", "geometry": shape.__geo_interface__, "properties": row}
        for shape, row in zip(shapes, rows, strict=True)
    ]
    named = {"crs": {"type": "name", "properties": {"name": crs}}} if crs else {}
    return write_file(path, json.dumps({"type": "FeatureCollection", "features": features, **named}))


def list_crowns(dataset):
    """Return each image's class names and boxes, keyed by split and stem, for comparison."""
    return {
        (split, sample.image.stem): [
            (dataset.classes[label], *np.round(box.tolist(), 2).tolist())
            for label, box in zip(sample.labels, sample.boxes, strict=True)
        ]
        for split, samples in dataset.splits.items()
        for sample in samples
    }
