"""Choosing files, following an upload, and reading a result."""

import json
import re

import numpy as np
import pytest
from affine import Affine
from playwright.sync_api import expect

from tests.console.steps import (
    TILE,
    click_button,
    click_link,
    drop_files,
    fill_fields,
    intercept_requests,
    make_file,
    patch_response,
    to_canvas_position,
)
from tests.support.clients import TRUE_10_CM, draw_graded_marks, make_plots_geojson
from tests.support.images import encode_image, make_north_up_transform, write_geotiff
from tests.support.models import draw_markers, make_lattice

OUTLINES = '{"type": "FeatureCollection", "features": []}'


def mark_running(job):
    return job | {"state": "running", "progress": 0.4}


def test_each_dropped_file_is_classified_or_rejected(user, open_page, check_layout):
    with open_page("surveys", user) as page:
        rejected_names = ["wood.tfw", "wood.prj", "stands.shp", "stands.dbf", "notes.json", "photos.zip"]
        drop_files(page, "wood.tif", *rejected_names)
        for name in rejected_names:
            expect(page.get_by_role("alert")).to_contain_text(name)
        check_layout(page, "dropped")
        drop_files(page, "north.geojson", "south.json", content=OUTLINES)
        expect(page.get_by_role("alert")).to_contain_text("north.geojson, south.json: A survey takes one file of plots")
        expect(page.get_by_text("Plots: ")).to_have_count(0)
        drop_files(page, "stands.kml")
        expect(page.get_by_text("Plots: stands.kml")).to_be_visible()
        click_button(page, "Remove the plots")
        expect(page.get_by_label("Plots (optional)")).to_have_value("")
        expect(page.locator(".drop strong")).to_have_text("wood.tif")


def test_an_upload_stays_in_view_on_another_page(user, open_page, check_layout):
    with open_page("surveys", user) as page:
        intercepted = intercept_requests(page, re.compile(r"/v1/jobs(\?.*)?$"))
        fill_fields(page, {"Photos or a GeoTIFF": make_file("wood.png", TILE)})
        with page.expect_request(lambda request: request.method == "POST" and "/v1/jobs" in request.url):
            click_button(page, "Count trees")
        click_link(page, "Account")
        expect(page.get_by_role("progressbar", name="Upload of wood.png")).to_be_visible()
        check_layout(page, "uploading")
        intercepted[0].continue_()
        click_link(page, "wood.png")
        expect(page.locator(".total")).to_be_visible()


def test_an_image_of_unknown_scale_is_counted_once_a_crown_is_measured(user, open_page, check_layout):
    with open_page("surveys", user) as page:
        fill_fields(
            page,
            {"Photos or a GeoTIFF": make_file("wood.png", encode_image(draw_markers((1200, 800), make_lattice(5))))},
        )
        click_button(page, "Count trees")
        expect(page.get_by_role("alert")).to_contain_text(re.compile("“Ground resolution”.*“Crown width”"))
        click_button(page, "Measure a crown")
        canvas = page.locator(".viewer canvas")
        edges = [to_canvas_position(page, pixel, (0, 0, 1200, 800)) for pixel in ((500, 400), (600, 400))]
        canvas.drag_to(canvas, source_position=edges[0], target_position=edges[1])
        check_layout(page, "measure")
        click_button(page, "Use this width")
        expect(page.get_by_label("Crown width, px")).to_have_value(re.compile("^(99|100|101)$"))
        click_button(page, "Count trees")
        expect(page.locator(".total")).to_be_visible()
        assert abs(user.request_json("GET", "/v1/jobs")["jobs"][0]["options"]["crown_px"] - 100) <= 1


def test_a_running_survey_shows_its_bar_keeps_the_focus_and_notices_its_deletion(user, open_page, marker_model):
    job = user.run_job(TILE, model=marker_model, name="wood")
    progress = (step / 1000 for step in range(1, 1000))
    with open_page(f"surveys/{job['id']}", user) as page:
        patch_response(page, f"**/v1/jobs/{job['id']}", lambda body: mark_running(body) | {"progress": next(progress)})
        bar = page.get_by_role("progressbar")
        expect(bar).to_be_visible()
        page.get_by_role("button", name="Cancel wood").focus()
        expect(bar).not_to_have_attribute("value", bar.get_attribute("value"))
        expect(page.get_by_role("button", name="Cancel wood")).to_be_focused()
        user.request_json("DELETE", f"/v1/jobs/{job['id']}")
        page.unroute_all(behavior="wait")
        expect(page.get_by_role("alert")).to_have_text("This has been deleted.")


