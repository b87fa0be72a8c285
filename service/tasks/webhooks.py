"""Notifies another system that a job has ended, as https://www.standardwebhooks.com specifies.

A webhook is a row that is inserted with its job and deleted on delivery, so it survives a restart. Any worker may send
it. If a worker dies while sending, the webhook is sent again with the same `webhook-id`.
"""

import asyncio
import base64
import hmac
import logging
import secrets
import ssl
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from urllib.parse import urlsplit

import httpx
import orjson
from sqlalchemy import delete, func, select, update
from sqlalchemy.orm import Session

from crowncount.errors import BadInput, Unavailable
from crowncount.service.settings import Settings
from crowncount.service.store.database import Database
from crowncount.service.store.state import Store
from crowncount.service.store.tables import Task, Webhook, WebhookSecretRow, utc_now
from crowncount.service.telemetry.audit import Actor

log = logging.getLogger("crowncount.worker")
_RETRY_DELAYS_S = (5, 30, 300, 1800, 2 * 3600, 5 * 3600, 10 * 3600, 24 * 3600)  # after each attempt that fails
_TIMEOUT_S = 15
_MAX_CONCURRENT, _MAX_CONCURRENT_PER_USER = 256, 8  # so that one user's slow receiver delays no other user
_MAX_URL_LENGTH = 2000
_SECRET_PREFIX = "whsec_"
_GONE = 410


def check_webhook_url(settings: Settings, url: str) -> None:
    """Raise BadInput unless the operator allows the URL's host. The library that will call the URL parses it."""
    if not settings.webhook_hosts:
        raise BadInput("A `webhook` cannot be used: the operator has listed no hosts in CROWNCOUNT_WEBHOOK_HOSTS.")
    try:
        target = httpx.URL(url)
        host = target.raw_host.decode()
    except httpx.InvalidURL, UnicodeError:
        raise BadInput("The `webhook` is not a valid URL.") from None
    if target.scheme not in ("http", "https") or len(url) > _MAX_URL_LENGTH:
        raise BadInput(f"The `webhook` must be an http or https URL of at most {_MAX_URL_LENGTH:,} characters.")
    port = {"http": 80, "https": 443}[target.scheme] if target.port is None else target.port
    allowed_hosts = [urlsplit(f"//{entry.strip()}") for entry in settings.webhook_hosts.split(",")]
    if not (0 < port < 65536 and any(entry.hostname == host and entry.port in (None, port) for entry in allowed_hosts)):
        raise BadInput(
            f"The `webhook` may not call {host}:{port}. The operator must list it in CROWNCOUNT_WEBHOOK_HOSTS."
        )


def add_webhook(session: Session, task_id: str, url: str) -> None:
    session.add(Webhook(task_id=task_id, url=url))


def get_secret(database: Database, user_id: int) -> str:
    """Return the user's secret, creating it on first use. Separate secrets stop one user forging another's webhooks."""
    with database.open_session() as session:
        row = session.get(WebhookSecretRow, user_id)
    if row is None:
        with database.open_exclusive_session() as session:
            row = session.get(WebhookSecretRow, user_id) or session.merge(_generate_secret(user_id))
    return row.secret


def replace_secret(database: Database, actor: Actor) -> str:
    with database.open_exclusive_session() as session:
        actor.record_action(session, "webhook.new_secret")
        return session.merge(_generate_secret(actor.id)).secret


def _generate_secret(user_id: int) -> WebhookSecretRow:
    return WebhookSecretRow(user_id=user_id, secret=_SECRET_PREFIX + base64.b64encode(secrets.token_bytes(32)).decode())


def _build_message(task: Task) -> bytes:
    data = {
        "id": task.id,
        "name": task.name,
        "state": task.state,
        "error": task.error,
        "count": task.outcome.get("count"),
        "estimate": task.outcome.get("estimate"),  # null: the count is the model's own, unchecked
        "plausible_range": task.outcome.get("plausible_range"),
        "warnings": task.outcome.get("warnings", []),
        "outputs": task.outcome.get("outputs", []),
        "metadata": task.spec.get("metadata") or {},
    }
    return orjson.dumps({"type": f"{task.kind}.{task.state}", "timestamp": task.ended_at, "data": data})


