"""Browser actions and queries that the console's tests share."""

import csv
import io

import numpy as np
from playwright.sync_api import expect

from tests.support.clients import PASSWORD
from tests.support.images import encode_image
from tests.support.models import draw_markers, make_lattice

TILE = encode_image(draw_markers((640, 640), make_lattice(3)))


def make_file(name, content):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


def fill_fields(page, values):
    for label, value in values.items():
        control = page.get_by_label(label, exact=True)
        control.fill(str(value)) if isinstance(value, str | int | float) else control.set_input_files(value)


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def click_link(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def sign_in(page, name):
    fill_fields(page, {"Name": name, "Password": PASSWORD})
    click_button(page, "Sign in")
    expect(page.get_by_role("link", name="Account")).to_be_visible()


def read_table(page, table):
    rows = page.get_by_role("table", name=table, exact=True).locator("tbody tr").all()
    return [row.locator("td").all_inner_texts() for row in rows]


def download_csv(page, name, role="link"):
    with page.expect_download() as download:
        page.get_by_role(role, name=name).click()
    return list(csv.DictReader(io.StringIO(download.value.path().read_text("utf-8-sig"))))


def capture_canvas(page):
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return page.locator(".viewer canvas").evaluate("(canvas) => canvas.toDataURL()")


def drop_files(page, *names, content="text"):
    """Drop files with these names on the form of a new survey."""
    files = page.evaluate_handle("new DataTransfer()")
    for name in names:
        files.evaluate("(files, [name, content]) => files.items.add(new File([content], name))", [name, content])
    page.get_by_label("Photos or a GeoTIFF").dispatch_event("drop", {"dataTransfer": files})


def to_canvas_position(page, pixel, bounds):
    """Return the canvas position of an image pixel, when the canvas is fitted to `bounds`."""
    canvas, (left, top, right, bottom) = page.locator(".viewer canvas").bounding_box(), bounds
    scale = min(canvas["width"] / (right - left), canvas["height"] / (bottom - top))
    return {
        "x": canvas["width"] / 2 + (pixel[0] - (left + right) / 2) * scale,
        "y": canvas["height"] / 2 + (pixel[1] - (top + bottom) / 2) * scale,
    }


def patch_response(page, pattern, change):
    """Apply `change` to matching JSON responses, to simulate a state that is slow to produce."""
    page.route(pattern, lambda route: route.fulfill(json=change(route.fetch().json())))
    page.reload()


def intercept_requests(page, pattern, times=None):
    """Block matching POST requests, as a slow network does. Call `continue_` on a returned route to release it."""
    routes = []
    page.route(
        pattern, lambda route: routes.append(route) if route.request.method == "POST" else route.fallback(), times=times
    )
    return routes


def get_image_resource(user, job, path):
    return user.request_json("GET", f"/v1/jobs/{job['id']}/images/0/{path}")


def get_centre(tree):
    return np.reshape(tree["box"], (2, 2)).mean(axis=0).tolist()


def wait_until_saved(page):
    expect(page.locator(".editor").get_by_role("status")).to_have_text("Everything is saved.")


def wait_for_patch(page, user, job, patch_id):
    expect(page.get_by_role("heading", name=f"Patch {patch_id} of")).to_be_visible()
    return get_image_resource(user, job, f"patches/{patch_id}")
