"""Routes for user accounts, which administrators manage, and API keys, which each user manages."""

from datetime import datetime, timedelta
from typing import Annotated

from fastapi import Path
from pydantic import BeforeValidator, Field, StrictBool
from sqlalchemy import func, select

from crowncount.errors import Conflict, NotFound
from crowncount.service.accounts import credentials, passwords, users
from crowncount.service.accounts.grants import Grants
from crowncount.service.accounts.scopes import KeyScope
from crowncount.service.http.routes.access import (
    Admin,
    Caller,
    OwnerFilter,
    RequestModel,
    ResponseModel,
    Service,
    create_store_router,
)
from crowncount.service.queries import Id
from crowncount.service.store.tables import ADMIN_KEY_USER, Credential, Role, User, utc_now

router = create_store_router("/v1", "Accounts")
_MAX_KEYS_PER_USER = 100
_UserId = Annotated[int, Path(ge=1, lt=2**31)]


class Account(ResponseModel):
    id: int
    name: str
    role: Role
    disabled: bool
    created_at: datetime
    grants: Annotated[Grants, BeforeValidator(lambda stored: stored or {})]


class Accounts(ResponseModel):
    users: list[Account]


class NewAccount(RequestModel):
    name: users.UserName
    password: passwords.Password
    role: Role = "user"


class AccountChange(RequestModel):
    role: Role | None = None
    disabled: StrictBool | None = None
    """A disabled account cannot sign in, and its keys do not work. Its jobs are kept."""
    password: passwords.Password | None = None


class NewKey(RequestModel):
    name: Annotated[str, Field(min_length=1, max_length=100)]
    """A label that says what the key is for."""
    expires_in_days: Annotated[float | None, Field(gt=0, le=3650)] = None
    scopes: Annotated[list[KeyScope] | None, Field(min_length=1)] = None
    """Limits the key to detection, to jobs or to reading. Without scopes, it has all of its owner's rights."""


class Key(ResponseModel):
    id: str
    name: str
    owner: str
    ending: str
    scopes: list[KeyScope] | None
    created_at: datetime
    expires_at: datetime | None
    expired: bool
    """An expired key does not work, and is listed until it is revoked."""


class Keys(ResponseModel):
    keys: list[Key]


class IssuedKey(Key):
    key: str
    """The secret. It is returned only in this response."""


def _describe_key(row: Credential) -> Key:
    return Key(
        id=row.id,
        name=row.name,
        owner=row.user.name,
        ending=row.ending,
        scopes=row.scopes,  # type: ignore[arg-type]
        created_at=row.created_at,
        expires_at=row.expires_at,
        expired=row.expires_at is not None and row.expires_at < utc_now(),
    )


@router.get("/users", summary="List the accounts")
def list_accounts(_: Admin, service: Service) -> Accounts:
    with service.store.database.open_session() as session:
        rows = session.scalars(select(User).where(User.id != ADMIN_KEY_USER).order_by(User.name))
        return Accounts(users=list(map(Account.model_validate, rows)))


@router.post("/users", summary="Create an account", status_code=201)
def create_account(request_body: NewAccount, actor: Admin, service: Service) -> Account:
    password_hash = passwords.hash_password(request_body.password)
    with service.store.database.open_exclusive_session() as session:
        return Account.model_validate(
            users.create_user(session, actor, request_body.name, request_body.role, password_hash)
        )


@router.patch("/users/{user_id}", summary="Change an account")
def change_account(user_id: _UserId, request_body: AccountChange, actor: Admin, service: Service) -> Account:
    password_hash = request_body.password and passwords.hash_password(request_body.password)
    with service.store.database.open_exclusive_session() as session:
        user = users.get_user(session, user_id)
        disabled = user.disabled if request_body.disabled is None else request_body.disabled
        users.set_access(session, actor, user, request_body.role or user.role, disabled)
        if password_hash:
            users.set_password(session, actor, user, password_hash)
        return Account.model_validate(user)


@router.put("/users/{user_id}/grants", summary="Set the URL prefixes that a user's jobs may read and write")
def replace_grants(user_id: _UserId, request_body: Grants, actor: Admin, service: Service) -> Grants:
    """User 1 is the owner of CROWNCOUNT_ADMIN_KEY. Jobs that were already accepted are not affected."""
    with service.store.database.open_exclusive_session() as session:
        user = session.get_one(User, user_id) if user_id == ADMIN_KEY_USER else users.get_user(session, user_id)
        user.grants = request_body.model_dump()
        actor.record_action(session, "user.grants", user.name, request_body.model_dump_json())
    return request_body


@router.get("/grants", summary="The URL prefixes that one's own jobs may read and write")
def read_grants(actor: Caller, service: Service) -> Grants:
    with service.store.database.open_session() as session:
        return Grants(**session.get_one(User, actor.id).grants or {})


@router.get("/keys", summary="List API keys")
def list_keys(owner: OwnerFilter, service: Service) -> Keys:
    query = select(Credential).where(Credential.kind == "key").order_by(Credential.created_at.desc())
    with service.store.database.open_session() as session:
        return Keys(keys=list(map(_describe_key, session.scalars(query.filter_by(user_id=owner) if owner else query))))


@router.post("/keys", summary="Create an API key", status_code=201)
def create_key(request_body: NewKey, actor: Caller, service: Service) -> IssuedKey:
    lifetime = timedelta(days=request_body.expires_in_days) if request_body.expires_in_days else None
    with service.store.database.open_exclusive_session() as session:
        key_count = select(func.count()).where(Credential.user_id == actor.id, Credential.kind == "key")
        if session.scalars(key_count).one() >= _MAX_KEYS_PER_USER:
            raise Conflict(f"You have {_MAX_KEYS_PER_USER} keys. Revoke one first.")
        row, secret = credentials.issue_credential(session, "key", actor.id, lifetime, request_body.name)
        row.scopes = sorted(set(request_body.scopes)) if request_body.scopes else None
        actor.record_action(session, "key.create", f"{row.name} (...{row.ending})", ", ".join(row.scopes or ()))
        return IssuedKey(key=secret, **_describe_key(row).model_dump())


@router.delete("/keys/{key_id}", summary="Revoke an API key", status_code=204)
def revoke_key(key_id: Id, actor: Caller, service: Service) -> None:
    """The key stops working within 2 s for detection, and immediately for all other routes."""
    with service.store.database.open_exclusive_session() as session:
        row = session.get(Credential, key_id)
        if row is None or row.kind != "key" or not (actor.admin or row.user_id == actor.id):
            raise NotFound("There is no such key. It may have been revoked.")
        session.delete(row)
        actor.record_action(session, "key.revoke", f"{row.name} (...{row.ending})", f"Of {row.user.name}.")
