"""`crowncount administrator`."""

from typing import Annotated

import typer

from crowncount.cli.serve import DataDir
from crowncount.cli.terminal import escape_control_characters, stdout_console
from crowncount.errors import BadInput


def administrator(
    name: Annotated[str, typer.Argument(help="A new or an existing account.")], data_dir: DataDir = None
) -> None:
    """Make an account an administrator and set its password. Use it to recover from a lost password."""
    from pydantic import TypeAdapter, ValidationError
    from sqlalchemy import select

    from crowncount.service.accounts import passwords, users
    from crowncount.service.settings import Settings
    from crowncount.service.store.database import Database
    from crowncount.service.store.migration import migrate_database
    from crowncount.service.store.tables import ADMIN_KEY_USER, User
    from crowncount.service.telemetry.audit import Actor

    settings = Settings.resolve(data_dir=data_dir)
    migrate_database(settings, allowed=settings.migrate_on_start)
    password = typer.prompt("New password", hide_input=True, confirmation_prompt=True)
    try:
        name, password = TypeAdapter(tuple[users.UserName, passwords.Password]).validate_python((name, password))
    except ValidationError as error:
        first_error = error.errors()[0]
        raise BadInput(
            f"The {'name' if first_error['loc'] == (0,) else 'password'} is not valid: {first_error['msg']}."
        ) from None
    actor, password_hash = Actor(0, "command line", admin=True), passwords.hash_password(password)
    with Database(settings).open_exclusive_session() as session:
        if (user := session.scalar(select(User).where(User.name == name))) is None:
            users.create_user(session, actor, name, "admin", password_hash)
        elif user.id == ADMIN_KEY_USER:
            raise BadInput(f"The name {name} is reserved for CROWNCOUNT_ADMIN_KEY. Choose another.")
        else:
            users.set_access(session, actor, user, "admin", disabled=False)
            users.set_password(session, actor, user, password_hash)
    stdout_console.print(escape_control_characters(f"{name} can now sign in as an administrator."))
