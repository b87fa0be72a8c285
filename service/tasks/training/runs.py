"""A training run. It runs `crowncount train`, copies its progress to the database and stores its model as a version."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import orjson
from pydantic import BaseModel, Field

from crowncount.engines.model import Model
from crowncount.errors import BadInput
from crowncount.service.models import versions
from crowncount.service.models.storage import (
    fetch_model,
    get_training_digests_key,
    get_weights_key,
    read_training_digests,
)
from crowncount.service.queries import Id
from crowncount.service.store.state import Store
from crowncount.service.store.tables import Task
from crowncount.service.tasks import child_process, lifecycle
from crowncount.service.tasks.training import commands, datasets, evaluations
from crowncount.service.telemetry.audit import Actor, record_training_event
from crowncount.training.architectures import ARCHITECTURE_NAMES, BUNDLED_ARCHITECTURE, Architecture

_CURVES = "ap50", "ap50_95", "precision", "recall", "mae", "relative_bias"


class Hyperparameters(BaseModel, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True):
    """The options of `crowncount train`. An option that is omitted takes the recipe's value."""

    arch: Annotated[str, Field(max_length=40, description=f"{ARCHITECTURE_NAMES}.")] = BUNDLED_ARCHITECTURE
    recipe: Literal["finetune", "cmea-dpsa", "oam"] = "finetune"
    without: Annotated[list[str], Field(max_length=4)] = []
    """Parts of the architecture to switch off."""
    epochs: Annotated[int | None, Field(ge=1, le=2000)] = None
    imgsz: Annotated[int | None, Field(ge=64, le=2048, multiple_of=32)] = None
    batch: Annotated[int | None, Field(ge=1, le=256)] = None
    lr: Annotated[float | None, Field(gt=0, le=1)] = None
    seed: Annotated[int | None, Field(ge=0, lt=2**32)] = None
    validations: Annotated[int | None, Field(ge=1, le=2000)] = None


class NewRun(Hyperparameters):
    name: versions.ModelName
    """The model that the run makes the next version of."""
    dataset: Id
    start_from: Id | None = None
    """A version that has PyTorch weights. Default: the bundled model where it fits `arch`, or else random weights."""
    from_scratch: bool = False
    """Start from random weights, even where the bundled model fits."""


def create_run(store: Store, actor: Actor, request: NewRun) -> Task:
    architecture = Architecture.from_name(request.arch, request.without)
    if request.start_from and request.from_scratch:
        raise BadInput("A run cannot have both `start_from` and `from_scratch`.")
    if request.start_from:
        _check_initial_weights(store, request.start_from, architecture)
    with store.database.open_exclusive_session() as session:
        dataset = datasets.get_ready_dataset(session, actor, request.dataset)
        if not {"train", "val"} <= set(dataset.outcome["splits"]):
            raise BadInput(f"The dataset '{dataset.name}' can only score models: it has no train and val splits.")
        start = versions.get_version(session, request.start_from).facts if request.start_from else None
        spec: dict[str, Any] = {"dataset": dataset.id, "dataset_name": dataset.name, "model": start}
        spec["from_bundled"] = architecture.fits_bundled_model and not (start or request.from_scratch)
        spec["hyperparameters"] = request.model_dump(include=set(Hyperparameters.model_fields), exclude_none=True)
        return lifecycle.add_task(session, actor, Task(kind="run", name=request.name, spec=spec))


def _check_initial_weights(store: Store, version_id: str, architecture: Architecture) -> None:
    """Refuse a version whose weights cannot be loaded into this architecture."""
    with store.database.open_session() as session:
        version = versions.get_version(session, version_id)
    if not version.has_weights:
        raise BadInput("That version has no PyTorch weights. Start from a trained one, or an uploaded .pt file.")
    model = fetch_model(store.files, versions.load_version_model(version))
    metadata = {entry.key: entry.value for entry in model.read_graph().metadata_props}
    stock = metadata.get("architecture", architecture.stock).partition("+")[0]
    if stock != architecture.stock:
        raise BadInput(
            f"{model.reference} is built on {stock}, so it cannot start a network built on {architecture.stock}. "
            "Change `arch` or `start_from`."
        )