def _build_signed_headers(secret: str, message_id: str, message: bytes) -> dict[str, str]:
    timestamp = str(int(time.time()))
    key = base64.b64decode(secret.removeprefix(_SECRET_PREFIX))
    signature = hmac.digest(key, f"{message_id}.{timestamp}.".encode() + message, "sha256")
    return {
        "content-type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }


class WebhookSender:
    def __init__(self, store: Store) -> None:
        self._database, self._settings = store.database, store.settings
        self._tls = ssl.create_default_context()
        self._threads = ThreadPoolExecutor(_MAX_CONCURRENT, "crowncount_webhook")
        self._sending: dict[Future[None], int] = {}  # with the id of each webhook's user

    def send_due_webhooks(self) -> None:
        """Start sending the due webhooks, without waiting for their responses."""
        self._sending = {future: user_id for future, user_id in self._sending.items() if not future.done()}
        sending_counts = Counter(self._sending.values())
        busy_users = [user_id for user_id, count in sending_counts.items() if count == _MAX_CONCURRENT_PER_USER]
        rank = func.row_number().over(partition_by=Task.user_id, order_by=Webhook.due_at)
        query = select(Webhook, Task.user_id).join(Task).order_by(rank).limit(_MAX_CONCURRENT - len(self._sending))
        is_due = Task.state.in_(("done", "failed", "cancelled")), Webhook.due_at <= utc_now()
        with self._database.open_session() as session:
            due = session.execute(query.where(*is_due, Task.user_id.not_in(busy_users))).all()
        for webhook, user_id in due:
            if sending_counts[user_id] < _MAX_CONCURRENT_PER_USER and self._claim_webhook(webhook):
                sending_counts[user_id] += 1
                self._sending[self._threads.submit(self._deliver_webhook, webhook)] = user_id

    def _claim_webhook(self, webhook: Webhook) -> bool:
        """Postpone the next attempt until this one must have ended. Only one of several competing workers succeeds."""
        unclaimed = update(Webhook).filter_by(task_id=webhook.task_id, due_at=webhook.due_at)
        with self._database.open_session() as session:
            claimed = session.execute(unclaimed.values(due_at=utc_now() + timedelta(seconds=2 * _TIMEOUT_S)))
            return bool(claimed.rowcount)  # type: ignore[attr-defined]

    def _deliver_webhook(self, webhook: Webhook) -> None:
        try:
            with self._database.open_session() as session:
                task = session.get(Task, webhook.task_id)
            if task and task.state != "deleted":
                self._record_attempt(webhook, task, asyncio.run(self._post_message(webhook.url, task)))
        except Unavailable:
            pass  # it is logged where it was raised, and the claim will expire
        except Exception:
            log.exception("Unexpected error", extra={"fields": {"task": webhook.task_id}})

    async def _post_message(self, url: str, task: Task) -> int | str:
        """Return the response's status code, or a description of the error. The response body is never read."""
        message = _build_message(task)
        headers = _build_signed_headers(get_secret(self._database, task.user_id), f"msg_{task.id}", message)
        try:
            check_webhook_url(self._settings, url)  # the list may have changed since the job was accepted
            async with (
                asyncio.timeout(_TIMEOUT_S),
                httpx.AsyncClient(verify=self._tls, trust_env=False, follow_redirects=False, timeout=None) as client,
                client.stream("POST", url, content=message, headers=headers) as response,
            ):
                return response.status_code
        except (BadInput, TimeoutError, httpx.HTTPError, httpx.InvalidURL) as error:
            return str(error) or type(error).__name__

    def _record_attempt(self, webhook: Webhook, task: Task, outcome: int | str) -> None:
        delivered = isinstance(outcome, int) and 200 <= outcome < 300
        is_final = delivered or outcome == _GONE or webhook.attempts == len(_RETRY_DELAYS_S)
        is_this_webhook = Webhook.task_id == task.id
        with self._database.open_session() as session:
            if is_final:
                session.execute(delete(Webhook).where(is_this_webhook))
                action = "webhook.delivered" if delivered else "webhook.failed"
                Actor(task.user_id, task.user.name, False).record_action(session, action, task.id, str(outcome))
            else:
                due_at = utc_now() + timedelta(seconds=_RETRY_DELAYS_S[webhook.attempts])
                session.execute(
                    update(Webhook).where(is_this_webhook).values(attempts=webhook.attempts + 1, due_at=due_at)
                )
        if not delivered:
            log.warning("A webhook failed: %s", outcome, extra={"fields": {"task": task.id, "retried": not is_final}})
