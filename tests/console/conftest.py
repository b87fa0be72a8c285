import os
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.console.steps import click_button, fill_fields
from tests.support.clients import PASSWORD, ApiClient, read_setup_code
from tests.support.server import Server
from tests.support.stores import find_program

CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
DESKTOP = {"viewport": {"width": 1280, "height": 860}}
PHONE = {"viewport": {"width": 375, "height": 740}, "device_scale_factor": 2, "is_mobile": True, "has_touch": True}


@pytest.fixture(scope="package")
def browser():
    executable = find_program("chromium")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS)


@pytest.fixture(scope="package")
def server(browser, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("console")) as server:
        yield server


@pytest.fixture(scope="package")
def admin(server, open_page, check_layout):
    """The first administrator, created through the set-up page."""
    with open_page(f"setup/{read_setup_code(server)}") as page:
        fill_fields(page, {"Name": "Ingrid", "Password": PASSWORD, "Password again": PASSWORD})
        check_layout(page, "setup")
        click_button(page, "Create administrator")
        expect(page.get_by_role("heading", name="New survey")).to_be_visible()
        assert "cc_" not in page.url
    return ApiClient(server).sign_in("ingrid")


@pytest.fixture
def user(admin):
    return admin.create_user()


@pytest.fixture(scope="package")
def marker_model(admin, markers):
    """The reference of a stored model that finds red and blue marks."""
    return admin.upload_model(markers, "dots")["reference"]


@pytest.fixture(scope="package")
def open_page(browser, server):
    """Opens a page with the session of `client`. Fails on a script error, a 500 or a request to another host."""

    @contextmanager
    def open_in_context(path, client=None, phone=False, origin=f"{server.url}/"):
        errors = []

        def record_console_error(message):
            if message.type == "error" and not message.text.startswith("Failed to load resource"):
                errors.append(message.text)

        with browser.new_context(**PHONE if phone else DESKTOP, ignore_https_errors=True) as context:
            if client:
                context.add_cookies(
                    [{"name": name, "value": value, "url": origin} for name, value in client.cookies.items()]
                )
            page = context.new_page()
            page.set_default_timeout(60_000)
            page.on("pageerror", errors.append)
            page.on("console", record_console_error)
            page.on(
                "request",
                lambda request: request.url.removeprefix("blob:").startswith(origin) or errors.append(request.url),
            )
            page.on("response", lambda response: response.status == 500 and errors.append(response.url))
            page.goto(f"{origin}#/{path}")
            try:
                yield page
            finally:
                assert errors == []

    return open_in_context


@pytest.fixture(scope="package")
def check_layout():
    """Checks that a page does not overflow its width. Saves a screenshot if SCREENSHOTS names a directory."""

    def check_page(page, name):
        width = page.viewport_size["width"]
        if directory := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{directory}/{name}-{width}.png", full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name

    return check_page
