"""The scopes that restrict an API key to some of its owner's rights."""

import re
from collections.abc import Collection
from typing import Literal

KeyScope = Literal["detect", "jobs", "read"]

# Each pattern matches "METHOD PATH". No scope allows creating keys, and `read` excludes the webhook secret.
_ANY_SCOPE = re.compile(r"GET /v1/(models|session)")
_REQUESTS_BY_SCOPE = {
    "detect": re.compile(r"\w+ (/v1/detect|/v2/.*)"),
    "jobs": re.compile(r"\w+ /v1/(jobs|uploads|adaptations|classifications|capacity|grants|webhooks)(/.*)?"),
    "read": re.compile(r"(GET|HEAD) (?!/v1/webhooks/).*"),
}


def is_in_scope(scopes: Collection[str], method: str, path: str) -> bool:
    request = f"{method} {path}"
    return any(_REQUESTS_BY_SCOPE[scope].fullmatch(request) for scope in scopes) or bool(_ANY_SCOPE.fullmatch(request))
