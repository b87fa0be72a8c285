"""Runs training: optimises, validates, selects the best epoch, chooses its thresholds and exports it."""

import copy
import math
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

from crowncount.errors import BadModel
from crowncount.files import write_atomically
from crowncount.names import format_truncated_list
from crowncount.training.augment.crops import CropBatches
from crowncount.training.evaluation.matching import Matches
from crowncount.training.fitting.calibrating import calibrate_on_run
from crowncount.training.fitting.run_directory import RunDirectory
from crowncount.training.fitting.thresholds import (
    DEFAULT_CONFIDENCE,
    DEFAULT_IOU,
    IOUS,
    TunedThresholds,
    choose_thresholds,
    compute_overcount_shifts,
    validate_shifts,
)
from crowncount.training.fitting.validation import Validator
from crowncount.training.networks.checkpoints import Checkpoint, load_checkpoint
from crowncount.training.networks.export import export_model
from crowncount.training.networks.learner import Learner, build_seeded_network, choose_device
from crowncount.training.networks.network import DetectionNetwork
from crowncount.training.plan import TrainingPlan

MIN_LOADED_FRACTION = 0.8
MIN_RELIABLE_AP50 = 0.2


class Trainer:
    def __init__(
        self, plan: TrainingPlan, directory: RunDirectory, name: str, version: str = "1", device: str = "auto"
    ) -> None:
        self.plan, self.directory, self.device = plan, directory, choose_device(device)
        self.crops = CropBatches(plan.train, plan.classes, plan.recipe, balance="balance" in plan.architecture.parts)
        self.validator = Validator(plan)
        self.metadata = {
            "name": name,
            "model_version": version,
            "architecture": str(plan.architecture),
            "crown_px": f"{plan.crown_px:.1f}",
        }
        if plan.recipe.gsd_m:
            self.metadata["gsd_m"] = str(plan.recipe.gsd_m)

    def run(self, weights: Path | None = None, resume: bool = False) -> Path:
        """Train, and return the path of the ONNX model."""
        plan, directory = self.plan, self.directory
        learner = self._build_learner(weights)
        settings = plan.to_dict() | {"weights": weights is not None}
        with directory.acquire_lock(settings, resume), tempfile.TemporaryDirectory() as temp_directory:
            record = {"best_ap50": -1.0, "seconds": 0.0}
            if directory.last.exists():
                last = load_checkpoint(directory.last)
                record = last.training["record"]
                learner.load_state_dict(last.training["learner"], last.network, record["seconds"])
            completed_epochs = learner.step // self.crops.steps_per_epoch
            fields = {"architecture": str(plan.architecture), "classes": plan.classes, "gsd_m": plan.recipe.gsd_m}
            fields |= {"device": str(self.device), "weights": weights.name if weights else None}
            directory.write_event("started", epoch=completed_epochs, epochs=plan.recipe.epochs, **fields)
            for warning in plan.warnings:
                directory.write_event("warning", message=warning)
            onnx_path = Path(temp_directory, "draft.onnx")
            self._train_epochs(learner, completed_epochs, record, onnx_path)
            self._export_best(onnx_path, record["seconds"])
        return directory.model

    def _build_learner(self, weights: Path | None) -> Learner:
        plan, recipe = self.plan, self.plan.recipe
        start = load_checkpoint(weights) if weights else None
        # Weights suit the activation that they were trained with. Ultralytics' own networks use SiLU.
        inherited = start.network.activation if start and isinstance(start.network, DetectionNetwork) else "silu"
        network = build_seeded_network(plan.architecture, plan.classes, recipe.seed, recipe.activation or inherited)
        state_dict: dict[str, Any] = {}
        if weights and start:
            state_dict = start.network.state_dict()
            if (fraction := network.load_matching(state_dict, start.classes, recipe.fallback)) < MIN_LOADED_FRACTION:
                raise BadModel(
                    f"Only {fraction:.0%} of {weights.name} fits {plan.architecture}. "
                    f"Supply unfused {plan.architecture.stock} weights, or change `arch`."
                )
        # Randomly initialised layers are never frozen.
        freeze = min(recipe.freeze, network.count_initialised_layers(state_dict))
        return Learner(network, recipe.model_copy(update={"freeze": freeze}), len(self.crops), self.device)

    def _train_epochs(self, learner: Learner, completed_epochs: int, record: dict[str, float], onnx_path: Path) -> None:
        recipe, batches = self.plan.recipe, learner.iter_batches(self.crops)
        validation_interval = math.ceil(recipe.epochs / recipe.validations)
        for epoch in range(completed_epochs + 1, recipe.epochs + 1):
            steps = [learner.train_step(next(batches))]
            while len(steps) < self.crops.steps_per_epoch and learner.progress < 1:
                steps.append(learner.train_step(next(batches)))
            is_last = learner.progress == 1
            checkpoint = Checkpoint(learner.average.ema, (recipe.imgsz, recipe.imgsz), self.metadata)
            scores: dict[str, Any] | None = None
            if is_last or (recipe.epochs - epoch) % validation_interval == 0:
                export_model(checkpoint, onnx_path)
                scores = self.validator.compute_scores(onnx_path, DEFAULT_CONFIDENCE, DEFAULT_IOU)
                if (ap50 := scores["ap50"] or 0.0) >= record["best_ap50"]:
                    record["best_ap50"] = ap50
                    checkpoint.save(self.directory.best)
            record["seconds"] = round(learner.seconds, 1)
            checkpoint.training = {"learner": learner.state_dict(), "record": record}
            checkpoint.save(self.directory.last)
            losses = {name: round(fmean(step[name] for step in steps), 4) for name in steps[0]}
            fields = {"seconds": record["seconds"], "lr": learner.learning_rate, "losses": losses, "val": scores}
            self.directory.write_event("epoch", epoch=epoch, epochs=recipe.epochs, **fields)
            if is_last:
                break

    def _export_best(self, onnx_path: Path, seconds: float) -> None:
        directory, validator = self.directory, self.validator
        best = load_checkpoint(directory.best)
        best.metadata = dict(self.metadata)
        thresholds = self._tune_thresholds(best, onnx_path)
        best.network.shift_scores(thresholds.shifts)
        best.metadata |= {"confidence": str(thresholds.confidence), "iou": str(thresholds.iou)}
        scores = validator.compute_scores(export_model(best, onnx_path), thresholds.confidence, thresholds.iou)
        measured = {name: entry["ap50"] for name, entry in scores["species"].items() if entry["ap50"] is not None}
        if weak := [name for name, ap50 in measured.items() if ap50 < MIN_RELIABLE_AP50]:
            hint = "Do not rely on that count: train for longer, or on more labels."
            directory.write_event(
                "warning",
                message=f"The model finds few of the validation crowns of {format_truncated_list(weak)}. {hint}",
            )
        if warning := validator.get_size_warning():
            directory.write_event("warning", message=warning)
        best.save(directory.weights)
        speed = calibrate_on_run(self.plan, onnx_path)
        write_atomically(directory.model, onnx_path.read_bytes())
        fields = {"confidence": thresholds.confidence, "iou": thresholds.iou, "seconds": seconds, "val": scores}
        directory.write_event("finished", model=str(directory.model), **fields, speed=speed)

    def _tune_thresholds(self, best: Checkpoint, onnx_path: Path) -> TunedThresholds:
        validator, recipe, classes = self.validator, self.plan.recipe, self.plan.classes
        matches = validator.compute_matches(export_model(best, onnx_path), IOUS if recipe.iou is None else [recipe.iou])
        # With a fallback class the highest score is the objectness, so raising one species would rename crowns.
        thresholds = choose_thresholds(matches, validator.labelled, validator.views, by_species=recipe.fallback is None)
        shifts = [0.0] * len(classes)
        if thresholds is None:
            iou = DEFAULT_IOU if recipe.iou is None else recipe.iou
            return TunedThresholds(recipe.confidence or DEFAULT_CONFIDENCE, iou, shifts)
        if recipe.confidence:
            if recipe.fallback:
                fallback, labelled = classes.index(recipe.fallback), validator.labelled
                shifts = compute_overcount_shifts(matches[thresholds.iou], labelled, recipe.confidence, fallback)
            return TunedThresholds(recipe.confidence, thresholds.iou, shifts)

        def match_with_shifts(shifts: list[float]) -> Matches:
            if not any(shifts):
                return matches[thresholds.iou]
            trial = copy.deepcopy(best)
            trial.network.shift_scores(shifts)
            return validator.compute_matches(export_model(trial, onnx_path), [thresholds.iou])[thresholds.iou]

        return validate_shifts(thresholds, match_with_shifts, validator.labelled)
