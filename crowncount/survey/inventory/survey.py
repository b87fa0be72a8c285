"""A survey: the result of one image or one whole site, or the results of a set of images."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any

import numpy as np

from crowncount.errors import BadInput
from crowncount.survey.geo.plots import Plots
from crowncount.survey.inventory.report_details import ReportDetails
from crowncount.survey.inventory.result import Result
from crowncount.survey.records.plot_map import get_unimaged_warnings

OVERLAP_NOTE = "A tree is counted in every image that shows it, so counts from overlapping images must not be added up."
Failure = tuple[str, str]  # the name of a file that could not be surveyed, and the error message


@dataclass(frozen=True)
class Survey:
    results: Sequence[Result]
    failures: Sequence[Failure] | None = None  # None for one image; a list, even an empty one, for a set
    job_id: str | None = None  # with `job_metadata`, written in each row of GeoParquet and FlatGeobuf; not stored
    job_metadata: dict[str, str] | None = None
    comparison: dict[str, Any] | None = None  # with an earlier survey, for the report; not stored
    report: ReportDetails = field(default_factory=ReportDetails)

    @classmethod
    def from_results(cls, results: Result | Survey) -> Survey:
        return results if isinstance(results, Survey) else cls([results])

    @classmethod
    def of_set(cls, outcomes: Iterable[tuple[PurePath | str, Result | BadInput]]) -> Survey:
        """Collect a set from each image's file name and its result or error, in order."""
        results, failures = [], []
        for index, (file, outcome) in enumerate(outcomes):
            if isinstance(outcome, BadInput):
                failures.append((format_path(file), str(outcome)))
            else:
                results.append(replace(outcome, image_index=index))
        return cls(results, failures)

    @property
    def is_set(self) -> bool:
        return self.failures is not None

    @property
    def result(self) -> Result:
        """The result of a survey that is not a set."""
        if self.is_set:
            raise BadInput("This is a set of images, each with a count of its own. Survey them with `as_one`.")
        return self.results[0]

    @property
    def plots(self) -> Plots | None:
        return next((result.plot_map.plots for result in self.results if result.plot_map), None)

    @property
    def unimaged_plots(self) -> list[int]:
        """The indexes of the plots that no image covers."""
        imaged_ha = [result.plot_map.imaged_ha for result in self.results if result.plot_map]
        return np.flatnonzero(~np.any(imaged_ha, axis=0)).tolist() if imaged_ha else []

    @property
    def warnings(self) -> list[str]:
        """The warnings about a set as a whole. Each result also has its own."""
        if not self.is_set:
            return []
        warnings = [OVERLAP_NOTE]
        if plots := self.plots:
            warnings += get_unimaged_warnings([plots.names[index] for index in self.unimaged_plots], len(plots.names))
        return warnings

    def map_results(self, transform: Callable[[Result], Result]) -> Survey:
        """Return the survey with `transform` applied to every result."""
        return replace(self, results=[transform(result) for result in self.results])

    def select_georeferenced(self) -> Survey:
        """Move the images of a set that have no coordinates to its failures, as the map formats require."""
        georeferenced = [result for result in self.results if result.ground.placement]
        if self.failures is None or not georeferenced:
            return self
        failures = [
            (get_file_name(result) or "", f"The image has no coordinates: {result.ground.why_unmapped}.")
            for result in self.results
            if not result.ground.placement
        ]
        return replace(self, results=georeferenced, failures=[*self.failures, *failures])

    def to_dict(self, serialize: Callable[[Result], dict[str, Any]]) -> dict[str, Any]:
        """Return the survey as plain data, using `serialize` for each result."""
        if self.failures is None:
            return serialize(self.results[0])
        return {
            "images": [{"file": get_file_name(result)} | serialize(result) for result in self.results],
            "failures": [{"file": file, "error": reason} for file, reason in self.failures],
            "warnings": self.warnings,
        }


def get_file_name(result: Result) -> str | None:
    return format_path(result.file) if result.file else None


def format_path(path: PurePath | str) -> str:
    """Replace the bytes of a path that are not UTF-8, which text formats cannot hold."""
    return str(path).encode(errors="replace").decode()
