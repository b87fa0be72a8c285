"""Password hashing, and rate-limited password verification."""

import threading
import unicodedata
from datetime import timedelta
from functools import cache
from typing import Annotated

from argon2 import PasswordHasher
from argon2.exceptions import VerifyMismatchError
from pydantic import StringConstraints
from sqlalchemy import delete, select, update

from crowncount.errors import TooMany
from crowncount.service.store.database import Database
from crowncount.service.store.tables import LoginAttempt, RevisionRow, User, utc_now
from crowncount.service.telemetry.audit import Actor

Password = Annotated[str, StringConstraints(min_length=10, max_length=256)]

_HASHER = PasswordHasher()
_HASH_SEMAPHORE = threading.Semaphore(1)  # one hash takes 64 MiB and four threads, which would slow detection
_WINDOW = timedelta(minutes=15)
# The higher limit stops distributed guessing, without letting a single address lock a user out.
_MAX_ATTEMPTS_PER_PAIR, _MAX_ATTEMPTS_PER_NAME_OR_ADDRESS = 5, 50


def hash_password(password: str) -> str:
    with _HASH_SEMAPHORE:
        return _HASHER.hash(unicodedata.normalize("NFKC", password))


@cache
def _get_dummy_hash() -> str:
    """Return a hash to verify against for an unknown name, so that timing does not reveal which names exist."""
    return hash_password("")


def verify_password(database: Database, name: str, password: str, address: str) -> User | None:
    """Return the user `name` if `password` matches, even if the account is disabled. Otherwise return None.

    The attempt is recorded before the hash is verified, so concurrent guesses cannot exceed the rate limit.
    """
    with database.open_session() as session:
        session.execute(
            update(RevisionRow).values(number=RevisionRow.number)
        )  # takes the lock without invalidating snapshots
        same_name, same_address = LoginAttempt.name == name, LoginAttempt.address == address
        limits = (
            (same_name & same_address, _MAX_ATTEMPTS_PER_PAIR),
            (same_name, _MAX_ATTEMPTS_PER_NAME_OR_ADDRESS),
            (same_address, _MAX_ATTEMPTS_PER_NAME_OR_ADDRESS),
        )
        for condition, max_attempts in limits:
            recent = (
                select(LoginAttempt.time)
                .where(condition, LoginAttempt.time > utc_now() - _WINDOW)
                .order_by(LoginAttempt.time.desc())
            )
            if oldest := session.scalar(recent.offset(max_attempts - 1).limit(1)):
                wait_s = int((oldest + _WINDOW - utc_now()).total_seconds()) + 1
                detail = f"Too many wrong passwords. Try again in {wait_s // 60 + 1} minutes."
                raise TooMany(detail, wait_s)
        session.add(LoginAttempt(name=name, address=address))
        user = session.scalar(select(User).where(User.name == name, User.password_hash.is_not(None)))
    expected = (user and user.password_hash) or _get_dummy_hash()
    try:
        with _HASH_SEMAPHORE:
            _HASHER.verify(expected, unicodedata.normalize("NFKC", password))
    except VerifyMismatchError:
        is_valid = False
    else:
        is_valid = user is not None
    with database.open_session() as session:
        if is_valid:
            session.execute(delete(LoginAttempt).where(same_name, same_address))
        else:  # an unknown name is not logged, because it may be a password typed in the wrong field
            Actor(0, name if user else "", False, address).record_action(session, "password.refused")
    return user if is_valid else None
