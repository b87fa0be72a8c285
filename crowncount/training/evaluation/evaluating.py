"""Evaluates model files on a dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from crowncount.conversion import ensure_onnx
from crowncount.engines.model import Model
from crowncount.errors import BadInput
from crowncount.names import format_truncated_list
from crowncount.training.dataset import Dataset, load
from crowncount.training.dataset.samples import UNSPLIT, count_crowns
from crowncount.training.dataset.species import ClassList, get_similar_name_warnings, merge_datasets
from crowncount.training.evaluation.detecting import Resize, check_resize, run_model
from crowncount.training.evaluation.scoring import Evaluation, score
from crowncount.training.evaluation.sites import OTHER_IMAGES, assign_sites, score_sites
from crowncount.training.evaluation.tables import get_named_sides

ANY_SPECIES = "crown"

DataSource = Dataset | str | Path
ModelPaths = str | Path | Sequence[str | Path]


def evaluate(
    model: ModelPaths,
    data: DataSource | Mapping[str, DataSource],
    split: str | None = None,
    *,
    against: ModelPaths = (),
    site: Sequence[str] = (),
    rename: Sequence[str] = (),
    resize: Resize = "auto",
    confidence: float | None = None,
    iou: float | None = None,
    any_species: bool = False,
    dense_from: int | None = None,
    draws: int = 1000,
    seed: int = 0,
) -> Evaluation:
    """Score a model, or the mean of a set of seeds, on `split`; and compare it with `against`, image by image.

    Sites are also scored apart. They are the names in `data`, if that is a mapping, or come from `site` rules.
    """
    dataset, dataset_names = _merge_splits(data if isinstance(data, Mapping) else {OTHER_IMAGES: data}, split, rename)
    if any_species:
        dataset = merge_datasets([dataset], [f"*={ANY_SPECIES}"])
    samples = dataset.samples
    sites = assign_sites(samples, site, dataset_names)
    models, baselines = _load_models(model), _load_models(against)
    classes = ClassList(dataset.classes)
    totals = count_crowns(samples, len(dataset.classes)).sum(axis=0)
    warnings = dataset.warnings + get_similar_name_warnings(dataset.classes)

    labels_by_model = []
    for candidate in (*models, *baselines):
        check_resize(candidate, samples, resize)
        labels = classes.add_names([ANY_SPECIES] * len(candidate.classes) if any_species else candidate.classes)
        warnings += _check_classes(candidate, labels, dataset.classes, totals)
        labels_by_model.append(labels)

    runs = []
    names = get_shortest_names([candidate.path for candidate in (*models, *baselines)])
    for candidate, name, labels in zip((*models, *baselines), names, labels_by_model, strict=True):
        run, run_warnings = run_model(candidate, name, samples, labels, resize, confidence, iou)
        runs.append(run)
        warnings += run_warnings
    model_runs, baseline_runs = runs[: len(models)], runs[len(models) :]
    result = score(samples, classes.names, model_runs, baseline_runs, dense_from=dense_from, draws=draws, seed=seed)
    if set(sites) != {OTHER_IMAGES}:
        sides = {"model": model_runs, "against": baseline_runs}
        result = replace(result, sites=score_sites(samples, sites, classes.names, sides, draws, seed))
    for name, side in get_named_sides(result):
        warnings += _explain_misnamed(name, side.confusion, result.classes)
    return replace(result, warnings=list(dict.fromkeys(warnings + result.warnings)))


def _merge_splits(
    data: Mapping[str, DataSource], split: str | None, rename: Sequence[str]
) -> tuple[Dataset, list[str]]:
    """Merge the selected split of each dataset, and return it with the source dataset's name for each image."""
    parts, dataset_names = [], []
    for name, source in data.items():
        dataset = source if isinstance(source, Dataset) else load(source)
        samples = dataset.split(split or dataset.held_out)
        parts.append(replace(dataset, splits={UNSPLIT: samples}))
        dataset_names += [name] * len(samples)
    return merge_datasets(parts, rename), dataset_names


def _load_models(paths: ModelPaths) -> list[Model]:
    return [Model.load(ensure_onnx(Path(path))) for path in ([paths] if isinstance(paths, str | Path) else paths)]


def get_shortest_names(paths: Sequence[Path]) -> list[str]:
    """Return the shortest path suffixes that distinguish the files, because every run writes a model.onnx."""
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return [Path(*path.parts[-depth:]).as_posix() for path in paths]


def _check_classes(model: Model, labels: np.ndarray, classes: Sequence[str], totals: np.ndarray) -> list[str]:
    model_only = [name for name, label in zip(model.classes, labels, strict=True) if label >= len(classes)]
    model_names = format_truncated_list(model.classes, 10)
    if len(model_only) == len(labels):
        raise BadInput(
            f"{model.path.name} ({model_names}) and the data ({format_truncated_list(classes, 10)}) share no class "
            "name, so every score would be 0. Set `any_species` to score crowns alone, or rename the data's classes."
        )
    data_only = [name for label, name in enumerate(classes) if totals[label] and label not in labels]
    absent = [name for name, total in zip(classes, totals, strict=True) if not total] + model_only
    warnings = []
    if data_only:
        missed_fraction = np.delete(totals, labels[labels < len(classes)]).sum() / totals.sum()
        max_map = 1 - len(data_only) / np.count_nonzero(totals)
        warnings.append(
            f"{model.path.name} has no class for {format_truncated_list(data_only, 10)}, only for {model_names}. "
            f"Those crowns, {missed_fraction:.0%} of the labels, count as missed, so mAP cannot exceed {max_map:.0%}. "
            "Set `any_species` to score crowns whatever their species."
        )
    if absent:
        warnings.append(
            f"No crown in this split is labelled {format_truncated_list(absent, 10)}: "
            "such detections count as false, and the class is left out of mAP."
        )
    return warnings


def _explain_misnamed(model_name: str, confusion: np.ndarray, classes: Sequence[str]) -> list[str]:
    """Return a warning for each species whose crowns are mostly detected under another name, which scores 0."""
    warnings = []
    for label, row in enumerate(confusion[:-1]):
        detected_label = int(row[:-1].argmax())
        if detected_label != label and row[detected_label] > row.sum() / 2:
            warnings.append(
                f"{model_name} detects {row[detected_label] / row.sum():.0%} of the {classes[label]} crowns as "
                f"{classes[detected_label]}. They count as missed, which lowers the score."
            )
    return warnings
