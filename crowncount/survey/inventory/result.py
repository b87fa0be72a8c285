"""The public interface to one image's survey.

`SurveyRecord` holds the data and `SurveyStatistics` the derived figures. `Result` adds the public methods, which
delegate to `serialization`, `editing`, `sampling` and `planning`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from crowncount.errors import BadInput, NotFound
from crowncount.survey.checking import editing, planning, sampling
from crowncount.survey.detection.threshold import MIN_THRESHOLD, choose_threshold, has_adaptive_threshold
from crowncount.survey.geo.plots import Plots
from crowncount.survey.inventory import serialization
from crowncount.survey.inventory.statistics import SurveyStatistics
from crowncount.survey.records.edits import Change
from crowncount.survey.records.plot_map import PlotCount, PlotMap
from crowncount.survey.records.predictions import SpeciesPredictions
from crowncount.survey.records.review import PatchState, Review
from crowncount.survey.records.trees import Tree


class Result(SurveyStatistics):
    """The trees of one image or site. It is immutable: every method that makes a change returns a new `Result`."""

    @property
    def trees(self) -> list[Tree]:
        return [Tree(**row) for row in serialization.table_to_rows(self.get_columns())]

    def get_columns(self, rows: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Return the known fields of `Tree` as arrays, for `rows` or for every listed tree."""
        return serialization.build_tree_columns(self, rows)

    def inventory(self, plot: PlotCount | None = None) -> dict[str, Any]:
        """Return the density, crown sizes and species of the whole survey, or of one plot."""
        return serialization.summarize_inventory(self, plot)

    def plot_summaries(self) -> list[dict[str, Any]]:
        return [serialization.summarize_plot(self, plot) for plot in self.plots or ()]

    def to_summary(self) -> dict[str, Any]:
        """Return the response body of `POST /v1/detect` without its lists of trees and gaps."""
        return serialization.summarize_result(self)

    def to_dict(self) -> dict[str, Any]:
        """Return the response body of `POST /v1/detect`."""
        body = self.to_summary() | {"trees": serialization.table_to_rows(self.get_columns())}
        return body | {"gaps": serialization.table_to_rows(self.gaps.columns)} if self.gaps else body

    def with_confidence(self, confidence: float) -> Self:
        """Return the result that detection at this threshold would give."""
        if confidence < self.min_confidence:
            raise BadInput(
                f"This survey kept trees down to a confidence of {self.min_confidence:g}. "
                "Run it again for a lower `confidence`."
            )
        return replace(self, options=self.options | {"confidence": confidence})

    def with_default_confidence(self) -> Self:
        """Return the result that detection without a `confidence` would give."""
        if not has_adaptive_threshold(self.model):
            return self.with_confidence(self.model.confidence)
        candidates = self.with_confidence(MIN_THRESHOLD).detections
        return self.with_confidence(choose_threshold(candidates.boxes, candidates.confidences, self.imaged.area))

    def with_warning(self, warning: str) -> Self:
        return replace(self, notes=(*self.notes, warning))

    def with_plots(self, plots: Plots | str | Path | None) -> Self:
        if plots is None:
            return replace(self, plot_map=None)
        if (placement := self.ground.placement) is None:
            raise BadInput(f"The image cannot be counted by plot: {self.ground.why_unmapped}.")
        plots = plots if isinstance(plots, Plots) else Plots.read(plots)
        plot_map = PlotMap.from_plots(plots, placement, (self.width, self.height), self.imaged, self.detections.centres)
        return replace(self, plot_map=plot_map)

    def with_review(self, review: Review) -> Self:
        """Replace the review. An empty `Review()` gives the model's uncorrected result."""
        return replace(self, review=review)

    def with_predictions(self, predictions: SpeciesPredictions | None) -> Self:
        """Replace the classifier's species. None removes them, and leaves the detector's species and the edits."""
        return replace(self, predictions=predictions)

    def corrected(self, changes: Iterable[Change], author: str) -> Self:
        """Append `changes` to the edit log. An added tree receives the next unused id."""
        return self.with_review(editing.append_edits(self, changes, author))

    def undo_last_edit(self, author: str) -> Self:
        """Cancel the last edit by `author`. The log retains both the edit and the entry that cancels it."""
        return self.with_review(editing.undo_last_edit(self.review, author))

    def without_gaps(self, points: Iterable[tuple[float, float]]) -> Self:
        """Delete the gaps at these pixel positions. They stay deleted when trees, plots or the threshold change."""
        removed_gaps = (*self.review.removed_gaps, *((float(x), float(y)) for x, y in points))
        return self.with_review(self.review.with_fields(removed_gaps=removed_gaps))

    def with_gap_restored(self, point: tuple[float, float]) -> Self:
        """Cancel the deletion of the gap at `point`, which must be as it was given to `without_gaps`."""
        if point not in self.review.removed_gaps:
            raise NotFound(f"No gap was deleted at {point[0]:g}, {point[1]:g}.")
        removed_gaps = tuple(other for other in self.review.removed_gaps if other != point)
        return self.with_review(self.review.with_fields(removed_gaps=removed_gaps))

    def with_patches(self, count: int, seed: int | None = None, *, plots: Sequence[str] = ()) -> Self:
        """Draw `count` more random patches in each of the named `plots`, or in the site, or all that remain."""
        return self.with_review(sampling.draw_patches(self, count, seed, plots))

    def plan_checks(self, precision_percent: float | None = None, *, plots: Sequence[str] = ()) -> planning.CheckPlan:
        """Return how many more patches to check, and where, for each of the named `plots` or for the site.

        The target is an interval within `precision_percent` of the estimate, or without it, any interval.
        """
        return planning.plan_checks(self, self.estimates, sampling.ensure_grid(self, None), precision_percent, plots)

    def with_planned_patches(self, precision_percent: float | None = None, *, plots: Sequence[str] = ()) -> Self:
        """Draw the patches that `plan_checks` asks for."""
        result = self.with_review(sampling.ensure_grid(self, None))
        cells = result.plan_checks(precision_percent, plots=plots).undrawn_cells
        return self.with_review(sampling.add_patches(result.review, self.site, cells))

    def marked(self, patch_ids: Iterable[int], state: PatchState, author: str) -> Self:
        """Set the state of these patches. The trees listed in a checked patch are treated as ground truth."""
        return self.with_review(editing.mark_patches(self, patch_ids, state, author))
