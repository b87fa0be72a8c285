"""Formats an evaluation as tables, for the terminal and the HTML report."""

from collections.abc import Sequence
from typing import NamedTuple

from crowncount.training.dataset.page import ReportTable
from crowncount.training.evaluation.bootstrap import ScoreEstimate
from crowncount.training.evaluation.scoring import Evaluation, ModelScores, SpeciesBreakdown


class ScoreColumn(NamedTuple):
    score: str
    heading: str
    style: str
    factor: float = 1
    with_interval: bool = True


DETECTION = (
    ScoreColumn("precision", "Precision", ".1f", 100),
    ScoreColumn("recall", "Recall", ".1f", 100),
    ScoreColumn("f1", "F1", ".1f", 100),
    ScoreColumn("ap50", "mAP50", ".1f", 100),
    ScoreColumn("ap75", "mAP75", ".1f", 100),
    ScoreColumn("ap50_95", "mAP50-95", ".1f", 100),
)
COUNTS = (
    ScoreColumn("labelled", "Labelled", ",.0f", with_interval=False),
    ScoreColumn("counted", "Counted", ",.0f", with_interval=False),
    ScoreColumn("mae", "Error per image", ".2f"),
    ScoreColumn("bias", "Bias per image", "+.2f"),
    ScoreColumn("relative_bias", "Bias, %", "+.1f", 100),
)


def get_named_sides(evaluation: Evaluation) -> list[tuple[str, ModelScores]]:
    sides = [side for side in (evaluation.model, evaluation.against) if side]
    names = [
        f"{side.models[0]['name']}" + (f" and {len(side.models) - 1} more" if len(side.models) > 1 else "")
        for side in sides
    ]
    return list(zip(names, sides, strict=True))


def build_tables(evaluation: Evaluation) -> list[ReportTable]:
    sides = get_named_sides(evaluation)
    intervals = f" Below each score is its 95% interval, from {evaluation.draws:,} draws." if evaluation.draws else ""
    result = [_build_models_table(sides)]
    if evaluation.sites:
        result.append(_build_sites_table(evaluation, [name for name, _ in sides]))
    if evaluation.difference:
        title = f"Difference: {sides[0][0]} less {sides[1][0]}"
        note = "Points, and crowns per image, on the same draws. Where an interval spans 0, it may be chance."
        result.append(_build_table(title, note, evaluation.difference["all"], (*DETECTION[2:], COUNTS[2])))
    stands = {
        "all": "",
        "sparse": f" with fewer than {evaluation.dense_from} labelled crowns",
        "dense": f" with {evaluation.dense_from} or more labelled crowns",
    }
    for name, side in sides:
        suffix = f": {name}" if evaluation.against else ""
        result.append(_build_table(f"Detection{suffix}", f"Per cent.{intervals}", side.scores["all"], DETECTION))
        for stand, condition in stands.items():
            if images := evaluation.images[stand]:
                note = f"{images:,} images{condition}. A bias above 0 means too many."
                result.append(_build_table(f"Counts in {stand} images{suffix}", note, side.scores[stand], COUNTS))
    return result


def _build_models_table(sides: Sequence[tuple[str, ModelScores]]) -> ReportTable:
    rows = [
        [
            f"{model['name']}",
            str(model.get("sha256", ""))[:8],
            f"{model['confidence']:.3g}",
            f"{model['iou']:.3g}" if "iou" in model else "",
            str(model.get("resized", "")),
            f"{100 * model['ap50']:.1f}" if isinstance(model["ap50"], float) else "-",
        ]
        for _, side in sides
        for model in side.models
    ]
    note = "Precision, recall, F1 and counts are taken at this confidence; mAP includes every detection."
    return ReportTable("Models", note, ["Model", "SHA-256", "Confidence", "IoU", "Images", "mAP50"], rows)


def _build_sites_table(evaluation: Evaluation, models: Sequence[str]) -> ReportTable:
    columns = (*COUNTS[:2], COUNTS[-1], ScoreColumn("ap50", "AP50", ".1f", 100))
    rows = []
    for site in evaluation.sites:
        for side, model in zip(("model", "against"), models, strict=False):
            cells = [_format_cell(site.scores[side][column.score], column) for column in columns]
            misnamed = "-" if (fraction := site.misnamed[side]) is None else f"{100 * fraction:.1f}"
            rows.append([site.name, model, f"{site.images:,}", *cells, misnamed])
    note = "Species are ignored. A misnamed tree has a species, other than `tree`, with no label at the site."
    return ReportTable("Sites", note, ["Site", "Model", "Images", *(c.heading for c in columns), "Misnamed, %"], rows)


def _build_table(title: str, note: str, breakdown: SpeciesBreakdown, columns: Sequence[ScoreColumn]) -> ReportTable:
    species = list(breakdown.species.items())
    breakdowns = [*species, ("All species", breakdown.overall)] if len(species) > 1 else species
    rows = [
        [name, *(_format_cell(estimates[column.score], column) for column in columns)] for name, estimates in breakdowns
    ]
    return ReportTable(title, note, ["Species", *(column.heading for column in columns)], rows)


def _format_cell(estimate: ScoreEstimate, column: ScoreColumn) -> str:
    if estimate.value is None:
        return "-"
    style = column.style if estimate.p is None else "+" + column.style.lstrip("+")
    lines = [format(estimate.value * column.factor, style)]
    if column.with_interval and estimate.low is not None and estimate.high is not None:
        dash = " to " if style.startswith("+") else "\N{EN DASH}"
        lines.append(f"{estimate.low * column.factor:{style}}{dash}{estimate.high * column.factor:{style}}")
    if estimate.p is not None:
        lines.append(f"p = {estimate.p:.3f}")
    return "\n".join(lines)
