"""The identity of the current caller, by which the engine and the memory for uploads are shared fairly."""

from contextvars import ContextVar

from starlette.types import Scope

# The user's id, or the client's address when authentication is off. Each request has its own context.
CALLER: ContextVar[str] = ContextVar("caller", default="")


def get_client_address(scope: Scope) -> str:
    return scope["client"][0] if scope.get("client") else ""
