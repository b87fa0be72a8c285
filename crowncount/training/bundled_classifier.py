"""`python -m crowncount.training.bundled_classifier DATA OUTPUT.json` trains the bundled species classifier.

Each species comes from one or two sources, so a classifier could learn a source's colours or resolution instead of the
species. To prevent that, most crops get random colours, resolution, sharpness and JPEG quality.
"""

from collections.abc import Iterator
from contextlib import closing
from fnmatch import fnmatch
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import typer

from crowncount.engines.backbone.graph import CROP_PX
from crowncount.engines.backbone.runner import Backbone
from crowncount.survey.imagery.opening import open_image
from crowncount.survey.options import Options, SurveySettings
from crowncount.survey.species.classifier import fit_classifier
from crowncount.survey.species.features import describe_crops, read_crown_crops
from crowncount.training.dataset import load

_DEGRADED_FRACTION = 0.85


class _CropSource(NamedTuple):
    species: str
    dataset: str  # a directory under DATA
    patterns: tuple[str, ...]  # of the training images' paths; they exclude the detector's validation and test sites
    crop_count: int
    min_side_px: int  # of the coarsest version of a crop


_NEON_SITES = "ABBY", "BART", "CLBJ", "DEJU", "DELA", "DSNY", "GRSM", "GUAN", "HEAL", "JERC"
_SOURCES = (
    _CropSource("palm", "sites/oil-palm", ("*/Stan[!k]*",), 1000, 24),
    _CropSource("banana", "crowns", ("*/train/banana_*",), 700, 28),
    _CropSource("tree", "sites/larch", ("*/B0[124]_*",), 700, 24),
    _CropSource("tree", "sites/neon", tuple(f"*/{site}_*" for site in _NEON_SITES), 900, 40),
    _CropSource("tree", "crowns", ("*/train/neon_*", "*/train/idtrees_*"), 300, 40),
)


def train_classifier(data: Path, output: Path, seed: int = 0) -> None:
    """Train the classifier for `palm`, `banana` and `tree` on the datasets under DATA."""
    rng, settings = np.random.default_rng(seed), SurveySettings.resolve()
    features, species = [], []
    with closing(Backbone(settings)) as backbone:
        for source in _SOURCES:
            for crops in batched(_sample_crops(data, source, settings, rng), backbone.batch_size, strict=False):
                features.append(describe_crops(np.array(crops), backbone))
                species += [source.species] * len(crops)
    fit_classifier(np.concatenate(features), species).save(output)


def _sample_crops(
    data: Path, source: _CropSource, settings: SurveySettings, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    samples = load(data / source.dataset).samples
    samples = [sample for sample in samples if any(fnmatch(str(sample.image), pattern) for pattern in source.patterns)]
    samples = [sample for sample in samples if len(sample.boxes)]
    crop_counts = np.bincount(rng.integers(len(samples), size=source.crop_count), minlength=len(samples))
    for sample, crop_count in zip(samples, crop_counts, strict=True):
        if crop_count:
            with closing(open_image(sample.image, Options(), settings)) as image:
                for _, crop in read_crown_crops(image, _jitter_boxes(rng.choice(sample.boxes, crop_count), rng)):
                    yield degrade_crop(crop, source.min_side_px, rng) if rng.random() < _DEGRADED_FRACTION else crop


def _jitter_boxes(boxes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Shift and scale labelled boxes by about as much as a detector's boxes differ from them."""
    sizes = boxes[:, 2:] - boxes[:, :2]
    centres = boxes[:, :2] + sizes * rng.normal(0.5, 0.04, sizes.shape)
    half_sizes = sizes / 2 * rng.uniform(0.85, 1.3, (len(boxes), 1))
    return np.hstack([centres - half_sizes, centres + half_sizes])


def degrade_crop(crop: np.ndarray, min_side_px: int, rng: np.random.Generator) -> np.ndarray:
    pixels = np.rot90(_distort_colours(crop, rng), rng.integers(4))
    side = round(np.exp(rng.uniform(np.log(min_side_px), np.log(CROP_PX))))
    pixels = cv2.resize(np.ascontiguousarray(pixels), (side, side), interpolation=cv2.INTER_AREA)
    if rng.random() < 0.3:
        pixels = cv2.addWeighted(pixels, 2, cv2.GaussianBlur(pixels, (0, 0), 1), -1, 0)
    if rng.random() < 0.6:
        encoded = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(40, 95))])[1]
        pixels = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))
    return cv2.resize(pixels, (CROP_PX, CROP_PX), interpolation=cv2.INTER_CUBIC)


def _distort_colours(crop: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply false colour at random, and then a random saturation, colour cast, contrast and brightness."""
    pixels, choice = crop.astype(float), rng.random()
    if choice < 0.2:
        pixels = pixels[..., rng.permutation(3)]
    elif choice < 0.3:
        pixels = pixels @ rng.normal(np.eye(3), 0.35)
        pixels = (pixels - pixels.mean()) / (pixels.std() + 1) * crop.std() + crop.mean()
    grey = pixels.mean(axis=2, keepdims=True)
    pixels = grey + (pixels - grey) * rng.uniform(0.2, 1.6)
    if rng.random() < 0.5:
        pixels += pixels.mean() - pixels.mean(axis=(0, 1)) + rng.normal(0, 15, 3)
    pixels = (pixels - pixels.mean()) * rng.uniform(0.55, 1.4) + pixels.mean() * rng.uniform(0.7, 1.3)
    return pixels.clip(0, 255).astype(np.uint8)


if __name__ == "__main__":
    typer.run(train_classifier)
