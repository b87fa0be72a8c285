"""The database: SQLite in the data directory, or MySQL, MariaDB or PostgreSQL by URL."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prometheus_client import Counter
from sqlalchemy import URL, create_engine, event, exc, make_url, update
from sqlalchemy.orm import Session

from crowncount.errors import BadInput, Unavailable
from crowncount.service.settings import Settings
from crowncount.service.store.disk import DiskSpace
from crowncount.service.store.tables import RevisionRow

log = logging.getLogger("crowncount.store")
_FAILURES = Counter("crowncount_database_failures", "Transactions that the database did not carry out")
_TIMEOUT_S, _STATEMENT_TIMEOUT_S = 5, 60
_DRIVERS = {
    "sqlite": "sqlite",
    "postgres": "postgresql+psycopg",
    "postgresql": "postgresql+psycopg",
    "mysql": "mysql+pymysql",
    "mariadb": "mysql+pymysql",
}
# Under MySQL's default isolation, a transaction would not see what was committed while it waited for a lock.
_ENGINE_OPTIONS: dict[str, dict[str, Any]] = {
    "sqlite": {"connect_args": {"timeout": 2 * _TIMEOUT_S}},
    "postgresql": {"connect_args": {"connect_timeout": _TIMEOUT_S, "tcp_user_timeout": 2000 * _TIMEOUT_S}},
    "mysql": {
        "connect_args": {
            "connect_timeout": _TIMEOUT_S,
            "read_timeout": _STATEMENT_TIMEOUT_S,
            "write_timeout": _STATEMENT_TIMEOUT_S,
        },
        "isolation_level": "READ COMMITTED",
    },
}


def parse_url(text: str, setting: str) -> URL:
    """Parse a database URL, or raise BadInput with a message that omits the URL, since it contains a password."""
    try:
        url = make_url(text.strip())
        url = url.set(drivername=_DRIVERS[url.get_backend_name()])
    except exc.ArgumentError, KeyError, ValueError:
        url = None
    if url is None or url.database in (None, "", ":memory:"):
        raise BadInput(
            f"{setting} must be sqlite:///FILE, or postgresql:// or mysql:// and USER:PASSWORD@HOST/DATABASE."
        )
    return url


def get_database_url(settings: Settings) -> URL:
    if settings.database_url:
        return parse_url(settings.database_url.get_secret_value(), "CROWNCOUNT_DATABASE_URL")
    return URL.create("sqlite", database=str(settings.data_dir.absolute() / "crowncount.db"))


def get_queue_url(settings: Settings) -> URL:
    """Return the URL of the database that holds the job queue. DBOS supports only SQLite and PostgreSQL."""
    if settings.queue_url:
        url = parse_url(settings.queue_url.get_secret_value(), "CROWNCOUNT_QUEUE_URL")
        if url.get_backend_name() != "postgresql":
            raise BadInput(
                "CROWNCOUNT_QUEUE_URL must be a postgresql:// URL. Leave it unset for a queue on this machine."
            )
        return url
    if (url := get_database_url(settings)).get_backend_name() == "postgresql":
        return url
    return URL.create("sqlite", database=str(settings.data_dir.absolute() / "queue.db"))


class Database:
    def __init__(self, settings: Settings) -> None:
        url = get_database_url(settings)
        self._disk = DiskSpace(settings.data_dir)
        self.engine = create_engine(
            url,
            pool_size=2,
            max_overflow=6,
            pool_timeout=_TIMEOUT_S,
            pool_pre_ping=True,
            hide_parameters=True,
            **_ENGINE_OPTIONS[url.get_backend_name()],
        )
        if self.engine.name == "sqlite":
            event.listen(self.engine, "connect", lambda connection, _: connection.execute("PRAGMA foreign_keys=ON"))

    @contextmanager
    def open_session(self) -> Iterator[Session]:
        """Run one transaction, whose rows stay readable after it. Raises Unavailable if the database fails."""
        try:
            with Session(self.engine, expire_on_commit=False) as open_session, open_session.begin():
                yield open_session
        except (exc.OperationalError, exc.InterfaceError, exc.TimeoutError) as error:
            _FAILURES.inc()
            log.warning("The database failed: %s", getattr(error, "orig", error))
            raise Unavailable("The database cannot be reached, or is full. The service's log says more.", 5) from error

    @contextmanager
    def open_exclusive_session(self) -> Iterator[Session]:
        """Run a transaction on accounts or models. It excludes others, and invalidates every process's cache."""
        self._disk.release_reserve()  # signing in and deleting a model must work on a full disk
        with self.open_session() as open_session:
            open_session.execute(update(RevisionRow).values(number=RevisionRow.number + 1))
            yield open_session
