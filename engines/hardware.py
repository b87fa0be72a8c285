"""Discovers this machine's processor cores and NVIDIA GPUs."""

import ctypes
import math
import os
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from crowncount.errors import EngineError

_CUDA_STUB_LIBRARY, _CUDA_NO_DEVICE = 34, 100
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
CPU_HINT = "To run on the CPU all the same, set `device` to cpu."


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    uuid: str
    capability: tuple[int, int]


def count_usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the number of cores that this process may use, within its container's quota."""
    cores = os.process_cpu_count() or 1
    files = [cgroup / name for name in ("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")]
    match " ".join(file.read_text() for file in files if file.exists()).split():
        case [quota, period] if quota.isdigit():
            return min(cores, math.ceil(int(quota) / int(period)))
    return cores


def choose_gpus(device: str) -> list[Gpu]:
    """Return the GPUs to run on. An empty list means the CPU."""
    gpus = [] if device == "cpu" else _list_visible_gpus()
    if device == "gpu" and not gpus:
        raise EngineError("No NVIDIA GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    return gpus


def list_devices(gpus: Sequence[Gpu]) -> Sequence[Gpu | None]:
    """Return the devices that each need a runtime: these GPUs, or else the CPU, which is None."""
    return gpus or (None,)


def _list_visible_gpus() -> list[Gpu]:
    """Query the driver directly, so that a GPU is detected even where the `gpu` extra is missing."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        if any(Path("/dev").glob("nvidia[0-9]*")) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
            raise EngineError(f"An NVIDIA GPU is present, but its driver cannot load: {error}. {CPU_HINT}") from error
        return []
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # or decoding and inference share hardware queues
    status = cuda.cuInit(0)
    if status in (_CUDA_NO_DEVICE, _CUDA_STUB_LIBRARY):
        return []
    if status:
        raise EngineError(f"The NVIDIA driver is installed but does not start (CUDA error {status}). {CPU_HINT}")

    def query_integer(function: str, *arguments: int) -> int:
        value = ctypes.c_int()
        if status := getattr(cuda, function)(ctypes.byref(value), *arguments):
            raise EngineError(f"The NVIDIA driver failed in {function} (CUDA error {status}). {CPU_HINT}")
        return value.value

    gpus = []
    for index in range(query_integer("cuDeviceGetCount")):
        handle = query_integer("cuDeviceGet", index)
        name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
        cuda.cuDeviceGetName(name, len(name), handle)
        cuda.cuDeviceGetUuid(identity, handle)  # under MIG, the whole card's: the one that NVML reports on
        major, minor = (
            query_integer("cuDeviceGetAttribute", attribute, handle)
            for attribute in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR)
        )
        gpus.append(Gpu(index, name.value.decode(), f"GPU-{uuid.UUID(bytes=identity.raw)}", (major, minor)))
    return gpus
