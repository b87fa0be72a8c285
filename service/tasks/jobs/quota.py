"""Measures how much of their quota a user's jobs, adaptations and uploads occupy."""

from typing import NamedTuple

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from crowncount.errors import TooMany
from crowncount.service.errors import OverQuota
from crowncount.service.settings import Settings
from crowncount.service.store.tables import UNFINISHED_STATES, Task, User
from crowncount.service.tasks import uploads
from crowncount.service.tasks.kinds import TASK_KINDS

_MAX_UNFINISHED_TASKS = 100_000  # stops a runaway script; `quota_jobs` limits how many of them run


class QuotaUsage(NamedTuple):
    bytes: int
    unfinished_count: int

    @classmethod
    def query_usage(cls, session: Session, user_id: int) -> QuotaUsage:
        filters = (
            Task.user_id == user_id,
            Task.kind.in_([name for name, kind in TASK_KINDS.items() if kind.is_per_user]),
        )
        stored_bytes = int(session.scalar(select(func.sum(Task.bytes)).where(*filters)) or 0)
        unfinished_count = session.scalars(
            select(func.count()).where(*filters, Task.state.in_(UNFINISHED_STATES))
        ).one()
        return cls(stored_bytes + uploads.sum_reserved_bytes(session, user_id), unfinished_count)

    def check_new_task(self, settings: Settings, additional_bytes: int) -> None:
        """Raise unless the user may create one more task of `additional_bytes`."""
        if self.unfinished_count >= _MAX_UNFINISHED_TASKS:
            raise TooMany(f"You have {self.unfinished_count:,} unfinished jobs, which is the limit.", 30)
        self.check_bytes(settings, additional_bytes)

    def check_bytes(self, settings: Settings, additional_bytes: int) -> None:
        if self.bytes + additional_bytes > settings.quota_bytes:
            raise OverQuota(
                f"Your jobs hold {self.bytes:,} bytes, and {additional_bytes:,} more would be over the quota of "
                f"{settings.quota_bytes:,}. Delete some first."
            )


def lock_user(session: Session, user_id: int) -> None:
    """Lock the user's row until the transaction ends, so that concurrent submissions cannot exceed the quota."""
    session.execute(update(User).filter_by(id=user_id).values(role=User.role))