def test_reload_and_back_keep_the_photo_and_the_confidence(user, open_page, marker_model):
    photos = [("file", (f"{count}.png", encode_image(draw_graded_marks((640, 640), count, 15)))) for count in (30, 60)]
    with open_page(f"surveys/{user.run_job(files=photos, model=marker_model)['id']}", user) as page:
        with page.expect_request("**/summary?image=1"):  # by default, each image keeps its own threshold
            page.get_by_label("Image", exact=True).select_option(label="60.png")
        expect(page.get_by_role("link", name="Tree list")).to_have_attribute("href", re.compile("format=csv$"))
        page.get_by_role("slider").fill("0.8")
        expect(page).to_have_url(re.compile("confidence=0.8&image=1$"))
        count = page.locator(".total strong").inner_text()
        page.reload()
        click_link(page, "Account")
        page.go_back()
        expect(page.locator(".total strong")).to_have_text(count)
        expect(page.get_by_role("slider")).to_have_value("0.8")
        expect(page.get_by_label("Image", exact=True)).to_have_value("1")


def test_the_page_of_a_list_is_retained_until_its_last_row_is_deleted(user, open_page, marker_model):
    for index in range(26):
        job = user.request_json(
            "POST", "/v1/jobs", content=TILE, params={"model": marker_model, "name": f"wood {index}"}
        )
        user.post(f"/v1/jobs/{job['id']}/cancel")
    with open_page("surveys", user) as page:
        click_button(page, "Older")
        expect(page.get_by_role("link", name="wood")).to_have_count(1)
        page.reload()
        click_button(page, "Delete wood 0")
        click_button(page, "Yes, delete it")
        expect(page.get_by_role("link", name="wood")).to_have_count(25)


def test_a_trees_details_need_no_pointer(user, open_page, marker_model):
    with open_page(f"surveys/{user.run_job(TILE, model=marker_model, gsd_m=0.1)['id']}", user) as page:
        page.locator(".viewer canvas").press("t")
        expect(page.locator(".caption")).to_have_text("red, confidence 0.99, crown 1.6 m")


def test_long_names_leave_the_counts_in_view(user, open_page, check_layout, marker_model, tmp_path):
    raster = write_geotiff(tmp_path / "wood.tif", draw_markers((640, 640), make_lattice(3)), TRUE_10_CM)
    files = {"file": raster.read_bytes(), "plots": make_plots_geojson(**{"P" * 120: (0, 0, 30, 30)})}
    job = user.run_job(files=files, model=marker_model, name="W" * 120)
    with open_page("surveys", user) as page:
        expect(page.locator("td.number")).to_be_in_viewport(ratio=1)
        click_link(page, job["name"])
        count = page.get_by_role("table", name="Plots").locator("td.number").first
        page.get_by_role("heading", name="Plots").evaluate("(heading) => heading.scrollIntoView()")
        expect(count).to_be_in_viewport(ratio=1)
        check_layout(page, "long-names")


def test_an_upload_resumes_after_connection_loss_and_reload(user, open_page, tmp_path):
    (image := tmp_path / "wood.png").write_bytes(TILE)
    offsets = []

    def abort_upload(route):
        if route.request.headers.get("upload-offset") == "0":
            route.fetch(post_data=TILE[:500])
        route.abort()

    with open_page("surveys", user) as page:
        page.on("dialog", lambda dialog: dialog.accept())
        page.on(
            "request", lambda request: request.method == "PATCH" and offsets.append(request.headers["upload-offset"])
        )
        page.route("**/v1/uploads/*", abort_upload)
        fill_fields(page, {"Photos or a GeoTIFF": image})
        click_button(page, "Count trees")
        expect(page.get_by_text("The link is down")).to_be_visible()
        page.reload()
        expect(page.get_by_text("Uploaded, but not counted: wood.png, 500 bytes of")).to_be_visible()
        page.unroute("**/v1/uploads/*")
        fill_fields(page, {"Photos or a GeoTIFF": image})
        click_button(page, "Count trees")
        expect(page.locator(".total")).to_be_visible()
        assert offsets == ["0", "500"]


