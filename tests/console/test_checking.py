"""Checking a sample, correcting trees, changing the plots and adapting."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.console.steps import (
    TILE,
    click_button,
    click_link,
    download_csv,
    fill_fields,
    get_centre,
    get_image_resource,
    make_file,
    read_table,
    to_canvas_position,
    wait_for_patch,
    wait_until_saved,
)
from tests.support.clients import TRUE_10_CM, make_plots_geojson
from tests.support.images import write_geotiff
from tests.support.models import draw_markers, make_lattice

SIDE = 1280
CORNERS = make_lattice(400, step=64, column_count=20)
MISSED = np.array(CORNERS[::7]) + 4  # the centres of green marks, which the model does not see
FALSE_POSITIVES = [(x + 32, y + 32) for x, y in CORNERS[::23]]  # blue marks, which it takes for trees
IMAGE_BOUNDS = 0, 0, SIDE, SIDE


@pytest.fixture(scope="module")
def mosaic(tmp_path_factory):
    pixels = draw_markers((SIDE, SIDE), set(CORNERS) - set(CORNERS[::7]), FALSE_POSITIVES)
    for x, y in CORNERS[::7]:
        pixels[y : y + 8, x : x + 8] = 0, 220, 0
    return write_geotiff(tmp_path_factory.mktemp("wood") / "wood.tif", pixels, TRUE_10_CM).read_bytes()


@pytest.fixture
def job(user, mosaic, marker_model):
    files = {"file": ("wood.tif", mosaic), "plots": make_plots_geojson(West=(0, 0, 64, 128), East=(64, 0, 128, 128))}
    return user.run_job(files=files, model=marker_model)


def test_losses_are_confirmed_or_rejected_with_one_key(user, marker_model, open_page, check_layout, tmp_path):
    corners = make_lattice(100, step=64, column_count=10)
    before, after = (
        user.run_job(
            write_geotiff(tmp_path / "a.tif", draw_markers((640, 640), trees), TRUE_10_CM).read_bytes(),
            model=marker_model,
        )
        for trees in (corners, [corner for index, corner in enumerate(corners) if index not in (33, 55)])
    )
    with open_page(f"surveys/{after['id']}", user) as page:
        click_button(page, "Compare")
        page.get_by_label("Earlier survey", exact=True).select_option(before["id"])
        page.get_by_role("dialog").get_by_role("button", name="Compare").click()
        for remaining, key in ((2, "l"), (1, "t")):
            expect(page.get_by_text(f"{remaining} left")).to_be_visible()
            check_layout(page, "comparison")
            page.keyboard.press(key)
        expect(page.get_by_text("No loss is left")).to_be_visible()
        assert read_table(page, "Changes")[0][:5] == ["Whole site", "99", "1", "0", "0"]
        assert [tree["evidence"] for tree in download_csv(page, "Tree list") if tree["status"] == "lost"] == ["user"]
    report = user.post(f"/v1/jobs/{after['id']}/report", params={"before": before["id"]}).text
    assert "Change since the earlier survey" in report and "Replanting list" in report


def test_checks_are_planned_by_plot_and_follow_changes_to_the_plots(user, job, open_page, check_layout):
    def change_plots(**boxes):
        click_button(page, "Change the plots")
        fill_fields(page, {"File of plots": make_file("plots.geojson", make_plots_geojson(**boxes))})
        click_button(page, "Use these plots")
        expect(page.get_by_role("table", name="Plots")).to_contain_text(next(iter(boxes)))

    with open_page(f"surveys/{job['id']}", user) as page:
        click_button(page, "Plan the checks")
        page.get_by_label("West").check()
        expect(page.get_by_role("dialog").get_by_role("status")).to_contain_text("within 5% in West, check at least")
        check_layout(page, "plan")
        click_button(page, "Draw and check")
        expect(page.get_by_role("heading", name="Patch 1 of")).to_be_visible()
        patches = get_image_resource(user, job, "review")["patches"]
        assert all(patch["box"][0] < SIDE / 2 for patch in patches)

        click_link(page, "Stop for now")
        change_plots(Beyond=(100, 0, 200, 128))
        expect(page.get_by_text("only partly imaged")).to_be_visible()
        change_plots(Within=(100, 0, 128, 128))
        expect(page.get_by_text("only partly imaged")).to_have_count(0)
        click_link(page, "Check a sample")
        expect(page.get_by_role("heading", name="No patch is left")).to_be_visible()  # all are outside the plots
        click_button(page, "Draw more patches")
        assert wait_for_patch(page, user, job, len(patches) + 1)["box"][0] >= 999
    assert user.request_json("GET", f"/v1/jobs/{job['id']}")["warnings"] == []


def test_checking_a_sample_gives_the_same_estimate_on_every_page_and_export(user, job, open_page, check_layout):
    with open_page("surveys", user) as page:
        expect(page.get_by_role("table", name="Surveys")).to_contain_text("unchecked")
        click_link(page, "wood.tif")
        expect(page.locator(".total")).to_contain_text("the model's own count, unchecked")
        expect(page.get_by_role("button", name="Adapt the model")).to_be_disabled()
        click_link(page, "Check a sample")
        canvas = page.locator(".viewer canvas")
        for patch_id in range(1, 21):
            patch = wait_for_patch(page, user, job, patch_id)
            missed = MISSED[((patch["box"][:2] <= MISSED) & (patch["box"][2:] > MISSED)).all(axis=1)].tolist()
            false_positives = [
                get_centre(tree) for tree in patch["trees"] if tree["inside"] and tree["species"] == "blue"
            ]
            for pixel in missed + false_positives:
                canvas.click(position=to_canvas_position(page, pixel, patch["view"]))
            if patch_id in (6, 20):
                expect(page.get_by_label("Check")).to_contain_text(f"needs {21 - patch_id} more checked patch")
                check_layout(page, f"checker-{patch_id}")
            page.keyboard.press("n")
        expect(page.get_by_role("heading", name="No patch is left")).to_be_visible()
        check_layout(page, "checked")
        expect(page.locator(".total")).to_contain_text("±")

        estimate = get_image_resource(user, job, "review")["estimate"]
        interval = f"{estimate['low']} to {estimate['high']}"
        assert job["count"] == 360 and estimate["count"] == pytest.approx(len(CORNERS), abs=12)  # for any draw
        click_link(page, "See the result")
        expect(page.locator(".total")).to_contain_text(f"{estimate['count']} trees, {interval}")
        assert all(" to " in row[1] for row in read_table(page, "Trees by species"))
        displayed = [row[1].split()[0] for row in read_table(page, "Plots")]
        assert [plot["estimate"] for plot in download_csv(page, "Plot table")] == displayed
        check_layout(page, "estimate")
        page.get_by_role("button", name="Report").click()
        fill_fields(page, {"Client": "Elm & Co", "Logo": make_file("logo.png", b"not an image")})
        click_button(page, "Download the report")
        expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("“Logo” is not valid")
        fill_fields(page, {"Logo": make_file("logo.png", TILE)})
        check_layout(page, "report")
        with page.expect_download() as download:
            click_button(page, "Download the report")
        report = download.value.path().read_text()
        density = re.search(r"([\d.,]+) per ha", page.locator(".total").inner_text())[1]
        for text in (interval, "Tree survey: wood.tif", "Elm &amp; Co", 'alt="Logo"', f"Trees per ha<dd>{density}<"):
            assert text in report
        assert user.name not in report

        # Adaptation takes minutes, so its responses are stubbed.
        tasks = []
        task = {"id": "1", "name": "wood.tif", "adapted_from": job["id"], "state": "running", "progress": 0.5}
        page.route("**/adaptable", lambda route: route.fulfill(json={"possible": True}))
        page.route("**/v1/adaptations", lambda route: route.fulfill(json={"adaptations": tasks}))
        page.reload()
        expect(page.get_by_role("button", name="Adapt the model")).to_be_enabled()
        tasks.append(task)
        click_button(page, "Adapt the model")
        expect(page.get_by_role("dialog")).to_contain_text("they stop counting as a sample")
        with page.expect_request(lambda request: request.post_data_json == {"job": job["id"]}):
            click_button(page, "Yes, adapt it")
        expect(page.get_by_text("Running 50%")).to_be_visible()
        task |= {"state": "done", "message": "It did better.", "job": job["id"]}
        expect(page.get_by_role("link", name="Open the new survey")).to_be_visible()

        click_link(page, "Check more")
        click_button(page, "Draw more patches")
        expect(page.get_by_role("heading", name="Patch 21 of")).to_be_visible()
        click_link(page, "Surveys")
        expect(page.get_by_role("table", name="Surveys")).to_contain_text(interval)


def test_a_patch_is_checked_by_keyboard_alone_and_persists_after_reload(user, job, open_page):
    with open_page(f"surveys/{job['id']}?view=check", user) as page:
        before = wait_for_patch(page, user, job, 1)["trees"]
        fill_fields(page, {"Another species": "Scots pine"})
        for key in ("Enter", "t", "3", "t", "Space", "u", "ArrowDown", "ArrowDown", "ArrowDown", "ArrowDown", "Space"):
            page.keyboard.press(key)
            wait_until_saved(page)
        page.keyboard.press("s")
        wait_for_patch(page, user, job, 2)
        page.keyboard.press("b")
        expect(page.get_by_role("heading", name="Patch 1 of")).to_contain_text("skipped")
        page.reload()
        after = wait_for_patch(page, user, job, 1)["trees"]
        expect(page.get_by_role("button", name="Scots pine")).to_be_visible()
        assert (len(after), [tree["species"] for tree in after].count("Scots pine")) == (len(before) + 1, 2)
        assert [edit["op"] for edit in get_image_resource(user, job, "edits")["edits"]] == [
            "rename",
            "remove",
            "remove",
            "add",
        ]


def test_a_patch_is_checked_by_touch_on_a_phone(user, job, open_page, check_layout):
    with open_page(f"surveys/{job['id']}?view=check", user, phone=True) as page:
        patch = wait_for_patch(page, user, job, 1)
        removed, renamed = [tree for tree in patch["trees"] if tree["inside"] and tree["species"] == "red"][-2:]
        canvas = page.locator(".viewer canvas")
        expect(page.get_by_role("button", name="Right, next")).to_be_in_viewport(ratio=1)
        canvas.tap(position=to_canvas_position(page, get_centre(removed), patch["view"]))
        for name in ("Rename", "blue"):
            page.get_by_role("button", name=name).tap()
        canvas.tap(position=to_canvas_position(page, get_centre(renamed), patch["view"]))
        wait_until_saved(page)
        check_layout(page, "checker")
        page.get_by_role("button", name="Right, next").tap()
        wait_for_patch(page, user, job, 2)
        for name in ("Name all in the frame blue", "Right, next"):
            page.get_by_role("button", name=name).tap()
        wait_for_patch(page, user, job, 3)
        assert {tree["species"] for tree in get_image_resource(user, job, "patches/2")["trees"] if tree["inside"]} == {
            "blue"
        }
        species = {tree["id"]: tree["species"] for tree in get_image_resource(user, job, "patches/1")["trees"]}
        assert (species.get(removed["id"]), species[renamed["id"]]) == (None, "blue")


def test_another_editors_change_is_never_overwritten_or_accepted_unseen(admin, user, job, open_page):
    def edit_as_admin(**change):
        json = {"revision": get_image_resource(admin, job, "review")["revision"], "edits": [change]}
        admin.request_json("POST", f"/v1/jobs/{job['id']}/images/0/edits", json=json)

    with open_page(f"surveys/{job['id']}?view=check", user) as page:
        patch = wait_for_patch(page, user, job, 1)
        distant_point = [(side + SIDE / 2) % SIDE for side in patch["box"][:2]]
        edit_as_admin(op="add", x=distant_point[0], y=distant_point[1], species="red")
        page.keyboard.press("n")
        patch = wait_for_patch(page, user, job, 2)
        edit_as_admin(op="rename", id=next(tree["id"] for tree in patch["trees"] if tree["inside"]), species="yew")
        page.keyboard.press("n")
        expect(page.get_by_role("alert")).to_contain_text("not saved. ingrid changed the trees here")
        expect(page.get_by_role("button", name="yew")).to_be_visible()
        assert get_image_resource(user, job, "patches/2")["state"] == "open"
        page.keyboard.press("n")
        wait_for_patch(page, user, job, 3)


def test_trees_are_corrected_anywhere_and_the_plots_are_changed(user, job, open_page, check_layout):
    with open_page(f"surveys/{job['id']}", user) as page:
        click_button(page, "Correct trees")
        wait_until_saved(page)
        west = int(read_table(page, "Plots")[0][1])
        canvas = page.locator(".viewer canvas")
        canvas.click(position=to_canvas_position(page, (20, 20), IMAGE_BOUNDS))
        expect(page.locator(".total strong")).to_have_text(str(job["count"] + 1))
        click_button(page, "Move")
        for pixel in (84, 20), (884, 1266):
            canvas.click(position=to_canvas_position(page, pixel, IMAGE_BOUNDS))
        wait_until_saved(page)
        check_layout(page, "correcting")
        click_button(page, "Stop correcting")
        expect(page.locator(".total")).to_contain_text("with 2 trees corrected")
        assert int(read_table(page, "Plots")[0][1]) == west

        click_button(page, "Change the plots")
        fill_fields(page, {"File of plots": make_file("corner.geojson", make_plots_geojson(Corner=(0, 0, 5, 4)))})
        click_button(page, "Use these plots")
        expect(page.get_by_role("table", name="Plots").locator("tbody td").first).to_have_text("Corner")
        assert read_table(page, "Plots")[0][1] == "1"


def test_a_surveys_own_model_is_chosen_for_other_images(user, job, open_page):
    with open_page(f"surveys?model_of={job['id']}", user) as page:
        fill_fields(page, {"Photos or a GeoTIFF": make_file("other.png", TILE)})
        with page.expect_request(lambda request: request.method == "POST" and "/v1/jobs" in request.url) as sent:
            click_button(page, "Count trees")
        assert sent.value.url.endswith(f"?model_of={job['id']}")
