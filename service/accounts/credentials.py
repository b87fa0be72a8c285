"""API keys, session cookies and setup codes. Each has 256 random bits, so a fast hash is enough to protect it."""

import hashlib
import secrets
from datetime import timedelta
from typing import Literal

from sqlalchemy import exists, select
from sqlalchemy.orm import Session

from crowncount.service.store.tables import ADMIN_KEY_USER, Credential, User, utc_now

_PREFIX = "cc_"
_SETUP_CODE_LIFETIME = timedelta(days=1)


def hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def is_well_formed(secret: str) -> bool:
    """Return whether `secret` has the prefix of an issued credential. Other secrets need no database lookup."""
    return secret.startswith(_PREFIX)


def issue_credential(
    session: Session, kind: Literal["key", "session", "setup"], user_id: int, lifetime: timedelta | None, name: str = ""
) -> tuple[Credential, str]:
    """Store a new credential and return it with its secret. Only the secret's hash is stored."""
    secret = _PREFIX + secrets.token_urlsafe(32)
    credential = Credential(kind=kind, user_id=user_id, name=name, digest=hash_secret(secret), ending=secret[-4:])
    credential.expires_at = None if lifetime is None else utc_now() + lifetime
    session.add(credential)
    session.flush()
    return credential, secret


def has_administrator(session: Session) -> bool:
    return bool(session.scalar(select(exists().where(User.role == "admin", User.id != ADMIN_KEY_USER))))


def issue_setup_code(session: Session) -> str:
    """Issue the code with which the first administrator is created."""
    return issue_credential(session, "setup", ADMIN_KEY_USER, _SETUP_CODE_LIFETIME)[1]
