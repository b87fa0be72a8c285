"""Whole tasks in Chromium: counting, a forester on a phone, and training."""

import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from crowncount.engines.model import BUNDLED_MODEL, Model
from crowncount.engines.probe import draw_canopy
from tests.console.steps import (
    capture_canvas,
    click_button,
    click_link,
    download_csv,
    drop_files,
    fill_fields,
    make_file,
    read_table,
    sign_in,
    to_canvas_position,
)
from tests.support.clients import (
    PASSWORD,
    TRUE_10_CM,
    ApiClient,
    draw_graded_marks,
    make_marker_dataset,
    make_plots_geojson,
    make_zip,
)
from tests.support.images import encode_image, write_geotiff
from tests.support.server import wait_until

BUNDLED = Model.load(BUNDLED_MODEL)
MARKUP = "<img src=x onerror=alert(1)>"


def test_upload_result_and_downloads_agree_at_every_threshold(admin, open_page, check_layout, markers, tmp_path):
    raster = write_geotiff(tmp_path / "north wood.tif", draw_graded_marks((1104, 704), 400, 26), TRUE_10_CM)
    plots = make_plots_geojson(**{MARKUP: (0, 0, 50, 70), "Ridge": (50, 0, 150, 70), "Far off": (900, 0, 950, 50)})
    with open_page("models") as page:
        sign_in(page, "Ingrid")
        fill_fields(page, {"Model file": markers})
        click_button(page, "Upload model")
        click_button(page, "Promote markers@1")
        expect(page.get_by_role("dialog")).to_contain_text("It does not know tree")
        click_button(page, "Yes, promote it")
        expect(page.get_by_role("status")).to_contain_text("markers@1 is promoted")
        wait_until(
            lambda: {admin.request_json("GET", "/v1/models")["models"][0]["name"] for _ in range(10)} == {"markers"}
        )

        click_link(page, "Surveys")
        drop_files(page, "notes.tif")
        click_button(page, "Count trees")
        expect(page.get_by_role("alert")).to_contain_text("not an image")
        fill_fields(page, {"Photos or a GeoTIFF": raster, "Plots (optional)": make_file("plots.geojson", plots)})
        click_button(page, "Count trees")

        totals, captures = [], []
        for confidence in ("0.25", "0.8", "0.13"):
            page.get_by_role("slider").fill(confidence)
            expect(page.get_by_role("link", name="Tree list")).to_have_attribute("href", re.compile(f"={confidence}$"))
            trees, by_plot = download_csv(page, "Tree list"), download_csv(page, "Plot table")
            expect(page.locator(".total strong")).to_have_text(str(len(trees)))
            assert sum(int(row[1]) for row in read_table(page, "Trees by species")) == len(trees)
            assert [row[:2] for row in read_table(page, "Plots")] == [
                *([plot["plot"], plot["count"]] for plot in by_plot[:2]),
                ["Far off", "\N{EN DASH}"],
            ]
            totals.append(len(trees))
            captures.append(capture_canvas(page))
        assert totals[1] < totals[0] < totals[2] and by_plot[0]["plot"] == MARKUP
        check_layout(page, "plots")

        for key in ("+", "ArrowRight"):
            page.locator(".viewer canvas").press(key)
            captures.append(capture_canvas(page))
        assert len(set(captures)) == 5
        click_button(page, "Fit")
        page.locator(".viewer canvas").hover(position=to_canvas_position(page, (20, 20), (0, 0, 1104, 704)))
        expect(page.locator(".caption")).to_have_text("blue, confidence 0.99, crown 1.6 m")

        click_link(page, "Models")
        click_button(page, f"Roll back to {BUNDLED.reference}")
        click_button(page, "Yes, roll back")
        expect(page.get_by_role("status")).to_contain_text("Rolled back")
        wait_until(
            lambda: {admin.request_json("GET", "/v1/models")["models"][0]["name"] for _ in range(10)} == {"crowns"}
        )


def test_a_forester_counts_photos_on_a_phone_and_is_shown_no_total(server, admin, open_page, check_layout):
    with open_page("users") as page:
        sign_in(page, "Ingrid")
        fill_fields(page, {"Name": "Bo", "First password": PASSWORD, "First password again": PASSWORD})
        click_button(page, "Add user")
        expect(page.get_by_role("cell", name="bo", exact=True)).to_be_visible()
        check_layout(page, "users")

    photos = [make_file(f"DJI_000{seed}.JPG", encode_image(draw_canopy(900, 660, seed), "JPEG")) for seed in (1, 2)]
    with open_page("users", phone=True) as page:
        sign_in(page, "Bo")
        expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(["Surveys", "Account"])
        expect(page.get_by_text("Your surveys will be listed here.")).to_be_visible()
        fill_fields(page, {"Photos or a GeoTIFF": [*photos, make_file("DJI_0003.JPG", photos[0]["buffer"][:5000])]})
        page.get_by_text("More options").click()
        fill_fields(page, {"Ground resolution, cm per pixel": 7})
        click_button(page, "Count trees")
        expect(page.locator(".total")).to_contain_text("trees in this image")
        for warning in ("must not be added up", "1 of 3 images could not be surveyed"):
            expect(page.get_by_text(warning)).to_be_in_viewport()
        counts = [row[1] for row in read_table(page, "Images")]
        assert not re.search(
            rf"\b{sum(map(int, counts))}\b", " ".join(page.locator(".result, .result ~ *").all_inner_texts())
        )
        check_layout(page, "set")

        page.get_by_label("Image", exact=True).select_option(label="DJI_0002.JPG")
        expect(page.get_by_role("link", name="Picture")).to_have_attribute("href", re.compile("image=1"))
        expect(page.locator(".total strong")).to_have_text(counts[1])
        with page.expect_download() as download:
            page.get_by_role("link", name="Picture").click()
        assert Image.open(download.value.path()).format == "JPEG"

        page.locator(".viewer").scroll_into_view_if_needed()
        before, box, touch = (
            capture_canvas(page),
            page.locator(".viewer").bounding_box(),
            page.context.new_cdp_session(page),
        )
        for kind, spread in (("touchStart", 20), ("touchMove", 50), ("touchMove", 90)):
            fingers = [
                {"x": 187 + side * spread, "y": box["y"] + box["height"] / 2, "id": side + 1} for side in (-1, 1)
            ]
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        assert capture_canvas(page) != before and page.evaluate("visualViewport.scale") == 1

        click_link(page, "Account")
        fill_fields(page, {"What it is for": MARKUP})
        click_button(page, "Create key")
        assert (
            ApiClient(server, page.locator(".notice code").inner_text()).request_json("GET", "/v1/session")["name"]
            == "bo"
        )
        expect(page.get_by_text(MARKUP, exact=True)).to_be_visible()
        check_layout(page, "account")
        click_link(page, "Surveys")
        expect(page.get_by_text("per image")).to_be_visible()
        check_layout(page, "surveys")
        click_button(page, "Delete DJI_0001.JPG and 2 more")
        click_button(page, "Yes, delete it")
        expect(page.get_by_text("Your surveys will be listed here.")).to_be_visible()
        click_link(page, "Account")
        click_button(page, "Sign out")
        expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


