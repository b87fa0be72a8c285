"""A file from a request body, written to a scratch directory as it arrives."""

import dataclasses
import hashlib
from pathlib import Path


@dataclasses.dataclass
class SpooledFile:
    field: str
    name: str | None  # the client's file name, used only for display
    path: Path
    size: int = 0
    digest: hashlib._Hash = dataclasses.field(default_factory=hashlib.sha256)

    def append(self, content: bytes | bytearray) -> None:
        with self.path.open("ab") as file:
            file.write(content)
        self.size += len(content)
        self.digest.update(content)
