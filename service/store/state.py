"""The handles that a process needs to reach the database and the stored files."""

from crowncount.service.settings import Settings
from crowncount.service.store.database import Database
from crowncount.service.store.disk import DiskSpace
from crowncount.service.store.storage import Storage


class Store:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.database = Database(settings)
        self.files = Storage.from_settings(settings)
        self.disk = DiskSpace(settings.data_dir)
