"""A session that expires or changes in mid-task loses no input, and exposes no other user's data."""

import pytest
from playwright.sync_api import expect

from tests.console.steps import TILE, click_button, click_link, fill_fields, make_file, sign_in
from tests.support.clients import PASSWORD


def revoke_sessions(admin, user):
    admin.request_json("PATCH", f"/v1/users/{user.id}", json={"password": PASSWORD})


def sign_in_again(page):
    dialog = page.get_by_role("dialog", name="Sign in again")
    expect(dialog).to_contain_text("Your sign-in has ended")
    fill_fields(dialog, {"Password": PASSWORD})
    click_button(dialog, "Sign in")


def sign_in_in_another_tab(page, name):
    page.context.clear_cookies()
    with page.context.new_page() as other:
        other.goto(page.url)
        sign_in(other, name)


def test_a_filled_in_form_is_sent_after_a_new_sign_in(admin, user, open_page, check_layout):
    with open_page("surveys", user) as page:
        fill_fields(page, {"Photos or a GeoTIFF": make_file("a.png", TILE), "Name (optional)": "North wood"})
        revoke_sessions(admin, user)
        click_button(page, "Count trees")
        expect(page.get_by_role("dialog")).to_be_visible()
        page.keyboard.press("Escape")
        check_layout(page, "sign-in-again")
        sign_in_again(page)
        expect(page.get_by_role("heading", name="North wood")).to_be_visible()


@pytest.mark.parametrize("control", ["download", "slider"])
def test_result_page_resumes_after_a_new_sign_in(admin, user, open_page, marker_model, control):
    with open_page(f"surveys/{user.run_job(TILE, model=marker_model)['id']}", user) as page:
        expect(page.locator(".total strong")).to_have_text("3")
        revoke_sessions(admin, user)
        if control == "slider":
            page.get_by_role("slider").fill("1")
            sign_in_again(page)
            expect(page.locator(".total strong")).to_have_text("0")
        else:
            with page.expect_download() as download:
                page.get_by_role("link", name="Tree list").click()
                sign_in_again(page)
            assert download.value.suggested_filename.endswith(".confidence-0.25.csv")


def test_tab_resumes_after_its_user_signs_in_in_another(user, open_page):
    with open_page("account", user) as page:
        fill_fields(page, {"What it is for": "laptop"})
        sign_in_in_another_tab(page, user.name)
        click_button(page, "Create key")
        expect(page.get_by_role("table", name="API keys")).to_contain_text("laptop")


def test_tab_shows_no_data_of_user_signed_in_from_another_tab(admin, user, open_page):
    admin.request_json("POST", "/v1/keys", json={"name": "Ingrid's own"})
    with open_page("surveys", user) as page:
        expect(page.get_by_role("heading", name="New survey")).to_be_visible()
        sign_in_in_another_tab(page, "Ingrid")
        page.evaluate("location.hash = '#/account'")
        expect(page.get_by_role("dialog")).to_contain_text("ingrid has signed in in another tab")
        expect(page.get_by_text("Ingrid's own")).to_have_count(0)
        click_button(page, "Go on as ingrid instead")
        click_link(page, "Account")
        expect(page.get_by_text("Signed in as ingrid")).to_be_visible()


def test_a_change_of_role_reaches_an_open_page_and_keeps_what_was_typed(admin, user, open_page):
    with open_page("surveys", user) as page:
        fill_fields(page, {"Name (optional)": "North wood"})
        for role, links in ("admin", 6), ("user", 2):
            admin.request_json("PATCH", f"/v1/users/{user.id}", json={"role": role})
            page.evaluate("dispatchEvent(new Event('focus'))")
            expect(page.get_by_role("navigation").get_by_role("link")).to_have_count(links)
        expect(page.get_by_label("Name (optional)")).to_have_value("North wood")


def test_an_outage_at_page_load_is_not_treated_as_sign_out(user, open_page):
    with open_page("surveys", user) as page:
        expect(page.get_by_role("heading", name="New survey")).to_be_visible()
        page.route("**/v1/session", lambda route: route.fulfill(status=503, json={"detail": "No database."}), times=1)
        page.reload()
        expect(page.get_by_role("alert")).to_have_text("No database.")
        click_button(page, "Try again")
        expect(page.get_by_role("heading", name="New survey")).to_be_visible()


def test_new_password_requires_confirmation(user, open_page):
    with open_page("account", user) as page:
        fill_fields(
            page, {"Current password": PASSWORD, "New password": "ten letters", "New password again": "ten leters"}
        )
        click_button(page, "Change password")
        expect(page.get_by_label("New password again")).to_have_js_property(
            "validationMessage", "The two passwords differ."
        )
        fill_fields(page, {"New password again": "ten letters"})
        click_button(page, "Change password")
        expect(page.locator("#toast")).to_contain_text("Your password is changed")


def test_a_revoked_key_is_not_offered_and_an_expired_one_is_marked(user, open_page):
    user.request_json("POST", "/v1/keys", json={"name": "old", "expires_in_days": 1e-9})
    with open_page("account", user) as page:
        fill_fields(page, {"What it is for": "laptop"})
        click_button(page, "Create key")
        expect(page.get_by_text("Copy this key now")).to_be_visible()
        click_button(page, "Revoke laptop")
        click_button(page, "Yes, revoke it")
        expect(page.get_by_text("Copy this key now")).to_have_count(0)
        expect(page.get_by_role("row", name="old")).to_contain_text("Expired")
