"""Plots that could give a wrong figure: distant, partly imaged, with duplicate names, or used for a set."""

import csv
import io
import json
from dataclasses import replace

import pyogrio
import pytest
from affine import Affine
from lxml import etree, html

from crowncount import BadInput, Plots, Survey, save
from crowncount.survey.export.formats import FORMATS, render_survey
from tests.support.images import write_geotiff
from tests.support.models import draw_markers, make_lattice
from tests.support.surveys import MODEL, make_plots, make_random_points, make_result

HOSTILE = '<script>alert("&")</script>]]>'


def make_box_plots(*bounds, names=None):
    features = [
        {
            "type": "Feature",
            "properties": {"name": names[number]} if names else {},
            "geometry": {"type": "Polygon", "coordinates": [[[w, s], [e, s], [e, n], [w, n], [w, s]]]},
        }
        for number, (w, s, e, n) in enumerate(bounds)
    ]
    return Plots.read(json.dumps({"type": "FeatureCollection", "features": features}).encode())


def test_a_plot_on_the_other_side_of_the_earth_has_no_trees():
    result = make_result(make_random_points(400)).with_plots(
        make_box_plots((62.9, 36, 63.1, 38), (-117.1, 36, -116.9, 38))
    )
    assert [plot["count"] for plot in result.plot_summaries()] == [None, 400]
    assert result.warnings[0] == "Plots that were not imaged have no count: 1."


def test_a_plot_across_the_180th_meridian_has_its_trees(marker_detector, tmp_path):
    transform = Affine(1e-6, 0, 179.99968, 0, -1e-6, -16)
    raster = write_geotiff(
        tmp_path / "a.tif", draw_markers((640, 640), make_lattice(19)), crs="EPSG:4326", transform=transform
    )
    plots = make_box_plots((179.99, -16.01, -179.99, -15.99), (-180, -16.01, -179.99, -15.99))
    assert [plot["count"] for plot in marker_detector.detect(raster, plots=plots, scale=1).plot_summaries()] == [19, 9]


def test_a_plot_over_the_whole_world_is_refused():
    with pytest.raises(BadInput, match="spans over"):
        make_box_plots((-180, -90, 180, 90))


def test_barely_imaged_plot_gives_a_warning():
    result = make_result(make_random_points(400))
    (warning,) = result.with_plots(make_plots(result, edge=(2900, 0, 4900, 1000), whole=(0, 0, 900, 900))).warnings
    assert warning.endswith("of that part alone: edge (5%).")


def test_duplicate_plot_names_are_made_unique():
    assert make_box_plots(*[(0, 0, 1, 1)] * 3, names=["A", "A", "A (2)"]).names == ("A (1)", "A (2) (2)", "A (2)")


def test_species_that_differ_in_case_alone_each_have_a_column(tmp_path):
    result = replace(make_result(make_random_points(4)), model=replace(MODEL, classes=("Oak", "oak")))
    save(result.with_plots(make_plots(result, a=(0, 0, 3000, 3000))), tmp_path / "a.gpkg")
    assert sum(name.startswith("count: ") for name in pyogrio.read_info(tmp_path / "a.gpkg", "plots")["fields"]) == 2


def test_a_set_lists_a_plot_only_for_the_images_that_show_it(marker_detector, tmp_path):
    imaged = make_result(make_random_points(40))
    plots = make_plots(imaged, seen=(0, 0, 3000, 3000), unseen=(50_000, 0, 50_100, 100))
    elsewhere = write_geotiff(tmp_path / "a.tif", draw_markers((64, 64)), crs="EPSG:32612")
    results = [
        marker_detector.detect(elsewhere, plots=plots),
        imaged.with_plots(plots),
        marker_detector.detect(draw_markers((64, 64))),
    ]
    survey = Survey.of_set(zip("abc", results, strict=True))
    rows = csv.DictReader(io.StringIO(render_survey(survey, "plots_csv").decode()))
    assert [(row["plot"], row["count"]) for row in rows] == [("seen", "40"), ("unseen", "")]
    assert not survey.results[0].warnings and survey.warnings[1].endswith("no count: unseen.")
    mapped = json.loads(render_survey(survey, "geojson"))
    assert len(mapped["features"]) == 40 and "no coordinates" in mapped["survey"]["failures"][0]["error"]


def test_plot_fields_are_escaped_in_every_output():
    result = make_result(make_random_points(40))
    result = result.with_plots(
        make_plots(result, {HOSTILE: {"variety": HOSTILE + "!"}}, **{HOSTILE: (0, 0, 3000, 3000)})
    )
    for format in set(FORMATS) - {"jpeg", "kmz"}:
        content = render_survey(result, format)
        assert b"variety" in content and (b"unchecked" in content or format in ("csv", "fgb", "parquet")), format
    page = html.fromstring(render_survey(result, "html"))
    assert not page.xpath("//script") and f"variety: {HOSTILE}!" in page.text_content()
    assert HOSTILE + "!" in etree.fromstring(render_survey(result, "kml")).itertext()


@pytest.mark.parametrize("name", ["a.kml", "a.kmz"])
def test_kml_and_kmz_hold_the_tree_coordinates(tmp_path, name):
    result = make_result(make_random_points(40))
    save(result.with_plots(make_plots(result, a=(0, 0, 3000, 3000))), tmp_path / name)
    trees, plots = (pyogrio.read_bounds(tmp_path / name, layer)[1] for layer in ("trees", "plots"))
    assert pytest.approx(result.lonlat, abs=1e-7) == trees[:2].T and plots.shape == (4, 1)
