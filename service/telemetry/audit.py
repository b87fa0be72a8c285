"""The logs of user actions and of training. An entry is part of the transaction that it describes."""

from typing import NamedTuple

from sqlalchemy.orm import Session

from crowncount.service.store.tables import EventRow


class Actor(NamedTuple):
    id: int
    name: str
    admin: bool
    address: str = ""
    session: str | None = None  # the id of the sign-in, for one who uses a cookie

    def record_action(self, session: Session, action: str, subject: str = "", detail: str = "") -> None:
        session.add(
            EventRow(log="actions", user=self.name, action=action, subject=subject, detail=detail, address=self.address)
        )


def record_training_event(session: Session, user: str, action: str, subject: str, detail: str = "") -> None:
    session.add(EventRow(log="training", user=user, action=action, subject=subject, detail=detail, address=""))
