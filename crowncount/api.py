"""The Python API."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from crowncount.conversion import ensure_onnx
from crowncount.survey import detector
from crowncount.survey.export.reopening import open_survey
from crowncount.survey.export.saving import save
from crowncount.survey.geo.plots import Plots
from crowncount.survey.imagery.opening import ImageInput
from crowncount.survey.inventory.result import Result
from crowncount.survey.inventory.survey import Survey
from crowncount.survey.options import SurveySettings
from crowncount.survey.records.edits import Change
from crowncount.survey.records.trees import Tree
from crowncount.survey.species import naming
from crowncount.survey.species.classifier import Classifier
from crowncount.survey.surveyed_image import open_surveyed_image

if TYPE_CHECKING:
    from crowncount.survey.comparison.comparison import Comparison

__all__ = [
    "Change",
    "Classifier",
    "Detector",
    "Plots",
    "Result",
    "Survey",
    "Tree",
    "classify",
    "compare",
    "detect",
    "open_survey",
    "save",
]


class Detector(detector.BaseDetector):
    """An .onnx or .pt model, or the bundled one, on every visible GPU or else on the CPU. Threads may share it."""

    def __init__(self, model: str | Path | None = None, device: Literal["auto", "gpu", "cpu"] | None = None) -> None:
        super().__init__(model and ensure_onnx(Path(model)), device)


def detect(
    image: ImageInput,
    *,
    model: str | Path | None = None,
    plots: Plots | str | Path | None = None,
    heights: str | Path | None = None,
    formats: Collection[str] = (),
    **options: Any,
) -> Result:
    """Load a model for one image. For several, reuse a `Detector`. `options` are those of the command line."""
    with Detector(model) as loaded:
        return loaded.detect(image, plots=plots, heights=heights, formats=formats, **options)


def compare(
    before: Result,
    after: Result,
    *,
    before_image: str | Path | Sequence[str | Path] = (),
    after_image: str | Path | Sequence[str | Path] = (),
) -> Comparison:
    """Match the trees of two surveys of one site, and find those that are lost or new.

    Each image is the file that was surveyed, or the files that were surveyed as one. With both, far fewer trees are
    left uncertain.
    """
    from crowncount.survey.comparison.comparison import compare_results  # SciPy is slow to import

    openers = [
        partial(open_surveyed_image, result, files, SurveySettings.resolve()) if (files := _list_files(image)) else None
        for result, image in ((before, before_image), (after, after_image))
    ]
    return compare_results(before, after, openers[0], openers[1])


def _list_files(image: str | Path | Sequence[str | Path]) -> list[Path]:
    return [Path(image)] if isinstance(image, str | Path) else list(map(Path, image))


def classify(
    result: Result,
    image: str | Path | Sequence[str | Path],
    *,
    classifier: Classifier | str | Path | None = None,
    device: Literal["auto", "gpu", "cpu"] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Result:
    """Name the species of every tree, from the trees that a person renamed, or with a `classifier`.

    `image` is the file that was surveyed, or the files that were surveyed as one. `classifier` is a `Classifier`, the
    path of one, or "bundled". `progress` receives the finished and total counts of crowns.
    """
    if classifier is None:
        naming.find_examples(result)  # Raises before the slow step.
    elif not isinstance(classifier, Classifier):
        classifier = Classifier.load(classifier)
    features = naming.load_features(result, _list_files(image), SurveySettings.resolve(device=device), progress)
    return naming.predict_species(result, features, classifier)
