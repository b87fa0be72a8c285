"""Counting only the ground inside the plots."""

import pytest
from affine import Affine

from crowncount.errors import BadInput
from crowncount.survey.geo.plots import Plots
from tests.support.clients import TRUE_10_CM, make_plots_geojson
from tests.support.images import EAST, NORTH, write_geotiff
from tests.support.models import draw_markers, make_lattice

PIXELS = draw_markers((2600, 1400), make_lattice(900, step=56, column_count=45))
PLOTS = Plots.read(make_plots_geojson(west=(20, 10, 61, 47), corner=(190, 95, 300, 200)))
TRANSFORMS = {
    "north up": (PIXELS, Affine(TRUE_10_CM, 0, EAST, 0, -TRUE_10_CM, NORTH)),
    "south up": (PIXELS[::-1], Affine(TRUE_10_CM, 0, EAST, 0, TRUE_10_CM, NORTH - 1400 * TRUE_10_CM)),
    "transposed": (PIXELS.swapaxes(0, 1), Affine(0, TRUE_10_CM, EAST, -TRUE_10_CM, 0, NORTH)),
}


@pytest.mark.parametrize("orientation", TRANSFORMS)
def test_plot_counts_and_areas_match_a_full_survey(marker_detector, tmp_path, orientation):
    pixels, transform = TRANSFORMS[orientation]
    pixels = pixels.copy()
    if orientation == "north up":
        pixels[300:400, 300:500] = 255  # no data, inside the first plot
    path, progress = write_geotiff(tmp_path / "a.tif", pixels, transform=transform, nodata=255), []
    full = marker_detector.detect(path, plots=PLOTS)
    within = marker_detector.detect(path, plots=PLOTS, within_plots=True, progress=lambda *pair: progress.append(pair))
    expected = full.plot_summaries()
    assert [plot["count"] for plot in within.plot_summaries()] == [plot["count"] for plot in expected]
    assert 0 < within.count == sum(plot["count"] for plot in expected) < full.count / 4
    assert within.area_ha == pytest.approx(sum(plot["imaged_ha"] for plot in expected), rel=0.002)
    assert any("within_plots" in warning for warning in within.warnings)
    assert progress[-1][0] == progress[-1][1]


def test_missing_or_distant_plots_are_rejected(marker_detector, tmp_path):
    path = write_geotiff(tmp_path / "a.tif", draw_markers((640, 640)))
    with pytest.raises(BadInput, match="needs `plots`"):
        marker_detector.detect(path, within_plots=True)
    with pytest.raises(BadInput, match="No plot overlaps"):
        marker_detector.detect(path, plots=Plots.read(make_plots_geojson(far=(900, 0, 950, 50))), within_plots=True)
