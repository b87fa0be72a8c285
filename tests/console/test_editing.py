"""Edits from two tabs, double clicks, undo, and the figures that are shown after edits."""

import pytest
from playwright.sync_api import expect

from tests.console.steps import (
    click_button,
    click_link,
    fill_fields,
    get_centre,
    get_image_resource,
    intercept_requests,
    make_file,
    to_canvas_position,
    wait_for_patch,
    wait_until_saved,
)
from tests.support.clients import TRUE_10_CM, make_plots_geojson
from tests.support.images import write_geotiff
from tests.support.models import draw_markers, make_lattice

BOUNDS = 0, 0, 640, 640
FIRST_TREE, LAST_TREE = (20, 20), (596, 596)


@pytest.fixture
def job(user, marker_model, tmp_path):
    pixels = draw_markers((640, 640), make_lattice(100, step=64, column_count=10))
    return user.run_job(write_geotiff(tmp_path / "wood.tif", pixels, TRUE_10_CM).read_bytes(), model=marker_model)


def edit_elsewhere(client, job, **change):
    json = {"revision": get_image_resource(client, job, "review")["revision"], "edits": [change]}
    client.request_json("POST", f"/v1/jobs/{job['id']}/images/0/edits", json=json)


def list_patch_species(client, job):
    return [tree["species"] for tree in get_image_resource(client, job, "patches/1")["trees"] if tree["inside"]]


def click_pixel(page, pixel, **options):
    page.locator(".viewer canvas").click(position=to_canvas_position(page, pixel, BOUNDS), **options)


def open_editor(page):
    click_button(page, "Correct trees")
    wait_until_saved(page)


def test_skip_in_a_stale_tab_does_not_overwrite_a_check(user, job, open_page):
    with open_page(f"surveys/{job['id']}?view=check", user) as page:
        wait_for_patch(page, user, job, 1)
        with page.context.new_page() as other_tab:
            other_tab.goto(page.url)
            click_button(other_tab, "Right, next")
            wait_for_patch(other_tab, user, job, 2)
        click_button(page, "Skip")
        expect(page.get_by_role("alert")).to_contain_text("You, in another tab, marked patch 1 as checked")
        expect(page.get_by_role("heading", name="Patch 1 of")).to_contain_text("checked")
        click_button(page, "Skip")
        expect(page.get_by_role("dialog")).to_contain_text("removes that check")
        assert get_image_resource(user, job, "patches/1")["state"] == "checked"


def test_name_all_is_atomic_against_other_edits_and_is_undone_in_one_step(admin, user, job, open_page):
    with open_page(f"surveys/{job['id']}?view=check", user) as page:
        *_, last = (tree for tree in wait_for_patch(page, user, job, 1)["trees"] if tree["inside"])
        edit_elsewhere(admin, job, op="rename", id=last["id"], species="yew")
        before = list_patch_species(user, job)
        for name in ("Rename", "blue", "Name all in the frame blue"):
            click_button(page, name)
        expect(page.get_by_role("alert")).to_contain_text("ingrid changed the trees here")
        assert list_patch_species(user, job) == before and len(before) > 2

        click_button(page, "Name all in the frame blue")
        wait_until_saved(page)
        assert set(list_patch_species(user, job)) == {"blue"}
        click_button(page, "Undo")
        wait_until_saved(page)
        assert list_patch_species(user, job) == before


def test_a_second_click_never_restores_a_removed_tree(admin, user, job, open_page):
    trees = user.get_result(job).json()["trees"]
    with open_page(f"surveys/{job['id']}", user) as page:
        open_editor(page)
        click_pixel(page, (276, 276), click_count=2, delay=100)
        wait_until_saved(page)

        edit_elsewhere(admin, job, op="remove", id=max(trees, key=get_centre)["id"])
        intercepted = intercept_requests(page, "**/edits", times=1)
        for pixel in FIRST_TREE, LAST_TREE:
            click_pixel(page, pixel)
        intercepted[0].continue_()
        expect(page.get_by_role("alert")).to_contain_text("ingrid changed the trees here")
        assert [edit["op"] for edit in get_image_resource(user, job, "edits")["edits"]] == ["remove"] * 3


def test_a_change_of_plots_merges_with_edits_but_not_with_other_plots(user, job, open_page):
    def submit_plots(title):
        click_button(page, title)
        fill_fields(page, {"File of plots": make_file("plots.geojson", make_plots_geojson(Mine=(0, 0, 30, 30)))})
        click_button(page, "Use these plots")

    with open_page(f"surveys/{job['id']}", user) as page:
        expect(page.locator(".total strong")).to_have_text("100")
        edit_elsewhere(user, job, op="remove", id=1)
        submit_plots("Add plots")
        expect(page.get_by_role("table", name="Plots")).to_contain_text("Mine")
        theirs = make_plots_geojson(Theirs=(0, 0, 20, 20))
        user.request_json("PUT", f"/v1/jobs/{job['id']}/plots", params={"revision": 2}, content=theirs)
        submit_plots("Change the plots")
        expect(page.get_by_role("alert")).to_contain_text("Nothing was changed")
        expect(page.locator("table[aria-label=Plots]")).to_contain_text("Theirs")


def test_returning_to_a_result_shows_the_current_figures(user, job, open_page):
    with open_page(f"surveys/{job['id']}", user) as page:
        total = page.locator(".total strong")
        expect(total).to_have_text("100")
        edit_elsewhere(user, job, op="remove", id=50)
        page.goto(page.url.partition("#")[0] + "console/icon.svg")
        page.go_back()
        expect(total).to_have_text("99")

        edit_elsewhere(user, job, op="remove", id=51)
        page.evaluate("dispatchEvent(new Event('focus'))")
        expect(total).to_have_text("98")

        open_editor(page)
        intercepted = intercept_requests(page, "**/edits", times=1)
        click_pixel(page, (52, 52))
        click_link(page, "All surveys")
        page.go_back()
        intercepted[0].continue_()
        expect(total).to_have_text("99")
