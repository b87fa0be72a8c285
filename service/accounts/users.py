"""Creating and changing accounts."""

import unicodedata
from typing import Annotated

from pydantic import AfterValidator, StringConstraints
from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from crowncount.errors import Conflict, NotFound
from crowncount.service.store.tables import ADMIN_KEY_USER, Credential, LoginAttempt, Role, User
from crowncount.service.telemetry.audit import Actor


def _normalize_user_name(name: str) -> str:
    """Normalize a user name so that names that differ only in case are equal."""
    return unicodedata.normalize("NFKC", name).lower()[:100]


UserName = Annotated[
    str, StringConstraints(strip_whitespace=True, pattern=r"^\w[\w .@+'-]{0,63}$"), AfterValidator(_normalize_user_name)
]


def create_user(session: Session, actor: Actor, name: str, role: Role, password_hash: str) -> User:
    """Add an account. Like every write in this module, it must run in an exclusive session."""
    if session.scalar(select(User).where(User.name == name)):
        raise Conflict(f"The name '{name}' is taken. Choose another.")
    session.add(user := User(name=name, role=role, password_hash=password_hash))
    session.execute(delete(LoginAttempt).where(LoginAttempt.name == name))
    if role == "admin":
        session.execute(delete(Credential).where(Credential.kind == "setup"))
    session.flush()
    actor.record_action(session, "user.create", name, f"As {role}.")
    return user


def get_user(session: Session, user_id: int) -> User:
    if user_id == ADMIN_KEY_USER or (user := session.get(User, user_id)) is None:
        raise NotFound("There is no such account.")
    return user


def set_password(session: Session, actor: Actor, user: User, password_hash: str) -> None:
    """Replace the password, and delete every session of the account except the actor's current one."""
    user.password_hash = password_hash
    other_sessions = Credential.user_id == user.id, Credential.kind == "session", Credential.id != (actor.session or "")
    session.execute(delete(Credential).where(*other_sessions))
    session.execute(delete(LoginAttempt).where(LoginAttempt.name == user.name))
    actor.record_action(session, "user.password", user.name)


def set_access(session: Session, actor: Actor, user: User, role: Role, disabled: bool) -> None:
    if (user.role, user.disabled) == (role, disabled):
        return
    other_admin_count = select(func.count()).where(
        User.role == "admin", ~User.disabled, User.id.not_in((ADMIN_KEY_USER, user.id))
    )
    if user.role == "admin" and not user.disabled and not session.scalar(other_admin_count):
        raise Conflict(f"{user.name} is the only administrator. Make another first.")
    user.role, user.disabled = role, disabled
    if disabled:
        session.execute(delete(Credential).where(Credential.user_id == user.id, Credential.kind == "session"))
    else:
        session.execute(delete(LoginAttempt).where(LoginAttempt.name == user.name))
    actor.record_action(session, "user.change", user.name, f"Now {role}, {'disabled' if disabled else 'enabled'}.")
