"""Upgrades the database schema, under a lock so that only one process does so."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from filelock import FileLock
from sqlalchemy import Connection, NullPool, create_engine, exc

from crowncount.errors import CrowncountError
from crowncount.service.settings import Settings
from crowncount.service.store.database import get_database_url

# Both servers free the lock when its connection closes.
_LOCKS = {"postgresql": "SELECT pg_advisory_lock(7263109)", "mysql": "SELECT GET_LOCK('crowncount', 86400)"}
_CONNECT_TIMEOUT_S = 10


def migrate_database(settings: Settings, allowed: bool = True, target: str = "head") -> None:
    """Create the tables or upgrade them to revision `target`. Unless `allowed`, only check them."""
    config = Config()
    config.set_main_option("script_location", "crowncount.service.store:migrations")
    revisions = [script.revision for script in ScriptDirectory.from_config(config).walk_revisions()]
    with _open_locked_connection(settings) as connection:
        current = MigrationContext.configure(connection).get_current_revision()
        if current and current not in revisions:
            raise CrowncountError("The database was upgraded by a later release. Run that one, or restore a backup.")
        if current != revisions[0]:
            if not allowed:
                raise CrowncountError("The database's tables are missing or out of date. Run `crowncount migrate`.")
            config.attributes.update(connection=connection, settings=settings)
            command.upgrade(config, target)
        connection.commit()


@contextmanager
def _open_locked_connection(settings: Settings) -> Iterator[Connection]:
    url = get_database_url(settings)
    lock = _LOCKS.get(url.get_backend_name())
    engine = create_engine(
        url, poolclass=NullPool, connect_args={"connect_timeout": _CONNECT_TIMEOUT_S} if lock else {}
    )
    try:
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        if lock:
            with engine.connect() as connection:
                connection.exec_driver_sql(lock)
                yield connection
        else:
            file = Path(str(url.database))
            with FileLock(f"{file}.lock"), engine.connect() as connection:
                file.chmod(file.stat().st_mode & 0o770)  # it holds password hashes
                connection.exec_driver_sql("PRAGMA journal_mode=WAL")  # readers then never wait for a writer
                connection.exec_driver_sql("BEGIN IMMEDIATE")  # makes the upgrade atomic
                yield connection
    except exc.DBAPIError as error:
        raise CrowncountError(f"The database {url.set(query={})} cannot be used: {error.orig}") from error
    except OSError as error:
        raise CrowncountError(f"Cannot write {error.filename}: {error.strerror}.") from error
