import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import typer

import crowncount
from crowncount.cli import app
from crowncount.survey.options import Options
from tests.support.models import draw_markers, make_lattice


def test_threads_and_running_loops_can_share_a_detector(markers):
    images = [draw_markers((640, 640), make_lattice(count)) for count in range(20)]

    async def detect_in_event_loop():
        return detector.detect(images[3]).trees[0]

    with crowncount.Detector(markers) as detector, ThreadPoolExecutor(8) as pool:
        assert [result.count for result in pool.map(detector.detect, images)] == list(range(20))
        assert asyncio.run(detect_in_event_loop()).species == "red"
    with pytest.raises(crowncount.CrowncountError, match="closed"):
        detector.detect(images[0])


def test_mistakes_raise_errors_that_name_them(marker_detector):
    with pytest.raises(crowncount.BadInput, match="uint8 RGB"):
        marker_detector.detect(np.zeros((3, 64, 64)))
    with pytest.raises(crowncount.BadInput, match="no option 'conf'"):
        marker_detector.detect(draw_markers((64, 64)), conf=0.5)


def test_every_option_is_a_flag_of_detect():
    parameters = typer.main.get_command(app).commands["detect"].params
    flags = {flag for parameter in parameters for flag in parameter.opts}
    assert flags >= {"--" + name.replace("_", "-") for name in Options.model_fields}


def test_a_program_that_never_closes_its_detector_still_ends(markers):
    code = f"import crowncount, numpy; detector = crowncount.Detector({str(markers)!r})"
    code += "; print(detector.detect(numpy.zeros((9, 9, 3), 'uint8')).count)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "0\n", "")


def test_the_callers_own_mistakes_are_not_blamed_on_the_image(marker_detector):
    with pytest.raises(crowncount.BadInput, match="no format 'jpg'"):
        marker_detector.detect(draw_markers((64, 64)), formats=["jpg"])
    with pytest.raises(ZeroDivisionError):
        marker_detector.detect(draw_markers((64, 64)), progress=lambda done, tiles: done / 0)
