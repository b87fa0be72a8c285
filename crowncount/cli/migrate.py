"""`crowncount migrate`."""

import typer

from crowncount.cli.serve import DataDir


def migrate(data_dir: DataDir = None) -> None:
    """Create or upgrade the tables of the store and of the job queue. `serve` and `worker` do so at startup."""
    from crowncount.service.settings import Settings
    from crowncount.service.store import migration
    from crowncount.service.tasks.queue import migrate_queue

    settings = Settings.resolve(data_dir=data_dir)
    migration.migrate_database(settings)
    migrate_queue(settings)
    typer.echo("The database is up to date.")
