"""Webhooks, sent only to a receiver of the tests' own on loopback."""

import socket
from concurrent.futures import wait

import pytest
import standardwebhooks
from sqlalchemy import select, update

from crowncount.errors import BadInput
from crowncount.service.settings import Settings
from crowncount.service.store.state import Store
from crowncount.service.store.tables import ADMIN_KEY_USER, EventRow, Task, User, Webhook, utc_now
from crowncount.service.tasks import webhooks
from tests.support.images import encode_image
from tests.support.models import draw_markers, make_lattice
from tests.support.server import wait_until

TILE = encode_image(draw_markers((640, 640), make_lattice(3)))


def add_job(store, url, state="done"):
    with store.database.open_session() as session:
        session.add(Task(id="job", kind="job", name="flight", user_id=ADMIN_KEY_USER, state=state, ended_at=utc_now()))
        session.flush()
        webhooks.add_webhook(session, "job", url)


def restart_and_send(store, skip_delay=False):
    """Send with a new sender, which has only the stored state. `skip_delay` makes the next attempt due now."""
    if skip_delay:
        with store.database.open_session() as session:
            session.execute(update(Webhook).values(due_at=utc_now()))
    sender = webhooks.WebhookSender(store)
    sender.send_due_webhooks()
    wait(sender._sending)


def list_logged_actions(store):
    with store.database.open_session() as session:
        return list(session.scalars(select(EventRow.action)))


def test_webhook_is_signed_with_job_owners_secret(admin, stored_markers, receiver):
    user = admin.create_user()
    old = user.request_json("GET", "/v1/webhooks/secret")["secret"]
    secret = user.request_json("POST", "/v1/webhooks/secret")["secret"]
    job = user.run_job(TILE, model=stored_markers, webhook=receiver.url)
    (message,) = wait_until(lambda: receiver.received)
    payload = standardwebhooks.Webhook(secret).verify(message.body, message.headers)
    assert (payload["type"], payload["data"]["id"], payload["data"]["count"]) == ("job.done", job["id"], 3)
    for other in old, admin.request_json("GET", "/v1/webhooks/secret")["secret"]:
        with pytest.raises(standardwebhooks.WebhookVerificationError):
            standardwebhooks.Webhook(other).verify(message.body, message.headers)


def test_webhook_is_retried_across_restarts_and_follows_no_redirect(store, receiver):
    receiver.statuses = [500, 307]
    add_job(store, receiver.url, "failed")
    restart_and_send(store)
    restart_and_send(store)
    assert len(receiver.received) == 1, "the second attempt is not due yet"
    for _ in range(3):
        restart_and_send(store, skip_delay=True)
    assert [(item.path, item.headers["webhook-id"]) for item in receiver.received] == [("/hook", "msg_job")] * 3
    assert b'"job.failed"' in receiver.received[-1].body
    assert list_logged_actions(store) == ["webhook.delivered"]


@pytest.mark.parametrize(("status", "attempts"), [(503, 9), (410, 1)])
def test_delivery_stops_after_last_retry_or_410(store, receiver, status, attempts):
    receiver.statuses = [status] * 20
    add_job(store, receiver.url)
    for _ in range(attempts + 1):
        restart_and_send(store, skip_delay=True)
    assert (len(receiver.received), list_logged_actions(store)) == (attempts, ["webhook.failed"])


@pytest.mark.parametrize("state", ["running", "deleted"])
def test_nothing_is_sent_for_unfinished_or_deleted_job(store, receiver, state):
    add_job(store, receiver.url, state)
    restart_and_send(store)
    assert not receiver.received


def test_host_removed_from_allowlist_is_not_called(store, receiver):
    add_job(store, receiver.url)
    restart_and_send(Store(store.settings.model_copy(update={"webhook_hosts": "127.0.0.1:1"})))
    assert not receiver.received


def test_only_one_worker_claims_an_attempt(store, receiver):
    add_job(store, receiver.url)
    with store.database.open_session() as session:
        seen_by_both = session.get(Webhook, "job")
    assert [webhooks.WebhookSender(store)._claim_webhook(seen_by_both) for _ in range(2)] == [True, False]


@pytest.mark.parametrize(
    ("hosts", "url", "allowed"),
    [
        (None, "https://hooks.example/", False),
        ("Hooks.example, [::1]:8080", "https://HOOKS.example:8443/a?b", True),
        ("hooks.example, [::1]:8080", "http://[::1]:8080/", True),
        ("hooks.example:443", "https://hooks.example/", True),
        ("hooks.example:443", "http://hooks.example/", False),
        ("hooks.example", "https://hooks.example.other.example/", False),
        ("hooks.example", "https://hooks.example@other.example/", False),
        ("hooks.example", "https://hooks.example:99999/", False),
        ("hooks.example", "ftp://hooks.example/", False),
        ("hooks.example", "https://hooks.example/\n", False),
        ("hooks.example", "hooks.example", False),
    ],
)
def test_only_listed_hosts_are_accepted(hosts, url, allowed):
    """This only parses: nothing is sent."""
    if allowed:
        assert webhooks.check_webhook_url(Settings(webhook_hosts=hosts), url) is None
    else:
        with pytest.raises(BadInput, match="`webhook`"):
            webhooks.check_webhook_url(Settings(webhook_hosts=hosts), url)


@pytest.mark.parametrize("hosts", ["https://hooks.example", "*.example", "hooks.example:99999", "a.example,,"])
def test_invalid_host_list_prevents_startup(hosts):
    with pytest.raises(BadInput, match="CROWNCOUNT_WEBHOOK_HOSTS"):
        Settings.resolve(webhook_hosts=hosts)


def test_slow_receiver_does_not_delay_another_users_webhook(store, receiver):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive:
        with store.database.open_session() as session:
            session.add(User(id=2, name="busy", role="user"))
            session.flush()
            for job_id in map(str, range(48)):
                session.add(Task(id=job_id, kind="job", name="", user_id=2, state="done", ended_at=utc_now()))
                session.flush()
                webhooks.add_webhook(session, job_id, f"http://127.0.0.1:{unresponsive.getsockname()[1]}/")
        sender = webhooks.WebhookSender(store)
        sender.send_due_webhooks()
        add_job(store, receiver.url)
        sender.send_due_webhooks()
        wait_until(lambda: receiver.received)
        assert not any(future.done() for future, user_id in sender._sending.items() if user_id == 2)
    wait(sender._sending)
