"""The routes that every kind of task has: list, read, cancel and delete."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import AfterValidator, BeforeValidator, create_model
from sqlalchemy import ColumnElement, select

from crowncount.service.http.disconnects import CancelOnDisconnect
from crowncount.service.http.routes.access import Admin, Caller, OwnerFilter, ResponseModel, Service
from crowncount.service.queries import Id
from crowncount.service.store.tables import UNFINISHED_STATES, State, Task
from crowncount.service.tasks import lifecycle
from crowncount.service.tasks.kinds import TASK_KINDS
from crowncount.service.tasks.waiting import TaskWaiters

_get_waiters = cache(TaskWaiters)
_Wait = Annotated[
    float,
    Query(ge=0, le=600, description="Delay the response until the task has ended, for at most this many seconds."),
]


def _convert_to_utc(time: datetime) -> datetime:
    try:
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except OverflowError:
        raise ValueError("the time is out of range") from None


# pydantic alone would read a number, such as a year, as seconds since 1970.
_Time = Annotated[datetime, BeforeValidator(datetime.fromisoformat), AfterValidator(_convert_to_utc)]
_CreatedAfter = Annotated[
    _Time | None, Query(description="Only those created at or after this time. Default zone: UTC.")
]
_CreatedBefore = Annotated[_Time | None, Query(description="Only those created before this time.")]


class TaskResponse(ResponseModel):
    id: str
    state: State
    progress: float
    """From 0 to 1."""
    name: str
    owner: str
    error: str | None
    created_at: datetime
    ended_at: datetime | None


def get_task_fields(task: Task) -> dict[str, Any]:
    return {name: getattr(task, name) for name in TaskResponse.model_fields if name != "owner"} | {
        "owner": task.user.name
    }


def add_task_routes(
    router: APIRouter,
    kind: str,
    response_type: type[TaskResponse],
    to_response: Callable[[Task], TaskResponse],
    get_filters: Callable[..., Sequence[ColumnElement[bool]]] = lambda: (),
) -> None:
    """`get_filters` is a FastAPI dependency, which turns further query parameters into conditions on the list."""
    actor_type: Any = Caller if TASK_KINDS[kind].is_per_user else Admin
    owner_type: Any = OwnerFilter if TASK_KINDS[kind].is_per_user else Admin
    page_type = create_model(f"{kind.title()}s", **{f"{kind}s": list[response_type], "more": bool})  # type: ignore[call-overload, valid-type]

    @router.get("", summary=f"List {kind}s, the newest first", response_model=page_type, name=f"list_{kind}s")
    def list_tasks(
        owner: owner_type,
        service: Service,
        filters: Annotated[Sequence[ColumnElement[bool]], Depends(get_filters)],
        state: Annotated[list[State] | None, Query(description="Only those in this state. It may repeat.")] = None,
        created_after: _CreatedAfter = None,
        created_before: _CreatedBefore = None,
        offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
        limit: Annotated[int, Query(ge=1, le=200)] = 50,
    ) -> Any:
        query = select(Task.id).where(Task.kind == kind, *filters).order_by(Task.created_at.desc())
        if created_after:
            query = query.where(Task.created_at >= created_after)
        if created_before:
            query = query.where(Task.created_at < created_before)
        if isinstance(owner, int):
            query = query.filter_by(user_id=owner)
        state_filter = Task.state.in_(state) if state else Task.state != "deleted"
        with service.store.database.open_session() as session:
            # The ids are selected first, since MySQL runs out of memory when it sorts rows that hold large documents.
            ids = session.scalars(query.where(state_filter).offset(offset).limit(limit + 1)).all()
            tasks = session.scalars(select(Task).where(Task.id.in_(ids[:limit]), state_filter))
            return {
                f"{kind}s": list(map(to_response, sorted(tasks, key=lambda task: ids.index(task.id)))),
                "more": len(ids) > limit,
            }

    @router.get("/{id}", summary=f"Read one {kind}", response_model=response_type, name=f"read_{kind}")
    async def read_task(id: Id, actor: actor_type, service: Service, request: Request, wait: _Wait = 0) -> Any:
        def load_task() -> TaskResponse:
            with service.store.database.open_session() as session:
                return to_response(lifecycle.get_task(session, actor, kind, id))

        task = await run_in_threadpool(load_task)
        if wait and task.state in UNFINISHED_STATES:
            with suppress(TimeoutError), CancelOnDisconnect(request):
                ended = _get_waiters(service.store.database, service.is_draining).wait_for_task(id)
                await asyncio.wait_for(ended, wait)
            return await run_in_threadpool(load_task)
        return task

    @router.post("/{id}/cancel", summary=f"Cancel one {kind}", response_model=response_type, name=f"cancel_{kind}")
    def cancel_task(id: Id, actor: actor_type, service: Service) -> Any:
        return to_response(lifecycle.cancel_task(service.store, actor, kind, id))

    @router.delete("/{id}", summary=f"Delete one {kind}, with its files", status_code=204, name=f"delete_{kind}")
    def delete_task(id: Id, actor: actor_type, service: Service) -> None:
        lifecycle.delete_task(service.store, actor, kind, id)
