import sys

import psutil
import pytest

from loadtest import qualify
from loadtest.qualify import QualificationStep


def test_step_that_times_out_is_killed_with_its_child_processes(tmp_path):
    code = "import subprocess; server = subprocess.Popen(['sleep', '600'], process_group=0)"
    code += "; print(server.pid, flush=True); server.wait()"
    outcome, details = qualify.run_step([sys.executable, "-c", code], tmp_path, timeout_s=3)
    server = int((tmp_path / "output.log").read_text().split()[0])
    assert outcome.startswith("FAILED: stopped after") and str(server) in details
    assert not psutil.pid_exists(server) or psutil.Process(server).status() == psutil.STATUS_ZOMBIE


def test_failed_step_does_not_stop_others_and_rerun_updates_only_its_section(tmp_path, monkeypatch):
    def read_headings():
        return [line for line in (tmp_path / "qualify.md").read_text().splitlines() if line.startswith("## ")]

    outcomes = iter(["FAILED after 1 s", "passed in 2 s", "passed in 3 s"])
    monkeypatch.setattr(qualify, "run_step", lambda *_: (next(outcomes), ""))
    with pytest.raises(SystemExit, match="Failed: contract"):
        qualify.main(tmp_path, [QualificationStep.contract, QualificationStep.frames], reports=tmp_path)
    assert read_headings() == ["## contract: FAILED after 1 s", "## frames: passed in 2 s"]
    qualify.main(tmp_path, [QualificationStep.contract], reports=tmp_path)
    assert read_headings() == ["## contract: passed in 3 s", "## frames: passed in 2 s"]
