"""Authentication of requests by API key or session cookie, and the check of a key's scopes."""

import hmac
import math
import time

from fastapi import HTTPException, Request

from crowncount.errors import Unavailable
from crowncount.service.accounts.credentials import hash_secret, is_well_formed
from crowncount.service.accounts.scopes import is_in_scope
from crowncount.service.caller import CALLER, get_client_address
from crowncount.service.models.snapshot import CachedCredential, CachedState, StateCache
from crowncount.service.settings import Settings
from crowncount.service.store.tables import ADMIN_KEY_USER
from crowncount.service.telemetry.audit import Actor

SESSION_COOKIE, CSRF_HEADER = "crowncount_session", "X-CSRF-Token"
_ADMIN_CREDENTIAL = CachedCredential(Actor(ADMIN_KEY_USER, "admin-key", admin=True), math.inf)


def derive_csrf_token(cookie: str) -> str:
    """Another site can make a browser send the cookie, but cannot read it, and so cannot compute this token."""
    return hash_secret(f"csrf:{cookie}")


def _create_401(detail: str) -> HTTPException:
    return HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


class Authenticator:
    def __init__(self, settings: Settings, snapshot: StateCache) -> None:
        self._snapshot, self._grace_s, self._no_auth = snapshot, settings.outage_grace_s, settings.no_auth
        key = settings.admin_key and settings.admin_key.get_secret_value().strip()
        self._admin_digest = key and hash_secret(key.encode().decode("latin-1"))  # headers are decoded as Latin-1

    def is_admin_key(self, digest: str) -> bool:
        return bool(self._admin_digest and hmac.compare_digest(digest, self._admin_digest))

    async def authorize_detection(self, request: Request) -> None:
        """Authenticate a request for detection or the model list against the cached credentials."""
        if self._no_auth:
            request.scope["actor"] = ""
            CALLER.set(get_client_address(request.scope))
        else:
            request.scope["actor"] = (await self._identify_actor(request)).name

    async def authenticate_request(self, request: Request) -> Actor:
        """Authenticate a request for stored data against the database's current credentials."""
        await self._identify_actor(request)  # a request without a credential is rejected before any query
        await self._snapshot.refresh_state()
        return (await self._identify_actor(request))._replace(address=get_client_address(request.scope))

    def _get_recent_state(self) -> CachedState:
        if self._snapshot.state is None or time.monotonic() - self._snapshot.read_at > self._grace_s:
            raise Unavailable("The database has been unreachable for too long for cached keys to be trusted.", 5)
        return self._snapshot.state

    async def _identify_actor(self, request: Request) -> Actor:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        is_key = scheme.lower() == "bearer"
        if not (secret := key.strip() if is_key else request.cookies.get(SESSION_COOKIE)):
            raise _create_401(
                "Sign in, or send an API key as the header 'Authorization: Bearer KEY'. A new service prints a key "
                "when it starts. More are created in the console, or set with CROWNCOUNT_ADMIN_KEY."
            )
        credential = await self._find_credential(secret, is_key)
        if credential is None or credential.expires_at < time.time():
            raise _create_401("The API key is not valid." if is_key else "Your sign-in has ended. Sign in again.")
        if not is_key:
            _check_csrf_token(request, secret)
        if credential.scopes is not None and not is_in_scope(credential.scopes, request.method, request.scope["path"]):
            raise HTTPException(
                403, f"The API key's scopes ({', '.join(credential.scopes)}) do not allow this request."
            )
        CALLER.set(str(credential.actor.id))
        return credential.actor

    async def _find_credential(self, secret: str, is_key: bool) -> CachedCredential | None:
        digest = hash_secret(secret)
        if is_key and self.is_admin_key(digest):
            return _ADMIN_CREDENTIAL
        if not is_well_formed(secret):
            return None
        state = self._get_recent_state()
        if digest not in (state.keys if is_key else state.sessions):
            state = await self._snapshot.refresh_state()  # another process may have just issued it
        return (state.keys if is_key else state.sessions).get(digest)


def _check_csrf_token(request: Request, cookie: str) -> None:
    """Reads are checked too if they send the header, so that a tab never reads with another tab's later sign-in."""
    if request.method in ("GET", "HEAD") and CSRF_HEADER not in request.headers:
        return
    if not hmac.compare_digest(request.headers.get(CSRF_HEADER, "").encode(), derive_csrf_token(cookie).encode()):
        raise HTTPException(403, f"The header {CSRF_HEADER} is missing or wrong. Reload the page.")
