"""The HTML report."""

import getpass

import numpy as np
import pytest
from lxml import html
from PIL import Image

from crowncount import BadInput, open_survey, save
from crowncount.survey.export.numbers import format_measurement, format_number, format_percent
from tests.support.surveys import make_plots, make_result

POINTS = np.indices((24, 24)).reshape(2, -1).T * 50.0 + 100
MISSING = [100, 400]


@pytest.fixture(scope="module")
def result():
    result = make_result(np.delete(POINTS, MISSING, 0), (1400, 1400), gaps=True)
    plots = make_plots(result, **{"<West>": (0, 0, 675, 1400), "East": (675, 0, 1400, 1400), "Far": (9e3, 0, 9100, 99)})
    return result.with_plots(plots).with_patches(20, seed=0).marked(range(1, 21), "checked", getpass.getuser())


def read_text(element):
    return " ".join(" ".join(element.itertext()).split())


def test_report_has_details_plot_pages_and_a_replanting_list(result, tmp_path):
    Image.new("RGB", (3000, 1000), "green").save(logo := tmp_path / "logo.jpg")
    save(result, tmp_path / "a.gpkg", client="Elm <b>Farm", survey_date="2026-04-08", logo=logo)
    save(open_survey(tmp_path / "a.gpkg"), tmp_path / "a.html", title="Spring census", author="Ann Lee")
    page = html.parse(tmp_path / "a.html")
    assert (
        read_text(page.find(".//header"))
        == "Spring census Client Elm <b>Farm Prepared by Ann Lee Survey date 8 April 2026"
    )
    assert page.find(".//header/img").get("src").startswith("data:image/png;base64,")
    assert f"by {getpass.getuser()}" not in read_text(page.getroot())

    west, east, replanting = page.xpath("//section[contains(@class, 'page')]")
    for section, plot in zip((west, east), result.plot_summaries(), strict=False):
        assert read_text(section).startswith(f"Plot: {plot['name']} About {plot['estimated_count']} trees")
        assert "Missing trees 1" in read_text(section) and section.find(".//svg") is not None
    positions = [list(map(float, read_text(item).split())) for item in replanting.iter("li")]
    lonlat = result.ground.to_lonlat(POINTS[MISSING])
    assert np.array(positions) == pytest.approx(np.column_stack([[1, 2], lonlat[:, ::-1]]), abs=2e-6)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"survey_date": "8/4/2026"}, "YYYY-MM-DD"), ({"logo": __file__}, "PNG, JPEG"), ({"logo": "none.png"}, "No such")],
)
def test_invalid_report_option_is_rejected(result, tmp_path, options, cause):
    with pytest.raises(BadInput, match=cause):
        save(result, tmp_path / "a.html", **options)


def test_numbers_are_rounded_like_the_console():
    assert [format_number(2.25, 1), format_number(1234.5), format_percent(0.125)] == ["2.3", "1,235", "13%"]
    values = 237.5, 99.96, 12.25, 10.0, 0.16004, 0.004995, 0
    assert list(map(format_measurement, values)) == ["238", "100", "12.3", "10", "0.16", "0.005", "0"]
