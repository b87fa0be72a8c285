"""Loads a finished job's survey, and stores the changes that users make to it.

The result file never changes. Each edit is a row in the database, so storing one costs the same however long the log
is, and the rest of an image's review is one more row. The job's row holds the revision number, which every change
increments, and the digest of any replacement plots file. A change that is based on an earlier revision is rejected, so
that nobody overwrites work that they have not seen.
"""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from sqlalchemy import insert, select, update
from sqlalchemy.orm import Session

from crowncount.errors import NotFound, TooLarge
from crowncount.service.errors import StaleRevision
from crowncount.service.store.state import Store
from crowncount.service.store.tables import EditRow, ReviewRow, Task
from crowncount.service.tasks import lifecycle
from crowncount.service.tasks.jobs.quota import QuotaUsage
from crowncount.service.tasks.jobs.spec import get_predictions_key, get_replacement_plots_key, get_result_key
from crowncount.service.telemetry.audit import Actor
from crowncount.survey.geo.plots import Plots
from crowncount.survey.inventory import stored
from crowncount.survey.inventory.result import Result
from crowncount.survey.inventory.survey import Survey
from crowncount.survey.records.edits import Edit
from crowncount.survey.records.predictions import SpeciesPredictions
from crowncount.survey.records.review import Review

_MAX_EDITS = 1_000_000  # for one image, whose log is held in memory; undoing is allowed beyond it
_MAX_WARNINGS = 10
_NO_PLOTS = ""  # in place of a digest, where the plots were removed


@dataclass(frozen=True, eq=False)
class SurveyRevision:
    """A job's survey after `number` changes."""

    number: int
    survey: Survey
    plots: str | None = None  # the digest of the plots file that replaced the first
    prediction_revisions: dict[str, int] = field(default_factory=dict)  # by image: when a classifier last named it

    def get_result(self, image: int | None) -> Result:
        """Return the result of one image, by default the first that has a result."""
        for result in self.survey.results:
            if image in (None, result.image_index or 0):
                return result
        raise NotFound(f"The job has no result for image {image}.")


@dataclass
class _CacheEntry:
    revision: SurveyRevision


def get_revision_number(job: Task) -> int:
    return int(job.outcome.get("revision", 0))


def summarize_survey(survey: Survey) -> dict[str, Any]:
    """Return the figures that job lists show. The warnings are those that do not depend on corrections."""
    warnings = dict.fromkeys(warning for result in survey.results for warning in _remove_review(result).warnings)
    return _summarize_totals(survey) | {
        "failures": len(survey.failures or ()),
        "warnings": list(warnings)[:_MAX_WARNINGS],
    }


def get_finished_job(store: Store, actor: Actor, job_id: str) -> Task:
    with store.database.open_session() as session:
        job = lifecycle.get_task(session, actor, "job", job_id)
    lifecycle.check_done(job)
    return job


def load_latest_revision(store: Store, job_id: str) -> SurveyRevision:
    """Load a job's survey without an access check, for use by workers."""
    with store.database.open_session() as session:
        job = session.get_one(Task, job_id)
    return load_revision(store, job)


