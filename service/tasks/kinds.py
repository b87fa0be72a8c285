"""The kinds of task. A new kind needs an entry here, a function and its routes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TaskKind:
    queue: str
    function_path: str | None = None
    """The function that runs the task, as MODULE:NAME under `service.tasks`. A job has steps instead."""
    needs_train_extra: bool = False
    is_per_user: bool = False
    """Whether a task belongs to the user who created it. Other kinds are shared by the administrators."""


TASK_KINDS = {
    "job": TaskKind("jobs", is_per_user=True),
    "adaptation": TaskKind("adaptations", "jobs.adaptation:run_adaptation", needs_train_extra=True, is_per_user=True),
    "classification": TaskKind("classifications", "jobs.classification:run_classification", is_per_user=True),
    "dataset": TaskKind("checks", "training.datasets:check_dataset", needs_train_extra=True),
    "evaluation": TaskKind("checks", "training.evaluations:run_evaluation", needs_train_extra=True),
    "run": TaskKind("runs", "training.runs:run_training", needs_train_extra=True),
}