def test_tiles_are_counted_as_one_site_with_heights_and_gaps(user, open_page, check_layout, marker_model, tmp_path):
    planted = [
        corner for index, corner in enumerate(make_lattice(200, step=64, column_count=20)) if index not in (45, 133)
    ]
    halves = np.hsplit(draw_markers((1280, 640), planted), 2)
    tiles = [
        write_geotiff(
            tmp_path / f"{index}.tif",
            pixels,
            transform=make_north_up_transform(TRUE_10_CM) @ Affine.translation(640 * index, 0),
        )
        for index, pixels in enumerate(halves)
    ]
    heights = write_geotiff(
        tmp_path / "heights.tif",
        np.where(draw_markers((1280, 640), planted)[..., :1] == 255, 12, 0).astype(np.float32),
        TRUE_10_CM,
    )
    with open_page("surveys", user) as page:
        extra_model = {"name": "dots", "version": "1", "classes": []}
        patch_response(page, "**/v1/models", lambda served: {"models": [*served["models"], extra_model]})
        fill_fields(page, {"Photos or a GeoTIFF": [heights, *tiles]})
        expect(page.get_by_text("Used for heights, and not counted: heights.tif")).to_be_visible()
        page.get_by_label("Model", exact=True).select_option(marker_model)
        page.get_by_label("Count as one site").check()
        page.get_by_text("More options").click()
        fill_fields(page, {"Minimum height, m": 2})
        page.get_by_label("Find missing trees").check()
        check_layout(page, "options")
        click_button(page, "Count trees")
        expect(page.locator(".total strong")).to_have_text("198")
        expect(page.locator(".facts")).to_contain_text(
            re.compile(r"12.0 m on average.*square, 6.4 m apart.*2 \(red rings\)")
        )
        check_layout(page, "gaps")
        click_button(page, "Correct trees")
        page.get_by_role("button", name="Delete gap").click()
        page.locator(".viewer canvas").click(position=to_canvas_position(page, (340, 148), (0, 0, 1280, 640)))
        expect(page.locator(".facts")).to_contain_text("1 (red rings)")
        page.get_by_role("button", name="Undo").click()
        expect(page.locator(".facts")).to_contain_text("2 (red rings)")
        with page.expect_download() as download:
            page.get_by_role("link", name="Google Earth").click()
        assert download.value.suggested_filename.endswith(".kmz")


def test_the_name_of_a_ring_shaped_stand_is_drawn_inside_it(user, open_page, marker_model, tmp_path):
    plots = json.loads(make_plots_geojson(Ring=(2, 2, 62, 62), Core=(18, 18, 46, 46)))
    ring, core = (feature["geometry"]["coordinates"] for feature in plots["features"])
    ring.append(core[0])
    raster = write_geotiff(tmp_path / "wood.tif", draw_markers((640, 640)), TRUE_10_CM)
    job = user.run_job(files={"file": raster.read_bytes(), "plots": json.dumps(plots).encode()}, model=marker_model)
    with open_page("account", user) as page:
        page.evaluate(
            "void (CanvasRenderingContext2D.prototype.fillText = (text, ...at) => ((window.names ??= {})[text] = at))"
        )
        page.evaluate(f"location.hash = '#/surveys/{job['id']}'")
        page.wait_for_function("() => window.names?.Ring")
        names = page.evaluate("names")
        low, high = (to_canvas_position(page, (side, side), (0, 0, 640, 640)) for side in (180, 460))
        in_core = {name: low["x"] < x < high["x"] and low["y"] < y < high["y"] for name, (x, y) in names.items()}
        assert in_core == {"Ring": False, "Core": True}


@pytest.mark.parametrize("profile", [{"BIGTIFF": "YES"}, {"ENDIANNESS": "BIG"}])
def test_a_single_band_raster_beside_colour_imagery_is_used_as_heights(user, open_page, tmp_path, profile):
    mosaic = write_geotiff(tmp_path / "wood.tif", np.zeros((8, 8, 3), np.uint8), **profile)
    heights = write_geotiff(tmp_path / "chm.tif", np.zeros((8, 8, 1), np.uint16), **profile)
    with open_page("surveys", user) as page:
        fill_fields(page, {"Photos or a GeoTIFF": [mosaic, heights]})
        expect(page.locator(".drop strong")).to_have_text("wood.tif")
        expect(page.get_by_label("Canopy height model")).to_have_value(re.compile("chm.tif$"))