def load_revision(store: Store, job: Task) -> SurveyRevision:
    """Load a finished job's survey, recomputing only what has changed since this process last cached it."""
    with _get_loading_lock(job.id):  # concurrent requests share one copy
        entry = _get_cache_entry(store, job.id)
    if (cached := entry.revision).number >= get_revision_number(job):
        return cached
    with store.database.open_session() as session:
        rows = session.execute(select(ReviewRow.image, ReviewRow.review).filter_by(task_id=job.id))
        reviews = {image: Review(**review) for image, review in rows}
        new_edits: dict[int, dict[int, Edit]] = defaultdict(dict)
        query = select(EditRow.image, EditRow.log_index, EditRow.edit).order_by(EditRow.log_index)
        for image, index, edit in session.execute(
            query.where(EditRow.task_id == job.id, EditRow.revision > cached.number)
        ):
            new_edits[image][index] = Edit(**edit)
    survey, digest = cached.survey, job.outcome.get("plots")
    if digest != cached.plots:
        plots = Plots.read(store.files.read_bytes(get_replacement_plots_key(job.id, digest))) if digest else None
        survey = _assign_plots(survey, plots)

    def attach_review(result: Result) -> Result:
        if (image := result.image_index or 0) not in reviews:
            return result
        edits = [edit for index, edit in new_edits[image].items() if index >= len(result.review.edits)]
        other_fields = {name: value for name, value in reviews[image] if name != "edits"}
        return result.with_review(result.review.with_edits(edits).with_fields(**other_fields))

    prediction_revisions = job.outcome.get("prediction_revisions", {})

    def attach_predictions(result: Result) -> Result:
        image = result.image_index or 0
        if (number := prediction_revisions.get(str(image))) == cached.prediction_revisions.get(str(image)):
            return result
        if number is None:
            return result.with_predictions(None)
        archive = stored.unpack_archive(store.files.read_bytes(get_predictions_key(job.id, image)))
        return result.with_predictions(SpeciesPredictions.from_stored(*archive))

    survey = survey.map_results(attach_review).map_results(attach_predictions)
    revision = entry.revision = SurveyRevision(get_revision_number(job), survey, digest, prediction_revisions)
    return revision


def apply_view(revision: SurveyRevision, confidence: float | None, corrected: bool) -> SurveyRevision:
    """Return the survey at another confidence threshold, or without corrections."""
    return revision if confidence is None and corrected else _compute_view(revision, confidence, corrected)


def update_review(
    store: Store, job: Task, image: int, base_revision: int | None, transform: Callable[[Result], Result]
) -> SurveyRevision:
    """Apply `transform` to one image's result, and store its review. It may only append to the edit log.

    `base_revision` is the revision that the author last saw. With None, `transform` is applied to the latest one, and
    applied again if another request stores a change first.
    """
    before = load_revision(store, job)
    _check_revision(before.number, base_revision)
    while True:
        try:
            return _store_review(store, job, before, image, transform(before.get_result(image)))
        except StaleRevision:
            if base_revision is not None:
                raise
            before = load_latest_revision(store, job.id)


def _store_review(store: Store, job: Task, before: SurveyRevision, image: int, new: Result) -> SurveyRevision:
    old = before.get_result(image)
    new_edits = new.review.edits[len(old.review.edits) :]
    if len(new.review.edits) > _MAX_EDITS and any(edit.undoes is None for edit in new_edits):
        raise TooLarge(f"An image can have {_MAX_EDITS:,} edits at most.")
    survey = before.survey.map_results(lambda result: new if result is old else result)
    after, outcome = replace(before, number=before.number + 1, survey=survey), _summarize_totals(survey)
    key = {"task_id": job.id, "revision": after.number, "image": image}
    edit_rows = [
        key | {"log_index": index, "edit": edit.model_dump(mode="json", exclude_defaults=True)}
        for index, edit in enumerate(new_edits, len(old.review.edits))
    ]
    with store.database.open_session() as session:
        _increment_revision(session, job, before, outcome)
        review = new.review.model_dump(mode="json", exclude={"edits"}, exclude_defaults=True)
        session.merge(ReviewRow(task_id=job.id, image=image, review=review))
        if edit_rows:
            session.execute(insert(EditRow), edit_rows)
    _get_cache_entry(store, job.id).revision = after
    return after


def update_predictions(store: Store, job: Task, image: int, predictions: SpeciesPredictions | None) -> None:
    """Replace or remove a classifier's species in one image. This overwrites no edit, so it needs no base revision."""
    if predictions:
        store.files.write_bytes(get_predictions_key(job.id, image), stored.pack_archive(*predictions.to_stored()))
    while True:
        before = load_latest_revision(store, job.id)
        revisions = {key: number for key, number in before.prediction_revisions.items() if key != str(image)}
        if predictions:
            revisions[str(image)] = before.number + 1
        with suppress(StaleRevision), store.database.open_session() as session:
            _increment_revision(session, job, before, {"prediction_revisions": revisions})
            return


