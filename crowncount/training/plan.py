"""Applies a recipe to a dataset: resolves and validates every setting before the first step."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from crowncount.errors import BadInput
from crowncount.names import format_truncated_list, get_name_key
from crowncount.survey.detection.scale import compute_resolution_scale
from crowncount.training.architectures import Architecture
from crowncount.training.dataset import Dataset, Sample
from crowncount.training.dataset.samples import count_crowns
from crowncount.training.evaluation.detecting import check_resolutions
from crowncount.training.recipe import Recipe

LARGE_CROWN_PERCENTILE = 95
MAX_UPSCALE = 2.0
MAX_CROWN_FRACTION = 0.3  # of a tile's side: the maximum overlap of tiles in serving
MIN_CROWN_PX = 16  # two cells of the network's finest grid: the smallest median width that it detects reliably


def get_letterbox_scale(sample: Sample, recipe: Recipe) -> float:
    return recipe.imgsz / max(sample.width, sample.height)


def get_serving_scale(sample: Sample, recipe: Recipe) -> float:
    """Return the model pixels per image pixel that serving will use, so that training sees the same crown sizes."""
    if sample.gsd_m and recipe.gsd_m:
        return compute_resolution_scale(sample.gsd_m, recipe.gsd_m)
    return max(get_letterbox_scale(sample, recipe), 1)


def _measure_crowns(samples: Sequence[Sample], scales: Sequence[float], percentile: float) -> float:
    sides = [np.max(sample.boxes[:, 2:] - sample.boxes[:, :2], 1) for sample in samples]
    sides = [side * scale for side, scale in zip(sides, scales, strict=True)]
    return float(np.percentile(np.concatenate(sides), percentile))


def _choose_gsd(samples: Sequence[Sample], recipe: Recipe, inherited_gsd_m: float | None) -> float | None:
    """Return the model's ground resolution, or None if that of an image is unknown.

    It is `inherited_gsd_m`, because a network recognises a species only at the size at which it was trained on it,
    unless the crowns would be too small to detect there. With nothing to inherit it is the images' own resolution,
    made finer if they are smaller than a tile. Either is made coarser if the large crowns would not fit a tile.
    """
    resolutions = [sample.gsd_m for sample in samples if sample.gsd_m]
    if len(resolutions) < len(samples):
        return None
    if inherited_gsd_m:
        gsd_m = min(inherited_gsd_m, _measure_crowns(samples, resolutions, 50) / MIN_CROWN_PX)
    else:
        upscales = np.clip([get_letterbox_scale(sample, recipe) for sample in samples], 1, MAX_UPSCALE)
        gsd_m = float(np.median(resolutions / upscales))
    min_gsd_m = _measure_crowns(samples, resolutions, LARGE_CROWN_PERCENTILE) / (MAX_CROWN_FRACTION * recipe.imgsz)
    gsd_m = max(gsd_m, min_gsd_m)
    return gsd_m if gsd_m == inherited_gsd_m else float(f"{gsd_m:.3g}")


@dataclass(frozen=True)
class TrainingPlan:
    architecture: Architecture
    recipe: Recipe
    classes: list[str]
    train: list[Sample]
    val: list[Sample]
    crown_px: float
    warnings: list[str]

    @classmethod
    def from_dataset(
        cls,
        architecture: Architecture,
        recipe: Recipe,
        dataset: Dataset,
        start_classes: Sequence[str] = (),
        start_gsd_m: float | None = None,
    ) -> TrainingPlan:
        """Plan a run. It inherits the starting model's `start_gsd_m` if the data has one of its `start_classes`."""
        classes = dataset.classes

        def apply_source_gsd(sample: Sample) -> Sample:
            return replace(sample, gsd_m=sample.gsd_m or recipe.get_source(sample.image).gsd_m)

        train, val = (list(map(apply_source_gsd, dataset.split(name))) for name in ("train", "val"))
        warnings = [*dataset.warnings, *_check_classes(classes, train, "train"), *_check_classes(classes, val, "val")]
        for glob, source in recipe.sources.items():
            if not any(recipe.get_source(sample.image) is source for sample in (*train, *val)):
                warnings.append(f"The recipe's source {glob} matches no image.")
            if unknown := set(source.unlabelled) - set(classes):
                names = format_truncated_list(unknown)
                raise BadInput(f"The recipe's source {glob} names {names}, which the data has no class for.")
        if recipe.fallback is not None and recipe.fallback not in classes:
            raise BadInput(f"The recipe's fallback is {recipe.fallback}, which the data has no class for.")

        if recipe.gsd_m is None:
            has_common_class = not set(map(get_name_key, classes)).isdisjoint(map(get_name_key, start_classes))
            inherited_gsd_m = start_gsd_m if has_common_class else None
            recipe = recipe.model_copy(update={"gsd_m": _choose_gsd(train, recipe, inherited_gsd_m)})
            if inherited_gsd_m and recipe.gsd_m != inherited_gsd_m:
                warnings.append(
                    f"The starting model's resolution of {100 * inherited_gsd_m:.3g} cm/px cannot be kept for this "
                    "data, so its species must be learned again at another size. A short run may misname them."
                )
        if recipe.gsd_m:
            check_resolutions([*train, *val])
        else:
            warnings.append("Some images have no ground resolution, so the model will state none. Set `gsd_m`.")

        scales = [get_serving_scale(sample, recipe) for sample in train]
        crown_px = _measure_crowns(train, scales, LARGE_CROWN_PERCENTILE)
        if crown_px > min(recipe.crop or recipe.imgsz, recipe.imgsz):
            warnings.append(
                f"Large crowns span {crown_px:.0f} px, more than the network sees at once. "
                "Raise `imgsz`, or set `gsd_m` so that the images can be shrunk."
            )
        return cls(architecture, recipe, classes, train, val, crown_px, warnings)

    def to_dict(self) -> dict[str, Any]:
        """Return the settings that must match for a run to be resumed. The data may move, but not change."""
        digest = hashlib.sha256()
        for sample in (*self.train, *self.val):
            digest.update(repr((sample.image.name, sample.width, sample.height, sample.gsd_m)).encode())
            digest.update(sample.boxes.tobytes() + sample.labels.tobytes())
        fields = {"architecture": str(self.architecture), "classes": self.classes, "data": digest.hexdigest()}
        return fields | self.recipe.model_dump(mode="json")


def _check_classes(classes: list[str], samples: Sequence[Sample], split: str) -> list[str]:
    crowns = count_crowns(samples, len(classes)).sum(0)
    if not crowns.any():
        raise BadInput(f"The {split} split has no labelled crowns.")
    missing = [name for name, count in zip(classes, crowns, strict=True) if not count]
    return [f"The {split} split has no {format_truncated_list(missing)}: do not rely on that count."] if missing else []
