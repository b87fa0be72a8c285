"""Calibrates INT8 and wide tiles for a trained model, on the images of its run."""

import random
import tempfile
from pathlib import Path

import cv2

from crowncount.survey.calibration import calibrate_model
from crowncount.survey.options import Options
from crowncount.training.dataset.images import read_rgb, write_rgb
from crowncount.training.plan import TrainingPlan, get_serving_scale

MAX_IMAGES = 160
MIN_CROWNS = 200  # calibration rejects a smaller sample


def calibrate_on_run(plan: TrainingPlan, model: Path) -> list[str]:
    """Record in the model's file whether it may run in INT8 and in wide tiles, and return a sentence about each."""
    samples = [*plan.train, *plan.val]
    samples = random.Random(plan.recipe.seed).sample(samples, min(len(samples), MAX_IMAGES))
    if sum(len(sample.labels) for sample in samples) < MIN_CROWNS:
        return ["INT8 and wide tiles were not tried: the data has too few crowns to check them on."]
    # Calibration takes one scale for all images, so each is first resized by its own.
    with tempfile.TemporaryDirectory() as directory:
        images = [Path(directory, f"{index}.png") for index in range(len(samples))]
        for sample, image in zip(samples, images, strict=True):
            scale = get_serving_scale(sample, plan.recipe)
            size = [max(round(side * scale), 1) for side in (sample.width, sample.height)]
            method = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
            write_rgb(image, cv2.resize(read_rgb(sample.image), size, interpolation=method))
        return calibrate_model(model, images, model, Options(scale=1)).format_lines()
