"""Renders an evaluation as a self-contained HTML page, or as JSON."""

from dataclasses import asdict
from itertools import cycle
from typing import NamedTuple

import numpy as np
import orjson

from crowncount.training.dataset.page import render_page
from crowncount.training.evaluation.metrics import CONFIDENCES
from crowncount.training.evaluation.scoring import Evaluation
from crowncount.training.evaluation.tables import build_tables, get_named_sides

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#b8ad00")
OVERALL_COLOUR = "#1d2620"


class ChartLine(NamedTuple):
    name: str
    colour: str
    dashed: bool
    points: str


class LineChart(NamedTuple):
    x: str
    y: str
    caption: str
    lines: list[ChartLine]


def html_report(evaluation: Evaluation, title: str) -> bytes:
    sides = get_named_sides(evaluation)
    legend = list(zip(evaluation.classes, cycle(COLOURS)))
    if len(legend) > 1:
        legend.append(("All species", OVERALL_COLOUR))

    def build_lines(curves_by_side: list[np.ndarray]) -> list[ChartLine]:
        return [
            ChartLine(name, colour, index > 0, _format_polyline(curve))
            for index, curves in enumerate(curves_by_side)
            for (name, colour), curve in zip(legend, curves.T, strict=False)
        ]

    f1 = np.nan_to_num(evaluation.model.f1_curves[:, -1])
    peak_caption = f"F1 peaks at {f1.max():.2f}, at a confidence of {CONFIDENCES[f1.argmax()]:.2f}."
    area_caption = "The area under a curve is that species' mAP50."
    advice = "Choose thresholds on the val split, never on test."
    charts = [
        LineChart("Recall", "Precision", area_caption, build_lines([side.pr_curves for _, side in sides])),
        LineChart("Confidence", "F1", f"{peak_caption} {advice}", build_lines([side.f1_curves for _, side in sides])),
    ]
    return render_page(
        "crowncount.training.evaluation",
        "report.html",
        title=title,
        warnings=evaluation.warnings,
        tables=build_tables(evaluation),
        classes=evaluation.classes,
        sides=sides,
        legend=legend,
        charts=charts,
    )


def json_report(evaluation: Evaluation) -> bytes:
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_INDENT_2
    return orjson.dumps(asdict(evaluation), option=options)


def _format_polyline(curve: np.ndarray) -> str:
    """Format a curve from 0 to 1 on both axes as SVG points in the chart's 100 by 100 square."""
    xs = np.linspace(0, 100, len(curve))
    return " ".join(f"{x:g},{100 - 100 * y:.1f}" for x, y in zip(xs, curve, strict=True) if np.isfinite(y))
