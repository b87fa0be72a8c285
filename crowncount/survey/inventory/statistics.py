"""The estimates, gaps and warnings of a record. Each is computed on first use."""

from dataclasses import asdict
from functools import cached_property

import numpy as np

from crowncount.survey.checking.estimates import Estimates
from crowncount.survey.checking.plausible_range import (
    compute_plausible_range,
    compute_range_factor,
    describe_plausible_range,
)
from crowncount.survey.inventory.stocking import Gaps
from crowncount.survey.inventory.vigour import Vigour
from crowncount.survey.records.plot_map import get_overlap_warnings, get_partial_warnings, get_unimaged_warnings
from crowncount.survey.records.record import SurveyRecord


class SurveyStatistics(SurveyRecord):
    @cached_property
    def estimates(self) -> Estimates:
        return Estimates(self)

    @cached_property
    def plot_count_vectors(self) -> dict[int, np.ndarray]:
        """The estimated total and species counts of each plot that has them, by plot index."""
        return self.estimates.compute_plot_counts(self)

    @property
    def estimate(self) -> dict[str, int] | None:
        """The true count on `site` with its 95% interval, or None until enough patches are checked."""
        return asdict(self.estimates.site.total) if self.estimates.site else None

    @property
    def has_species_estimates(self) -> bool:
        """Whether the species in the checked patches are the checkers' own, which estimates by species rely on."""
        return not len(self.predicted_in_checked_patches)

    @property
    def basis(self) -> str:
        """A sentence to show beside the count, which says whether it is checked and how."""
        return self.estimates.basis

    @property
    def plots_note(self) -> str:
        """A sentence to show under a table of plots, if some have no interval although patches were checked."""
        return self.estimates.describe_plots(self.plots or [])

    @cached_property
    def plausible_range(self) -> dict[str, int] | None:
        """The `low` and `high` limits of an unchecked count, by a rule of thumb. None once there is an `estimate`."""
        return self.get_plausible_range(self.count)

    def get_plausible_range(self, count: int) -> dict[str, int] | None:
        """Return the plausible range of the `count` of a part of the survey, such as a plot."""
        return None if self.estimates.site else compute_plausible_range(count, self._range_factor)

    @property
    def range_note(self) -> str:
        """A sentence to show after `basis`, with the plausible range and how to narrow it. Empty if there is none."""
        return describe_plausible_range(self.plausible_range) if self.plausible_range else ""

    @cached_property
    def _range_factor(self) -> float:
        return compute_range_factor(self.detections.confidences[self.counted], self.options["confidence"])

    @cached_property
    def gaps(self) -> Gaps | None:
        return Gaps.from_record(self) if self.options.get("gaps") else None

    @cached_property
    def vigour(self) -> Vigour | None:
        return Vigour.from_record(self) if self.vegetation_index_name else None

    @cached_property
    def warnings(self) -> list[str]:
        warnings = [*self.notes, *self.file_warnings, *self.estimates.warnings]
        if not self.has_species_estimates:
            warnings.append(
                "There are no estimates by species, because the classifier renamed trees in patches that were already "
                "checked. Reopen those patches, correct the species, and mark them as checked again."
            )
        if self.plot_map and (plots := self.plots) is not None:
            warnings += get_overlap_warnings(plots)
            if self.image_index is None:
                warnings += get_unimaged_warnings([plot.name for plot in plots if not plot.imaged_ha], len(plots))
            warnings += [*get_partial_warnings(plots, named=self.image_index is None), *self.plot_map.plots.warnings]
        return warnings