def check_trained_version_provenance(admin):
    version = next(
        version
        for version in admin.request_json("GET", "/v1/versions")["versions"]
        if version["reference"] == "marks@1"
    )
    files = make_marker_dataset() | {"marks/data.yaml": "test: images/train\nnames: [red, blue]\ngsd_m: 0.1"}
    reuploaded = admin.wait_for_task(
        "datasets", admin.request_json("POST", "/v1/datasets", files={"file": ("marks.zip", make_zip(files))})
    )
    assert reuploaded["name"] == "marks (2)"
    evaluation = admin.request_json("POST", "/v1/evaluations", json={"model": "marks@1", "dataset": reuploaded["id"]})
    assert "was trained on 4 of the 4 images" in admin.wait_for_task("evaluations", evaluation)["warnings"][0]
    request_body = {"name": "marks", "dataset": reuploaded["id"], "start_from": version["id"], "arch": "yolo11-oam"}
    assert "marks@1 is built on yolov8n" in admin.post("/v1/runs", json=request_body).text


def test_training_promotion_and_the_logs(admin, open_page, check_layout):
    pytest.importorskip("ultralytics")
    with open_page("training") as page:
        sign_in(page, "Ingrid")
        fill_fields(page, {"Dataset file": make_file("marks.zip", make_zip(make_marker_dataset()))})
        click_button(page, "Upload dataset")
        expect(page.get_by_role("table", name="Datasets")).to_contain_text("4 train, 2 val, 2 test", timeout=300_000)
        page.get_by_text("Hyperparameters").click()
        expect(page.get_by_label("Start from").locator(":checked")).to_have_text("The bundled model")
        page.get_by_label("Start from").select_option(label="Nothing: learn from scratch")
        fill_fields(page, {"Model name": "marks", "Epochs": 4, "Tile size, px": 64, "Batch size": 4, "Validations": 2})
        check_layout(page, "training")
        click_button(page, "Start training")
        expect(page.get_by_text("It made marks@1")).to_be_visible(timeout=300_000)
        assert (
            len(
                page.get_by_role("img", name="Losses by epoch")
                .locator("polyline")
                .first.get_attribute("points")
                .split()
            )
            == 4
        )
        check_layout(page, "run")

        click_link(page, "Compare its scores, and promote it")
        expect(page.get_by_role("link", name="Report")).to_be_visible(timeout=300_000)
        check_trained_version_provenance(admin)
        check_layout(page, "models")
        click_button(page, "Promote marks@1")
        expect(page.get_by_role("dialog")).to_contain_text("Do not rely on that count")
        check_layout(page, "promote")
        click_button(page, "Yes, promote it")
        expect(page.get_by_role("button", name=f"Roll back to {BUNDLED.reference}")).to_be_visible()
        tile = encode_image(draw_canopy(64, 64, 0))
        wait_until(lambda: admin.request_json("POST", "/v1/detect", content=tile)["model"]["name"] == "marks")
        wait_until(lambda: admin.read_log("inferences", text="marks@1"))

        click_link(page, "Logs")
        expect(page.get_by_role("table", name="User actions")).to_contain_text("run.create")
        check_layout(page, "logs")
        page.get_by_label("Action", exact=True).select_option("model.promote")
        fill_fields(page, {"Containing": "marks"})
        click_button(page, "Filter")
        expect(page.get_by_role("row")).to_have_count(2)
        assert [(row["user"], row["subject"]) for row in download_csv(page, "Export as CSV", "button")] == [
            ("ingrid", "marks@1")
        ]
        for log, entry in (("Training events", "run.done"), ("Detections", "marks@1")):
            click_link(page, log)
            expect(page.get_by_role("table", name=log)).to_contain_text(entry)

        page.set_viewport_size({"width": 375, "height": 740})
        for section in ("Models", "Training", "Users", "Logs"):
            click_link(page, section)
            expect(page.get_by_role("heading", name=section, exact=True)).to_be_visible()
            check_layout(page, section.lower())
    admin.request_json("POST", "/v1/versions/rollback")
