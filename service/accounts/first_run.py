"""How the operator of a service that has no administrator yet gets access."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from crowncount.files import replace_atomically
from crowncount.service.accounts import credentials
from crowncount.service.settings import Settings
from crowncount.service.store.database import Database
from crowncount.service.store.tables import ADMIN_KEY_USER, Credential


def prepare_first_run(database: Database, settings: Settings, url: str) -> list[str]:
    """Issue the first credentials if there is no administrator, and return the messages to log for the operator."""
    with database.open_exclusive_session() as session:
        if credentials.has_administrator(session):
            return []
        if settings.admin_key:  # the operator has a way in, so none is given to whoever reads the log
            return [f"To create the first administrator, open {url}/ and give the admin key"]
        messages = [f"To create the first administrator, open {url}/#/setup/{credentials.issue_setup_code(session)}"]
        if not settings.no_auth:
            header = f"Authorization: Bearer {_get_or_issue_key(session, settings)}"
            messages.append(f"To detect, run: curl -H '{header}' --data-binary @photo.jpg {url}/v1/detect")
        return messages


def _get_or_issue_key(session: Session, settings: Settings) -> str:
    """Return a key that can only detect. It is kept in the data directory, so that each start prints the same one."""
    path = settings.data_dir / "first-run.key"
    secret = path.read_text(errors="replace").strip() if path.exists() else ""
    if not session.scalar(select(Credential).filter_by(kind="key", digest=credentials.hash_secret(secret))):
        credential, secret = credentials.issue_credential(session, "key", ADMIN_KEY_USER, None, "First run")
        credential.scopes = ["detect"]
        with replace_atomically(path) as draft:
            draft.touch(0o600)
            draft.write_text(secret)
    return secret
