"""The files in which processes keep their metrics, for a scrape to add up.

prometheus_client maps sparse files into memory, and a first write to one on a full disk ends the process with SIGBUS.
So the supervisor allocates each child's files once, and a child that is started again takes over its predecessor's.
"""

from pathlib import Path

from crowncount.errors import CrowncountError

_COUNTS, _GAUGES = ("counter", "histogram"), "gauge_livesum"
_BYTES = 256 << 10  # about 1,500 series


def allocate_files(directory: Path, slot: int) -> None:
    try:
        for kind in (*_COUNTS, _GAUGES):
            (directory / f"{kind}_{slot}.db").write_bytes(bytes(_BYTES))
    except OSError as error:
        raise CrowncountError(f"Cannot write to the temporary directory: {error.strerror}.") from error


def clear_gauges(directory: Path, slot: int) -> None:
    """Reset a dead process's gauges. Its counters and histograms stay."""
    with (directory / f"{_GAUGES}_{slot}.db").open("r+b") as file:
        file.write(bytes(8))  # the header, which says how much of the file is in use


def select_slot(slot: int) -> None:
    """Make this process write to the files of `slot`. Call it before any metric is defined."""
    from prometheus_client import values  # it reads PROMETHEUS_MULTIPROC_DIR as it is imported

    values.ValueClass = values.MultiProcessValue(lambda: slot)
