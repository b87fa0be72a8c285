"""The URL prefixes under which a user's jobs may read their sources and write their outputs.

Jobs reach a URL with the service's own credentials and network access, so nothing is allowed until an administrator
grants it. A URL is compared as text, and is rejected if a client or a server could resolve it to another path.
"""

import re
from typing import Annotated
from urllib.parse import unquote

from pydantic import AfterValidator, BaseModel, Field

from crowncount.service.errors import NotGranted
from crowncount.service.store.state import Store
from crowncount.service.store.tables import User
from crowncount.service.telemetry.audit import Actor

_URL = re.compile(r"(s3|https?)://([\w.-]+(?::\d+)?|\[[0-9a-f:]+\](?::\d+)?)(/[^\x00-\x1f\x7f]*)?", re.I | re.ASCII)


def _normalize_url(url: str) -> str | None:
    """Return the URL without its query and with a lower-case host, or None if it is malformed or ambiguous."""
    if not (match := _URL.fullmatch(url)):
        return None
    scheme, host, path = match[1].lower(), match[2].lower(), match[3] or "/"
    if scheme != "s3":  # an S3 key is literal text
        path = unquote(re.split(r"[?#]", path)[0])
        # Some servers decode twice, treat a backslash as a slash, or drop what follows a semicolon.
        if re.search(r"%(2[5ef]|5c)|\\|/\.+;|[\x00-\x1f]", path, re.I):
            return None
    if "//" in path or {".", ".."} & set(path.split("/")):
        return None
    return f"{scheme}://{host}{path}"


def _validate_prefix(prefix: str) -> str:
    normalized = _normalize_url(prefix.strip())
    if normalized is None or re.search(r"[?#*]", prefix):
        raise ValueError("a prefix must look like s3://BUCKET/PATH/ or https://HOST/PATH/, without wildcards")
    return normalized.removesuffix("/") + "/"


def _validate_write_prefix(prefix: str) -> str:
    if not prefix.startswith("s3://"):
        raise ValueError("results can be written only to s3:// prefixes")
    return prefix


_Prefix = Annotated[str, Field(max_length=1000), AfterValidator(_validate_prefix)]


class Grants(BaseModel, extra="forbid", use_attribute_docstrings=True):
    read: Annotated[list[_Prefix], Field(max_length=100)] = []
    """The prefixes that may hold a job's `source`, `plots` and `heights`."""
    write: Annotated[list[Annotated[_Prefix, AfterValidator(_validate_write_prefix)]], Field(max_length=100)] = []
    """The prefixes that may hold a job's `output`."""


def check_read_grant(store: Store, actor: Actor, url: str, parameter: str = "source") -> None:
    """Raise NotGranted unless `actor` may read the file at `url`."""
    _check_grant(store, actor, "read", url, parameter)


def check_write_grant(store: Store, actor: Actor, url: str, parameter: str = "output") -> None:
    """Raise NotGranted unless `actor` may write under the prefix `url`."""
    _check_grant(store, actor, "write", url.removesuffix("/") + "/", parameter)


def _check_grant(store: Store, actor: Actor, access: str, url: str, parameter: str) -> None:
    with store.database.open_session() as session:
        prefixes = (session.get_one(User, actor.id).grants or {}).get(access, [])
    normalized = _normalize_url(url) or ""
    if not normalized.startswith(tuple(prefixes)):
        raise NotGranted(
            f"`{parameter}` is not under a prefix that you may {access}. Yours are: {', '.join(prefixes) or 'none'}. "
            f"An administrator grants them with PUT /v1/users/{actor.id}/grants.",
            parameter=parameter,
        )
    settings = store.settings
    if settings.s3_bucket and normalized.startswith(
        f"s3://{settings.s3_bucket.lower()}/{settings.s3_prefix.strip('/')}/"
    ):
        raise NotGranted(
            f"`{parameter}` is under the service's own prefix, which no grant covers.", parameter=parameter
        )