def update_plots(store: Store, actor: Actor, job: Task, base_revision: int, file: bytes | None) -> int:
    """Replace the job's plots with those in `file`, or remove them. Returns the new revision number."""
    before = load_revision(store, job)
    _check_revision(before.number, base_revision)
    survey = _assign_plots(before.survey, None if file is None else Plots.read(file))
    digest = _NO_PLOTS if file is None else hashlib.sha256(file).hexdigest()
    after = replace(before, number=before.number + 1, survey=survey, plots=digest)
    outcome, additional_bytes = summarize_survey(survey) | {"plots": digest}, 0
    if file is not None and not store.files.has_file(key := get_replacement_plots_key(job.id, digest)):
        with store.database.open_session() as session:
            QuotaUsage.query_usage(session, job.user_id).check_bytes(store.settings, additional_bytes := len(file))
        store.files.write_bytes(key, file)
    with store.database.open_session() as session:
        _increment_revision(session, job, before, outcome, additional_bytes)
        actor.record_action(
            session,
            "job.plots",
            lifecycle.format_task_label(job),
            f"{len(survey.plots.names) if survey.plots else 0} plots",
        )
    _get_cache_entry(store, job.id).revision = after
    return after.number


@lru_cache(maxsize=64)
def _get_loading_lock(job_id: str) -> threading.Lock:
    return threading.Lock()


@lru_cache(maxsize=4)
def _get_cache_entry(store: Store, job_id: str) -> _CacheEntry:
    return _CacheEntry(SurveyRevision(0, stored.from_bytes(store.files.read_bytes(get_result_key(job_id)))))


@lru_cache(maxsize=2)
def _compute_view(revision: SurveyRevision, confidence: float | None, corrected: bool) -> SurveyRevision:
    survey = revision.survey
    if confidence is not None:
        survey = survey.map_results(lambda result: result.with_confidence(confidence))
    if not corrected:
        survey = survey.map_results(_remove_review)
    return replace(revision, survey=survey)


def _assign_plots(survey: Survey, plots: Plots | None) -> Survey:
    """Assign plots to each georeferenced image of the survey. Raises BadInput if there is none."""
    any_georeferenced = any(result.ground.placement for result in survey.results)
    return survey.map_results(
        lambda result: result if any_georeferenced and not result.ground.placement else result.with_plots(plots)
    )


def _remove_review(result: Result) -> Result:
    return result.with_review(Review()).with_predictions(None)


def _summarize_totals(survey: Survey) -> dict[str, Any]:
    if survey.is_set:
        return {"count": None, "estimate": None, "plausible_range": None}
    return {
        "count": survey.result.count,
        "estimate": survey.result.estimate,
        "plausible_range": survey.result.plausible_range,
    }


def _increment_revision(
    session: Session, job: Task, before: SurveyRevision, outcome: dict[str, Any], additional_bytes: int = 0
) -> None:
    """Lock the job's row and record the next revision. Raises StaleRevision if another request has done so first."""
    this_job = update(Task).filter_by(id=job.id, state="done")
    if not session.execute(this_job.values(bytes=Task.bytes + additional_bytes)).rowcount:  # type: ignore[attr-defined]
        raise NotFound("The job has just been deleted.")
    current = session.scalars(select(Task.outcome).filter_by(id=job.id)).one()
    _check_revision(current.get("revision", 0), before.number)
    session.execute(this_job.values(outcome=current | outcome | {"revision": before.number + 1}))


def _check_revision(current: int, base_revision: int | None) -> None:
    if base_revision not in (None, current):
        raise StaleRevision(
            "Somebody has changed this survey since you loaded it. Load it again, and repeat your change."
        )
