"""NVML with fixed readings. The second GPU reports no utilisation, as under MIG."""

from types import SimpleNamespace

NVML_TEMPERATURE_GPU = 0


class NVMLError(Exception):
    pass


def nvmlInit():
    pass


def nvmlDeviceGetHandleByUUID(uuid):
    return int(uuid[-2:])


def nvmlDeviceGetUtilizationRates(handle):
    if handle:
        raise NVMLError
    return SimpleNamespace(gpu=42)


def nvmlDeviceGetMemoryInfo(handle):
    return SimpleNamespace(used=2**30, total=2**33)


def nvmlDeviceGetTemperature(handle, sensor):
    return 55


def nvmlDeviceGetPowerUsage(handle):
    return 70_500
