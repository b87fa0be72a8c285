"""The steps of adaptation that need PyTorch: fine-tuning the network and calibrating its scores."""

from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np
import shapely
import torch
from scipy.special import logit

from crowncount.engines.model import BUNDLED_MODEL
from crowncount.errors import BadModel
from crowncount.training.adapting.batches import PatchBatchSampler
from crowncount.training.adapting.examples import InputGeometry, PatchExample, TreePoints
from crowncount.training.adapting.point_metrics import compute_errors, fit_logit_shifts
from crowncount.training.networks.checkpoints import Checkpoint, load_checkpoint
from crowncount.training.networks.learner import Learner, build_seeded_network, choose_device
from crowncount.training.networks.network import DetectionNetwork
from crowncount.training.recipe import Recipe

RECIPE = Recipe.model_validate(
    {"batch": 8, "lr": 0.002, "momentum": 0.9, "weight_decay": 0.01, "warmup": 0.08, "freeze": 2}
)
CONFIDENCE = 0.3
IOUS = (0.3, 0.2, 0.45)  # the first wins a tie
MIN_CONFIDENCE = 0.01


def load_trainable(path: Path) -> Checkpoint | None:
    """Load the model for further training. Return None unless crowncount trained it."""
    try:
        checkpoint = load_checkpoint(path)
    except BadModel:
        return None
    return checkpoint if isinstance(checkpoint.network, DetectionNetwork) else None


def fine_tune(
    start: Checkpoint | None,
    examples: Sequence[PatchExample],
    classes: Sequence[str],
    geometry: InputGeometry,
    steps: int,
    minutes: float,
    device: str,
    progress: Callable[[float], None],
) -> tuple[DetectionNetwork, int]:
    """Train a network for `classes` from `start` (default: the bundled model), and return it with the steps taken.

    If `minutes` would pass before the last step, the learning rate follows the clock, and fewer steps are taken.
    """
    start = start or load_checkpoint(BUNDLED_MODEL)
    network = build_seeded_network(start.network.architecture, classes, RECIPE.seed, start.network.activation)
    network.load_matching(start.network.state_dict(), start.classes, fallback=start.classes[0])
    learner = Learner(network, RECIPE.model_copy(update={"minutes": minutes}), steps, choose_device(device))
    batches = PatchBatchSampler(examples, geometry, RECIPE.seed)
    while learner.progress < 1:
        batch = batches.sample_batch(RECIPE.batch)
        learner.train_step({name: torch.from_numpy(array) for name, array in batch.items()})
        progress(learner.progress)
    return learner.average.ema.cpu().eval(), learner.step


def calibrate_scores(
    network: DetectionNetwork, examples: Sequence[PatchExample], classes: Sequence[str], crown_px: float
) -> float:
    """Shift the logits so that each species' count in `examples` is right at CONFIDENCE, and return the best NMS IoU.

    Training patches are included. If the network has memorised them, their scores are far from the threshold, and the
    held-out patches determine it.
    """
    counts = np.bincount(np.concatenate([example.labels for example in examples]), minlength=len(classes))
    candidates = [_predict_candidates(network, example.pixels) for example in examples]
    trials = []
    for iou in IOUS:
        detections = [_apply_nms(rows, iou) for rows in candidates]
        patch_rows = [
            rows[shapely.intersects_xy(example.ground, rows[:, :2])]
            for rows, example in zip(detections, examples, strict=True)
        ]
        shifts = fit_logit_shifts(np.concatenate(patch_rows)[:, 4:], counts)
        predictions = []
        for rows in detections:
            logits = rows[:, 4:] + shifts
            keep_mask = logits.max(axis=1) > 0
            species = np.array(classes)[logits[keep_mask].argmax(axis=1)]
            predictions.append(TreePoints(rows[keep_mask, :2], species, rows[keep_mask, 2:4].mean(axis=1)))
        trials.append((compute_errors(predictions, examples, classes, crown_px).corrections, iou, shifts))
    _, iou, shifts = min(trials, key=lambda trial: trial[0])
    network.shift_scores((shifts + logit(CONFIDENCE)).tolist())
    return iou


@torch.no_grad()
def _predict_candidates(network: DetectionNetwork, pixels: np.ndarray) -> np.ndarray:
    """Return one row per candidate: the box's centre and size, then a logit for each class."""
    rows = network(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255)[0][0].T.double().numpy()
    rows = rows[rows[:, 4:].max(axis=1) > MIN_CONFIDENCE]
    return np.hstack([rows[:, :4], logit(rows[:, 4:].clip(1e-6, 1 - 1e-6))])


def _apply_nms(rows: np.ndarray, iou: float) -> np.ndarray:
    rectangles = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]])
    scores = rows[:, 4:].max(axis=1) - logit(MIN_CONFIDENCE / 2)  # OpenCV requires positive scores
    return rows[np.array(cv2.dnn.NMSBoxes(rectangles.tolist(), scores.tolist(), 0, iou), np.intp)]
