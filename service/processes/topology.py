"""What the supervisor tells each process that it starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from crowncount.engines.hardware import Gpu, count_usable_cores, list_devices
from crowncount.engines.model import Model
from crowncount.service.settings import Settings


@dataclass(frozen=True)
class Topology:
    settings: Settings
    models: tuple[Model, ...]  # from the command line, or else the bundled one
    gpus: tuple[Gpu, ...]
    run_directory: Path  # private to this run: sockets, metrics and temporary files
    pinned: bool = True  # whether `models` were given, and so come before a promoted model

    @property
    def devices(self) -> Sequence[Gpu | None]:
        return list_devices(self.gpus)

    @property
    def http_process_count(self) -> int:
        """The number of HTTP processes. Parsing and merging can hold a GPU back, but are a small part on a CPU."""
        if self.settings.workers:
            return self.settings.workers
        if self.gpus:
            return max(2, min(count_usable_cores() * 2 // 3, 12 * len(self.gpus)))
        return max(2, count_usable_cores() // 16)

    def get_engine_socket_path(self, gpu: Gpu | None) -> Path:
        return self.run_directory / f"engine-{gpu.index if gpu else 'cpu'}"