def run_training(store: Store, task: Task) -> None:
    output_directory, data = child_process.get_workspace(store, task) / "run", datasets.unpack_dataset(store, task)
    start = Model(**task.spec["model"]) if task.spec["model"] else None
    progress = _TrainingProgress(store, task, output_directory / "progress.jsonl")
    if not (output_directory / "model.onnx").exists():
        flags = dict(task.spec["hyperparameters"], name=task.name, device=store.settings.train_device or "cpu")
        arguments = [f"--without={part}" for part in flags.pop("without")]
        flags |= {"data": data, "out": output_directory}
        if start:
            flags["weights"] = store.files.get_local_path(get_weights_key(start))
        elif not task.spec.get("from_bundled"):
            arguments.append("--from-scratch")
        arguments += [f"--{name}={value}" for name, value in flags.items()]
        commands.run_command(store, task, ["train", "--resume", *arguments], progress.copy_events)
    progress.copy_events()
    model = Model.load(output_directory / "model.onnx")
    versions.store_files(store.files, model, output_directory / "model.pt")
    training_digests = set(datasets.hash_images(data, "train"))
    if start:
        training_digests |= read_training_digests(store.files, start)
    store.files.write_bytes(get_training_digests_key(model), "\n".join(sorted(training_digests)).encode())
    with store.database.open_exclusive_session() as session:
        if lifecycle.end_task(session, task, "done"):
            stored_model = versions.load_version_model(versions.add_version(session, model, task.name, True, task.id))
            session.get_one(Task, task.id).outcome = progress.outcome | {"model": stored_model.reference}
            evaluations.add_evaluation(
                session, Actor(task.user_id, task.user.name, True), stored_model, task.spec["dataset"]
            )


class _TrainingProgress:
    def __init__(self, store: Store, task: Task, file: Path) -> None:
        self._store, self._task, self._file = store, task, file
        self._copied_count = len(self._read_events())  # by an attempt that was interrupted
        self.outcome = _summarize_events(self._read_events())

    def _read_events(self) -> list[dict[str, Any]]:
        events = []
        for line in self._file.read_bytes().splitlines() if self._file.exists() else ():
            with suppress(orjson.JSONDecodeError):  # a partly written line
                events.append(orjson.loads(line))
        return events

    def copy_events(self) -> bool:
        """Store the new events. Returns False if the run has been cancelled."""
        events, task = self._read_events(), self._task
        if not (new_events := events[self._copied_count :]):
            return lifecycle.mark_running(self._store, task.id)
        self.outcome = _summarize_events(events)
        fraction = 0.99 * len(self.outcome["epochs"]) / max(event.get("epochs", 1) for event in events)
        with self._store.database.open_session() as session:
            is_unfinished = lifecycle.update_task(
                session, task.id, state="running", progress=fraction, outcome=self.outcome
            )
            for event in new_events:
                if detail := _format_event(event):
                    record_training_event(
                        session, task.user.name, f"run.{event['event']}", lifecycle.format_task_label(task), detail
                    )
        self._copied_count = len(events)
        return is_unfinished


def _summarize_events(events: list[dict[str, Any]]) -> dict[str, Any]:
    epochs = {
        event["epoch"]: {name: event[name] for name in ("epoch", "seconds", "losses")}
        | {"val": event["val"] and {name: event["val"][name] for name in _CURVES}}
        for event in events
        if event["event"] == "epoch"
    }
    return {
        "epochs": list(epochs.values()),
        "planned_epochs": next((event["epochs"] for event in events if "epochs" in event), None),
        "warnings": list(dict.fromkeys(event["message"] for event in events if event["event"] == "warning")),
    }


def _format_event(event: dict[str, Any]) -> str | None:
    match event["event"]:
        case "started":
            return f"{event['architecture']} on {event['device']}, from epoch {event['epoch']} of {event['epochs']}."
        case "epoch" if event["val"]:
            return f"Epoch {event['epoch']} of {event['epochs']}: val mAP50 {100 * (event['val']['ap50'] or 0):.1f}."
        case "warning":
            return str(event["message"])
    return None
