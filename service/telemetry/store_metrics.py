"""Prometheus metrics of the store and of the tasks in it."""

from collections.abc import Iterator
from datetime import timedelta
from typing import get_args

from prometheus_client import Counter, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import func, select

from crowncount.errors import Unavailable
from crowncount.service.store.state import Store
from crowncount.service.store.tables import UNFINISHED_STATES, State, Task, WorkerRow, utc_now

HISTORY_DROPPED = Counter("crowncount_history_dropped", "Detections left out of the history in a long outage")
TASKS_ENDED = Counter("crowncount_tasks_ended", "Jobs, dataset checks, runs and evaluations", ["kind", "state"])
JOB_DURATION = Histogram(
    "crowncount_job_duration_seconds",
    "Time from a job's submission to its end",
    ["state"],
    buckets=(1, 3, 10, 30, 60, 180, 600, 1800, 3600, 3 * 3600, 10 * 3600, 24 * 3600),
)
for _state in "done", "failed":
    TASKS_ENDED.labels("job", _state)  # creates the series, so that increase() sees the first failure
    JOB_DURATION.labels(_state)


class JobCollector(Collector):
    """Reads the state of the whole fleet from the database, so it is reported even when no worker is running."""

    def __init__(self, store: Store) -> None:
        self._database, self._worker_timeout = store.database, timedelta(seconds=store.settings.worker_timeout_s)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        is_job, now = Task.kind == "job", utc_now()
        backlog = select(func.sum(Task.megapixels * (1 - Task.progress)), func.min(Task.created_at))
        try:
            with self._database.open_session() as session:
                counts = dict(
                    session.execute(select(Task.state, func.count()).where(is_job).group_by(Task.state)).all()
                )
                unfinished = select(Task.kind, func.count()).where(Task.state.in_(UNFINISHED_STATES))
                unfinished_counts = {"job": 0} | dict(session.execute(unfinished.group_by(Task.kind)).all())
                megapixels, oldest = session.execute(backlog.where(is_job, Task.state.in_(UNFINISHED_STATES))).one()
                workers = session.scalars(select(WorkerRow).where(WorkerRow.seen_at > now - self._worker_timeout)).all()
        except Unavailable:
            return  # the other metrics matter most during an outage
        jobs = GaugeMetricFamily("crowncount_jobs", "Stored jobs, by state", labels=["state"])
        for state in get_args(State):
            jobs.add_metric([state], counts.get(state, 0))
        yield jobs
        tasks = GaugeMetricFamily("crowncount_unfinished_tasks", "Queued and running tasks, by kind", labels=["kind"])
        for kind, count in unfinished_counts.items():
            tasks.add_metric([kind], count)
        yield tasks
        yield GaugeMetricFamily("crowncount_job_backlog_megapixels", "Imagery left to survey", value=megapixels or 0)
        age_s = (now - oldest).total_seconds() if oldest else 0
        yield GaugeMetricFamily("crowncount_job_oldest_age_seconds", "Age of the oldest unfinished job", value=age_s)
        worker_counts = GaugeMetricFamily("crowncount_workers", "Live workers, by the work they take", labels=["work"])
        worker_counts.add_metric(["jobs"], sum(worker.jobs for worker in workers))
        worker_counts.add_metric(["training"], sum(worker.training for worker in workers))
        yield worker_counts
