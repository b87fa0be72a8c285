"""Summarises a dataset as tables, warnings and a contact sheet."""

import base64
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, zip_longest

import cv2
import numpy as np
import simplejpeg

from crowncount.names import format_truncated_list
from crowncount.survey.export.picture import draw_boxes, get_label_colour
from crowncount.training.dataset.images import fit_size, read_rgb
from crowncount.training.dataset.page import ReportTable, render_page
from crowncount.training.dataset.related import find_leaks
from crowncount.training.dataset.samples import Dataset, Sample, count_crowns
from crowncount.training.dataset.species import get_similar_name_warnings

THUMBNAILS_PER_SPLIT = 12
THUMBNAIL_SIDE_PX = 500


def build_tables(dataset: Dataset) -> list[ReportTable]:
    images = [_build_split_row(name, samples) for name, samples in dataset.splits.items()]
    header = ["Split", "Images", "With no crown", "Crowns", "Most in one", "Median crown, px", "cm per px"]
    result = [ReportTable("Images", f"{len(dataset.samples):,} in all.", header, images)]
    if dataset.classes:
        crowns = _count_crowns_by_class(dataset)
        rows = [
            [name, *(f"{count:,} ({count / max(counts.sum(), 1):.0%})" for count in counts), f"{counts.sum():,}"]
            for name, counts in zip(dataset.classes, crowns, strict=True)
        ]
        header = ["Species", *dataset.splits, "Total"]
        result.append(ReportTable("Crowns", "By species, with each split's percentage.", header, rows))
    return result


def collect_warnings(dataset: Dataset) -> list[str]:
    """Return the dataset's own warnings, and those about similar class names and classes missing from a split."""
    warnings = dataset.warnings + get_similar_name_warnings(dataset.classes)
    for split, counts in zip(dataset.splits, _count_crowns_by_class(dataset).T, strict=True):
        if absent := [name for name, count in zip(dataset.classes, counts, strict=True) if not count]:
            warnings.append(f"The {split} split has no {format_truncated_list(absent, 10)}.")
    return warnings


def get_leak_warnings(dataset: Dataset, *, by_pixels: bool = True) -> list[str]:
    by_splits = defaultdict(list)
    for (first_split, first), (second_split, second) in find_leaks(dataset, by_pixels=by_pixels):
        by_splits[first_split, second_split].append(f"{first.image.name} and {second.image.name}")
    return [
        f"Pairs of images in {first} and {second} show the same ground ({len(pairs)}), which inflates the scores: "
        f"{format_truncated_list(pairs)}. `crowncount dataset split` keeps them in one split."
        for (first, second), pairs in by_splits.items()
    ]


def render_contact_sheet(dataset: Dataset, title: str, warnings: Sequence[str]) -> bytes:
    sheets = []
    for name, samples in dataset.splits.items():
        selected = _select_samples(samples, len(dataset.classes))
        sheets.append((name, len(samples), [(sample.image.name, _render_thumbnail(sample)) for sample in selected]))
    legend = [(name, "#" + bytes(get_label_colour(label)).hex()) for label, name in enumerate(dataset.classes)]
    values = {"title": title, "warnings": warnings, "tables": build_tables(dataset), "sheets": sheets, "legend": legend}
    return render_page("crowncount.training.dataset", "contact_sheet.html", **values)


def _count_crowns_by_class(dataset: Dataset) -> np.ndarray:
    return np.column_stack(
        [count_crowns(samples, len(dataset.classes)).sum(axis=0) for samples in dataset.splits.values()]
    )


def _build_split_row(split: str, samples: Sequence[Sample]) -> list[str]:
    counts = [len(sample.labels) for sample in samples]
    boxes = np.concatenate([sample.boxes for sample in samples])
    crown = f"{np.median((boxes[:, 2:] - boxes[:, :2]).mean(axis=1)):.0f}" if len(boxes) else "-"
    known = [sample.gsd_m * 100 for sample in samples if sample.gsd_m]
    resolution = " to ".join(dict.fromkeys(f"{bound(known):.3g}" for bound in (min, max))) if known else "unknown"
    if 0 < len(known) < len(samples):
        resolution += ", or unknown"
    return [
        split,
        *(f"{count:,}" for count in (len(samples), counts.count(0), sum(counts), max(counts))),
        crown,
        resolution,
    ]


def _select_samples(samples: Sequence[Sample], class_count: int) -> list[Sample]:
    """Select random images round-robin from each class and from the background, so that rare classes appear."""
    order = np.random.default_rng(0).permutation(len(samples))
    counts = count_crowns(samples, class_count)[order]
    pools = [order[present].tolist() for present in (*(counts > 0).T, ~counts.any(axis=1))]
    interleaved = dict.fromkeys(index for index in chain.from_iterable(zip_longest(*pools)) if index is not None)
    return [samples[index] for index in list(interleaved)[: max(THUMBNAILS_PER_SPLIT, len(pools))]]


def _render_thumbnail(sample: Sample) -> str:
    # Lines drawn on a small canvas are too thin for their colour to show.
    side = 2 * THUMBNAIL_SIDE_PX
    canvas = read_rgb(sample.image, side)
    draw_boxes(canvas, sample.boxes * (side / max(sample.width, sample.height)), sample.labels)
    canvas = cv2.resize(canvas, fit_size(sample.width, sample.height, THUMBNAIL_SIDE_PX), interpolation=cv2.INTER_AREA)
    return base64.b64encode(simplejpeg.encode_jpeg(canvas, 85, colorsubsampling="444")).decode()
