"""The `crowncount` command, patched so that engine builds block while the file at $BUILDING exists."""

import os
import time
from pathlib import Path

from crowncount.cli import main
from crowncount.engines.cpu import CpuRuntime

original_load = CpuRuntime.load_model


def load_slowly(*arguments):
    while Path(os.environ["BUILDING"]).exists():
        time.sleep(0.05)
    original_load(*arguments)


CpuRuntime.load_model = load_slowly  # the engine's process imports this file again
if __name__ == "__main__":
    main()
