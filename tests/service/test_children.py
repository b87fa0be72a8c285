"""The child processes that read users' files. Stub scripts replace them, and report their environment."""

import sys

import psutil
import pytest

from crowncount import conversion
from crowncount.errors import BadModel, CrowncountError
from crowncount.service.store.state import Store
from crowncount.service.store.tables import Task
from crowncount.service.tasks import child_process
from tests.support.server import wait_until

SECRETS = "CROWNCOUNT_ADMIN_KEY", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "OTEL_EXPORTER_OTLP_HEADERS", "ANY_TOKEN"
PRINT_ENVIRONMENT = "import os, sys; sys.exit(repr(dict(os.environ)))"
SLEEP_FOREVER = "import time; time.sleep(600)"


@pytest.fixture(autouse=True)
def secrets(monkeypatch):
    for name in SECRETS:
        monkeypatch.setenv(name, "hunter2")


def run_conversion(script, tmp_path, monkeypatch):
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" -c "{script}"')
    python.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(python))
    conversion._run_converter(tmp_path / "a.pt", tmp_path / "a.onnx")


def run_task(script, store, tmp_path, monkeypatch):
    (tmp_path / "stub.py").write_text(script)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    child_process.run_module(store, Task(id="check", kind="dataset"), ["stub"], report_progress=lambda: True)


def test_conversion_process_receives_no_secrets(tmp_path, monkeypatch):
    with pytest.raises(BadModel, match="'PATH'") as raised:
        run_conversion(PRINT_ENVIRONMENT, tmp_path, monkeypatch)
    assert "hunter2" not in str(raised.value)


def test_task_process_receives_no_secrets(store, tmp_path, monkeypatch):
    with pytest.raises(CrowncountError, match="'PATH'") as raised:
        run_task(PRINT_ENVIRONMENT, store, tmp_path, monkeypatch)
    assert "hunter2" not in str(raised.value)


def test_conversion_process_times_out(tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "_TIMEOUT_S", 0.2)
    with pytest.raises(BadModel, match="was stopped"):
        run_conversion(SLEEP_FOREVER, tmp_path, monkeypatch)


def test_task_process_times_out(store, tmp_path, monkeypatch):
    store_with_short_timeout = Store(store.settings.model_copy(update={"check_timeout_hours": 1 / 3600}))
    with pytest.raises(CrowncountError, match="CROWNCOUNT_CHECK_TIMEOUT_HOURS"):
        run_task(SLEEP_FOREVER, store_with_short_timeout, tmp_path, monkeypatch)

    def list_children():
        directory = str(store.files.cache_directory / "tasks/check")
        return [item for item in psutil.process_iter(["cwd"]) if item.info["cwd"] == directory]

    wait_until(lambda: not list_children())
