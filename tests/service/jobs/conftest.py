import pytest

from crowncount.survey.detector import BaseDetector
from tests.support.clients import TRUE_10_CM, draw_graded_marks, make_plots_geojson
from tests.support.images import write_geotiff


@pytest.fixture(scope="package")
def user(admin):
    return admin.create_user()


@pytest.fixture(scope="package")
def woodland(user, stored_markers, tmp_path_factory):
    """Return the files and their job, which no test modifies. Confidences vary widely, and the plots overlap."""
    raster = write_geotiff(
        tmp_path_factory.mktemp("woodland") / "a.tif", draw_graded_marks((1104, 704), 400, 26), TRUE_10_CM
    )
    files = {
        "file": ("wood.tif", raster.read_bytes()),
        "plots": make_plots_geojson(west=(0, 0, 40, 44), east=(30, 0, 90, 44)),
    }
    return files, user.run_job(files=files, confidence=0.4, model=stored_markers)


@pytest.fixture(scope="package")
def expected_result(mosaic, small_markers):
    with BaseDetector(small_markers) as detector:
        response = detector.detect(mosaic).to_dict()
    assert response["count"] == 3000
    return response
