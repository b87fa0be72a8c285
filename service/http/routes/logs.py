"""Reading, filtering and exporting the three logs."""

import codecs
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from fastapi import Query
from fastapi.responses import StreamingResponse
from pydantic import AfterValidator, BeforeValidator, Field
from sqlalchemy import Select, or_, select

from crowncount.errors import BadInput
from crowncount.service.http.routes.access import (
    Admin,
    RequestModel,
    ResponseModel,
    Service,
    build_attachment_header,
    create_store_router,
)
from crowncount.service.store.database import Database
from crowncount.service.store.tables import EventRow, Inference
from crowncount.survey.export.tables import to_csv

router = create_store_router("/v1/logs", "Logs")
Log = Literal["actions", "training", "inferences"]
_EXPORT_PAGE = 5000
_Text = Annotated[str | None, Field(max_length=100)]


def _validate_time(time: datetime) -> datetime:
    """Validate the year, and interpret a time without a zone as UTC."""
    if not 1970 <= time.year < 9000:
        raise ValueError("the year must be from 1970 to 8999")
    return time if time.tzinfo else time.replace(tzinfo=UTC)


# pydantic alone would read `since=2026` as that many seconds into 1970.
_Time = Annotated[datetime, BeforeValidator(datetime.fromisoformat), AfterValidator(_validate_time)]


class LogQuery(RequestModel):
    user: _Text = None
    action: _Text = None
    """An action in the log, such as `sign_in`, or else a prefix, such as `job`. Not for inferences."""
    status: Annotated[int | None, Field(ge=100, le=599)] = None
    """For inferences: the HTTP status."""
    text: _Text = None
    """Text to search for in every text column."""
    since: _Time | None = None
    until: _Time | None = None
    before: Annotated[int | None, Field(ge=0, lt=2**63)] = None
    """The `next` value of the previous page."""
    limit: Annotated[int, Field(ge=1, le=1000)] = 100
    format: Literal["json", "csv"] = "json"
    """`csv` holds every entry that matches, whatever `limit` is."""


class LogPage(ResponseModel):
    entries: list[dict[str, Any]]
    """The entries, newest first."""
    next: int | None
    kept_days: float
    actions: list[str]
    """Every action that occurs in this log, regardless of the filters."""


def _build_query(log: Log, filters: LogQuery, actions: list[str]) -> Select[Any]:
    table: type[EventRow | Inference] = Inference if log == "inferences" else EventRow
    query = select(*(column for column in table.__table__.columns if column.name != "log")).order_by(table.id.desc())
    if (filters.action and table is Inference) or (filters.status and table is EventRow):
        raise BadInput("`status` applies only to the inferences log, and `action` only to the other logs.")
    if table is EventRow:
        query = query.where(EventRow.log == log)
    if filters.user:
        query = query.where(table.user == filters.user.strip().lower())
    if filters.action in actions:  # as a prefix, `sign_in` would also match `sign_in.refused`
        query = query.where(EventRow.action == filters.action)
    elif filters.action:
        query = query.where(EventRow.action.startswith(filters.action.replace("\0", ""), autoescape=True))
    if filters.status:
        query = query.where(Inference.status == filters.status)
    if filters.text:
        table_columns = (
            (Inference.model, Inference.request_id) if table is Inference else (EventRow.action, EventRow.subject)
        )
        searched, text = (*table_columns, table.user, table.detail, table.address), filters.text.replace("\0", "?")
        query = query.where(or_(*(column.icontains(text, autoescape=True) for column in searched)))
    if filters.since:
        query = query.where(table.time >= filters.since)
    if filters.until:
        query = query.where(table.time < filters.until)
    return query


def _list_actions(database: Database, log: Log) -> list[str]:
    with database.open_session() as session:
        return sorted(session.scalars(select(EventRow.action).where(EventRow.log == log).distinct()))


def _read_page(database: Database, query: Select[Any], before: int | None, limit: int) -> list[dict[str, Any]]:
    query = query if before is None else query.where(query.selected_columns.id < before)
    with database.open_session() as session:
        return [row._asdict() for row in session.execute(query.limit(limit))]


def _stream_csv(database: Database, query: Select[Any], before: int | None) -> Iterator[bytes]:
    """Yield the CSV one page at a time, so that memory use and transaction length do not grow with the log."""
    yield codecs.BOM_UTF8 + to_csv(query.selected_columns.keys(), [])
    while entries := _read_page(database, query, before, _EXPORT_PAGE):
        first, *rest = ((entry | {"time": entry["time"].isoformat()}).values() for entry in entries)
        yield to_csv(first, rest).removeprefix(codecs.BOM_UTF8)
        before = entries[-1]["id"]


@router.get(
    "/{log}", summary="Read or export a log", response_model=LogPage, responses={200: {"content": {"text/csv": {}}}}
)
def read_log(log: Log, filters: Annotated[LogQuery, Query()], actor: Admin, service: Service) -> Any:
    database = service.store.database
    actions = [] if log == "inferences" else _list_actions(database, log)
    query = _build_query(log, filters, actions)
    if filters.format == "csv":
        with database.open_session() as session:
            actor.record_action(
                session, "log.export", log, filters.model_dump_json(exclude_defaults=True, exclude={"format"})
            )
        content = _stream_csv(database, query, filters.before)
        return StreamingResponse(
            content, headers=build_attachment_header(f"{log}.csv"), media_type="text/csv; charset=utf-8"
        )
    entries = _read_page(database, query, filters.before, filters.limit + 1)
    return LogPage(
        entries=entries[: filters.limit],
        next=entries[-2]["id"] if len(entries) > filters.limit else None,
        kept_days=service.settings.history_days if log == "inferences" else service.settings.audit_days,
        actions=actions,
    )
