"""Fine-tunes a model on most of a survey's checked patches, and tests the result on the rest."""

import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from crowncount.conversion import ensure_onnx
from crowncount.engines.model import BUNDLED_MODEL, Model
from crowncount.errors import BadInput
from crowncount.files import write_atomically
from crowncount.names import format_truncated_list
from crowncount.survey.checking.adaptable import check_adaptable, find_unsampled_labels
from crowncount.survey.detector import BaseDetector
from crowncount.survey.inventory.result import Result
from crowncount.survey.options import Options, SurveySettings
from crowncount.survey.surveyed_image import open_surveyed_image
from crowncount.training.adapting.examples import PatchExample, TreePoints, read_examples
from crowncount.training.adapting.held_out import HeldOutTest, select_held_out
from crowncount.training.adapting.point_metrics import PointErrors, compute_errors
from crowncount.training.extra import require_train_extra

MAX_PATCHES = 200
STEPS_PER_TREE, MIN_STEPS, MAX_STEPS = 2, 300, 700
DEFAULT_MINUTES = 10.0
_MODEL_SPECIFIC_OPTIONS = ("confidence", "iou", "scale", "crown_px")


@dataclass(frozen=True)
class Adaptation:
    """The outcome of `adapt`, with the scores of the adapted model and the survey's model on the held-out patches."""

    model: Path | None  # the file that was written: the adapted model if it `improved`, or else the survey's, if known
    improved: bool
    options: dict[str, Any]  # for surveying the image again with `model`
    patches: int
    trees: int
    before: PointErrors
    after: PointErrors
    from_bundled: bool  # whether training started from the bundled model instead of the survey's
    cut_short: bool  # whether the time limit ended training before its last step
    species_counts: dict[str, int]  # of the checked trees in the held-out patches
    message: str


def adapt(
    result: Result,
    image: str | Path | Sequence[Path],
    out: str | Path,
    *,
    model: str | Path | None = None,
    name: str | None = None,
    device: str = "auto",
    steps: int | None = None,
    minutes: float = DEFAULT_MINUTES,
    progress: Callable[[str, float], None] = lambda stage, fraction: None,
) -> Adaptation:
    """Fine-tune `model`, which produced `result`, on the checked patches, and write it to `out` if it is better.

    `image` is a list of files if they were surveyed as one. `progress` receives the stage and the completed fraction.
    Training ends after `steps` (by default chosen from the number of trees) or `minutes`, whichever comes first.
    """
    if not minutes > 0:
        raise BadInput(f"`minutes` must be above 0, not {minutes:g}.")
    require_train_extra("Adapting")
    check_adaptable(result)
    out, model_path = Path(out), Path(model or BUNDLED_MODEL)
    survey_model = Model.load(ensure_onnx(model_path))
    patches = result.review.checked[-MAX_PATCHES:]
    options = {name: value for name, value in result.options.items() if name in Options.model_fields}
    files = [Path(image)] if isinstance(image, str | Path) else image
    with closing(open_surveyed_image(result, files, SurveySettings.resolve())) as source:
        examples, classes, geometry = read_examples(result, patches, source)
    held_out_indices = select_held_out(examples, [patch.trained for patch in patches])
    held_out = [examples[index] for index in held_out_indices]
    train_set = [example for example in examples if example not in held_out]

    # Imported late, so that bad input is rejected before PyTorch loads.
    from crowncount.training.adapting import tuning
    from crowncount.training.networks.checkpoints import Checkpoint
    from crowncount.training.networks.export import export_model

    start = tuning.load_trainable(model_path)
    steps = steps or int(np.clip(STEPS_PER_TREE * _count_trees(train_set), MIN_STEPS, MAX_STEPS))
    network, steps_taken = tuning.fine_tune(
        start, train_set, classes, geometry, steps, minutes, device, lambda done: progress("Training", 0.85 * done)
    )
    progress("Checking on held-out patches", 0.85)
    scale = float(np.sqrt(geometry.scale.prod()))
    metadata = {
        "name": name or out.stem,
        "architecture": str(network.architecture),
        "confidence": str(tuning.CONFIDENCE),
        "iou": str(tuning.calibrate_scores(network, examples, classes, geometry.crown_px)),
        "crown_px": f"{geometry.large_crown_px:.1f}",
    }
    if gsd_m := result.ground.gsd_m and result.ground.gsd_m / scale:
        metadata["gsd_m"] = str(gsd_m)

    with tempfile.TemporaryDirectory() as temp_directory:
        checkpoint = Checkpoint(network, (geometry.tile_px,) * 2, metadata)
        temp_path = export_model(checkpoint, Path(temp_directory, "adapted.onnx"))
        test = HeldOutTest(
            len(held_out),
            Counter(classes[label] for example in held_out for label in example.labels),
            compute_errors([example.surveyed for example in held_out], held_out, classes, geometry.crown_px),
            compute_errors(_detect_points(temp_path, held_out), held_out, classes, geometry.crown_px),
            has_new_species=not set(classes) <= set(result.model.classes),
        )
        improved = not test.list_failures()
        is_survey_model = survey_model.sha256 == result.model.sha256
        if improved or is_survey_model:
            write_atomically(out, (temp_path if improved else survey_model.path).read_bytes())

    if improved:
        options = {name: value for name, value in options.items() if name not in _MODEL_SPECIFIC_OPTIONS}
        if not result.ground.gsd_m:
            options["scale"] = round(scale, 4)
    elif result.options["scale_source"] != "option":
        del options["scale"]  # it was derived, and the next survey derives it again
    from_bundled = (start is None or model is None) and result.model.sha256 != Model.load(BUNDLED_MODEL).sha256
    sentences = test.describe_outcome(gsd_m)
    if cut_short := steps_taken < steps:
        sentences.append(
            f"Training was cut short at its limit of {minutes:g} minutes, after {steps_taken} of {steps} steps, so "
            "the model may be worse than it could be. Adapt again with a higher limit, or on a less busy machine."
        )
    if improved and (unsampled := [result.classes[label] for label in find_unsampled_labels(result)]):
        names = format_truncated_list(unsampled)
        sentences.append(f"The adapted model does not know {names}, which no checked patch contains.")
    if from_bundled:
        sentences.append("Training started from the bundled model: the survey's was not given or is not trainable.")
    return Adaptation(
        model=out if improved or is_survey_model else None,
        improved=improved,
        options=options,
        patches=test.patches,
        trees=test.checked.total(),
        before=test.before,
        after=test.after,
        from_bundled=from_bundled,
        cut_short=cut_short,
        species_counts=dict(test.checked),
        message=" ".join(sentences),
    )


def _detect_points(model: Path, examples: Sequence[PatchExample]) -> list[TreePoints]:
    with BaseDetector(model, device="cpu") as detector:
        results = [detector.detect(example.pixels, scale=1) for example in examples]
    return [TreePoints.from_boxes(result.boxes, np.array(result.classes)[result.labels]) for result in results]


def _count_trees(examples: Sequence[PatchExample]) -> int:
    return sum(len(example.labels) for example in examples)
