"""Scoring models on labelled imagery: detection, counts, intervals and paired comparisons."""

from crowncount.training.evaluation.evaluating import evaluate
from crowncount.training.evaluation.matching import Prediction
from crowncount.training.evaluation.report import html_report, json_report
from crowncount.training.evaluation.scoring import Evaluation, Run, score

__all__ = ["Evaluation", "Prediction", "Run", "evaluate", "html_report", "json_report", "score"]
