"""The first administrator, signing in and out, and changing one's password."""

from datetime import timedelta
from typing import Annotated

from fastapi import Depends, HTTPException, Request, Response
from pydantic import Field
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from crowncount.service.accounts import credentials, passwords, users
from crowncount.service.caller import get_client_address
from crowncount.service.http.auth import SESSION_COOKIE, derive_csrf_token
from crowncount.service.http.context import get_context
from crowncount.service.http.routes.access import Caller, RequestModel, ResponseModel, Service, create_store_router
from crowncount.service.store.tables import Credential, Role, User, utc_now
from crowncount.service.telemetry.audit import Actor

router = create_store_router("/v1", "Accounts")
_MAX_SESSIONS_PER_USER = 20
_UserSecret = Annotated[str, Field(max_length=256)]


class SetupState(ResponseModel):
    needed: bool
    """Whether no administrator account exists yet."""


class FirstAdministrator(RequestModel):
    code: _UserSecret
    """The setup code from the service's log, or CROWNCOUNT_ADMIN_KEY."""
    name: users.UserName
    password: passwords.Password


class SignIn(RequestModel):
    name: users.UserName
    password: _UserSecret


class NewPassword(RequestModel):
    current: _UserSecret
    new: passwords.Password


class SignedIn(ResponseModel):
    name: str
    role: Role
    csrf_token: str | None
    """With a cookie, send it as X-CSRF-Token on every request but GET."""


async def _require_same_origin(request: Request) -> None:
    """Reject cross-site requests. No CSRF token exists before sign-in, so this check prevents login CSRF."""
    if request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
        raise HTTPException(403, "Sign in from the console's own page.")


def _start_session(session: Session, request: Request, response: Response, user: User) -> SignedIn:
    lifetime = timedelta(hours=get_context(request).settings.session_hours)
    user_sessions = select(Credential).where(Credential.user_id == user.id, Credential.kind == "session")
    for old in session.scalars(user_sessions.order_by(Credential.created_at.desc())).all()[
        _MAX_SESSIONS_PER_USER - 1 :
    ]:
        session.delete(old)
    _, secret = credentials.issue_credential(session, "session", user.id, lifetime)
    Actor(user.id, user.name, False, get_client_address(request.scope)).record_action(session, "sign_in")
    # The Origin header reveals HTTPS even if the proxy sends no X-Forwarded-Proto.
    secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
    response.set_cookie(
        SESSION_COOKIE, secret, int(lifetime.total_seconds()), secure=secure, httponly=True, samesite="strict"
    )
    return SignedIn(name=user.name, role=user.role, csrf_token=derive_csrf_token(secret))


@router.get("/setup", summary="Whether the first administrator is yet to be created")
def read_setup(service: Service) -> SetupState:
    with service.store.database.open_session() as session:
        return SetupState(needed=not credentials.has_administrator(session))


@router.post(
    "/setup",
    summary="Create the first administrator, and sign in",
    name="set_up",
    status_code=201,
    dependencies=[Depends(_require_same_origin)],
)
def create_first_administrator(
    request_body: FirstAdministrator, service: Service, request: Request, response: Response
) -> SignedIn:
    def check_setup_code(session: Session) -> None:
        if credentials.has_administrator(session):
            raise HTTPException(409, "An administrator exists already. Sign in.")
        digest = credentials.hash_secret(request_body.code.strip())
        conditions = Credential.kind == "setup", Credential.digest == digest, Credential.expires_at > utc_now()
        if not (service.authenticator.is_admin_key(digest) or session.scalar(select(Credential).where(*conditions))):
            raise HTTPException(403, "The set-up code is wrong, or over a day old. Each start prints a new one.")

    with service.store.database.open_session() as session:
        check_setup_code(session)  # checked before the expensive hash, and again under the lock
    password_hash, actor = (
        passwords.hash_password(request_body.password),
        Actor(0, request_body.name, True, get_client_address(request.scope)),
    )
    with service.store.database.open_exclusive_session() as session:
        check_setup_code(session)
        return _start_session(
            session, request, response, users.create_user(session, actor, request_body.name, "admin", password_hash)
        )


@router.post("/session", summary="Sign in", dependencies=[Depends(_require_same_origin)])
def sign_in(request_body: SignIn, service: Service, request: Request, response: Response) -> SignedIn:
    database, address = service.store.database, get_client_address(request.scope)
    user = passwords.verify_password(database, request_body.name, request_body.password, address)
    if user and user.disabled:
        with database.open_session() as session:
            Actor(user.id, user.name, False, address).record_action(
                session, "sign_in.refused", detail="The account is disabled."
            )
        raise HTTPException(403, "This account is disabled. An administrator can enable it.")
    if user:
        with database.open_exclusive_session() as session:
            if session.get_one(User, user.id).password_hash == user.password_hash:  # unless it was just reset
                return _start_session(session, request, response, user)
    raise HTTPException(401, "The name or the password is wrong.")


@router.get("/session", summary="Identify the caller")
async def read_session(actor: Caller, request: Request) -> SignedIn:
    token = derive_csrf_token(request.cookies[SESSION_COOKIE]) if actor.session else None
    return SignedIn(name=actor.name, role="admin" if actor.admin else "user", csrf_token=token)


@router.delete("/session", summary="Sign out", status_code=204)
def sign_out(actor: Caller, service: Service, response: Response) -> None:
    if actor.session:
        with service.store.database.open_exclusive_session() as session:
            session.execute(delete(Credential).where(Credential.id == actor.session))
            actor.record_action(session, "sign_out")
    response.delete_cookie(SESSION_COOKIE, httponly=True, samesite="strict")


@router.put("/session/password", summary="Change one's own password", status_code=204)
def change_password(request_body: NewPassword, actor: Caller, service: Service) -> None:
    """The user's other sessions are ended. API keys remain valid."""
    if not passwords.verify_password(service.store.database, actor.name, request_body.current, actor.address):
        raise HTTPException(422, "The current password is wrong.")
    password_hash = passwords.hash_password(request_body.new)
    with service.store.database.open_exclusive_session() as session:
        users.set_password(session, actor, users.get_user(session, actor.id), password_hash)
