"""The Models, Training and Logs pages."""

import re

import pytest
from playwright.sync_api import expect

from tests.console.steps import (
    click_button,
    click_link,
    download_csv,
    fill_fields,
    intercept_requests,
    make_file,
    patch_response,
)
from tests.support.clients import PASSWORD, ApiClient, make_marker_dataset, make_zip

TASK = {"state": "done", "progress": 1, "error": None, "owner": "ingrid", "created_at": "2026-05-01T10:00:00Z"}
SPLITS = {name: {"images": 2, "crowns": [6]} for name in ("train", "val")}


def make_dataset(name):
    return TASK | {"id": name, "name": name, "classes": ["red"], "splits": SPLITS, "warnings": []}


def make_evaluation(model, on, bias=0.0, blue_recall=1.0):
    def make_scores(**values):
        return {name: {"value": value, "low": None, "high": None} for name, value in values.items()}

    outcome = {
        "scores": make_scores(relative_bias=bias),
        "species": {"blue": make_scores(labelled=7, recall=blue_recall)},
    }
    request_body = {"model": model, "dataset": on, "dataset_name": on, "any_species": False}
    return TASK | request_body | outcome | {"id": on, "name": f"{model} on {on}", "warnings": []}


def stub_task_lists(page, **lists):
    """Stub the lists of tasks, each of which would take a worker many seconds."""
    for kind, tasks in lists.items():
        patch_response(page, f"**/v1/{kind}?limit=*", lambda _, kind=kind, tasks=tasks: {kind: tasks})


@pytest.fixture
def promoted_versions(admin, markers):
    """Two versions that were promoted in turn."""
    versions = [admin.upload_model(markers, "line") for _ in range(2)]
    for version in versions:
        admin.request_json("POST", f"/v1/versions/{version['id']}/promote")
    yield versions
    while admin.post("/v1/versions/rollback").is_success:
        pass


def test_a_rollback_whose_target_has_changed_is_refused(admin, open_page, promoted_versions):
    with open_page("models", admin) as page:
        click_button(page, f"Roll back to {promoted_versions[0]['reference']}")
        admin.request_json("DELETE", f"/v1/versions/{promoted_versions[0]['id']}")
        click_button(page, "Yes, roll back")
        expect(page.get_by_role("alert")).to_contain_text("Nothing was rolled back")
        assert admin.request_json("GET", "/v1/versions")["default"] == promoted_versions[1]["reference"]


def test_deletion_dialog_lists_what_is_lost(admin, open_page, promoted_versions):
    with open_page("models", admin) as page:
        stub_task_lists(page, evaluations=[make_evaluation(promoted_versions[0]["reference"], "ridge")])
        click_button(page, f"Delete {promoted_versions[0]['reference']}")
        for loss in "scores and reports on ridge", "no longer be adapted", "That rollback will go to crowns@":
            expect(page.get_by_role("dialog")).to_contain_text(loss)


def test_with_a_model_given_at_start_up_a_promotion_claims_no_change(admin, open_page, marker_model):
    catalog = admin.request_json("GET", "/v1/versions") | {"pinned": True}
    with open_page("models", admin) as page:
        page.route(re.compile(r"/v1/versions(/\w+/promote)?$"), lambda route: route.fulfill(json=catalog))
        page.reload()
        click_button(page, f"Promote {marker_model}")
        click_button(page, "Yes, promote it")
        expect(page.locator("#toast")).to_contain_text(f"{catalog['default']} stays in use here")


def test_promotion_dialog_lists_warnings_of_every_evaluation(admin, open_page, marker_model):
    with open_page("models", admin) as page:
        stub_task_lists(
            page,
            evaluations=[
                make_evaluation(marker_model, "ridge", blue_recall=0),
                make_evaluation(marker_model, "valley", bias=0.23),
            ],
        )
        click_button(page, f"Promote {marker_model}")
        expect(page.get_by_role("dialog")).to_contain_text("On valley it counts 23% too many")
        expect(page.get_by_role("dialog")).to_contain_text("On ridge it finds none of the 7 labelled blue")


def test_scores_survive_dataset_deletion_and_selection_survives_reload(admin, open_page, marker_model):
    with open_page("models", admin) as page:
        stub_task_lists(
            page, datasets=[make_dataset("ridge")], evaluations=[make_evaluation(marker_model, "valley", bias=0.23)]
        )
        page.get_by_label("Dataset").select_option(label="valley (deleted)")
        page.reload()
        expect(page.get_by_role("table", name="Scores")).to_contain_text("+23.0%")


def test_double_click_starts_one_evaluation_which_can_be_cancelled(admin, open_page, marker_model):
    evaluations = []

    def start_evaluation(route):
        evaluations.append(make_evaluation(marker_model, "ridge") | {"state": "running", "scores": None})
        route.fulfill(json={})

    with open_page("models", admin) as page:
        stub_task_lists(page, datasets=[make_dataset("ridge")], evaluations=evaluations)
        page.route("**/v1/evaluations", start_evaluation)
        page.get_by_role("button", name=f"Score {marker_model}").dblclick()
        click_button(page, f"Cancel {marker_model} on ridge")
        with page.expect_request("**/v1/evaluations/ridge/cancel"):
            click_button(page, "Yes, cancel it")
        assert len(evaluations) == 1


def test_a_model_upload_shows_progress_and_its_error_on_another_page(admin, open_page):
    with open_page("models", admin) as page:
        intercepted = intercept_requests(page, "**/v1/versions")
        fill_fields(page, {"Model file": make_file("oaks.onnx", b"\xff text")})
        with page.expect_request(lambda request: request.method == "POST"):
            click_button(page, "Upload model")
        click_link(page, "Users")
        expect(page.get_by_role("progressbar", name="Upload of oaks.onnx")).to_be_visible()
        intercepted[0].continue_()
        expect(page.get_by_role("alert")).to_contain_text("oaks.onnx is not an ONNX file")


def test_training_form_selects_a_newly_uploaded_dataset(admin, open_page):
    datasets = [make_dataset("ridge")]

    def fulfill_upload(route):
        datasets.insert(0, make_dataset("ridge (2)"))
        route.fulfill(json=datasets[0])

    with open_page("training", admin) as page:
        stub_task_lists(page, datasets=datasets)
        page.route("**/v1/datasets", fulfill_upload)
        fill_fields(page, {"Dataset file": make_file("ridge.zip", make_zip(make_marker_dataset()))})
        click_button(page, "Upload dataset")
        expect(page.get_by_label("Dataset", exact=True)).to_have_value("ridge (2)")


def test_run_page_uses_field_labels_and_omits_link_to_deleted_version(admin, open_page):
    run = {"name": "oaks", "model": "oaks@1", "warnings": ["Raise `imgsz`, or set `gsd_m`."], "epochs": []}
    with open_page("account", admin) as page:
        page.route("**/v1/runs/1", lambda route: route.fulfill(json=TASK | run | {"hyperparameters": {"without": []}}))
        page.evaluate("location.hash = '#/training/1'")
        expect(page.get_by_text("It made oaks@1, which has since been deleted.")).to_be_visible()
        expect(page.get_by_text("Raise “Tile size”, or set “Ground resolution”.")).to_be_visible()


def test_a_log_export_uses_the_filters_as_typed_and_a_reload_keeps_them(admin, user, open_page):
    user.request_json("POST", "/v1/keys", json={"name": "laptop"})
    with open_page("logs", admin) as page:
        fill_fields(page, {"User": user.name})
        page.get_by_label("Action", exact=True).select_option("key.create")
        assert [row["action"] for row in download_csv(page, "Export as CSV", "button")] == ["key.create"]
        page.reload()
        expect(page.get_by_role("row")).to_have_count(2)
        expect(page.get_by_label("Action", exact=True)).to_have_value("key.create")


def test_sign_in_filter_excludes_refused_sign_ins(admin, user, open_page):
    admin.request_json("PATCH", f"/v1/users/{user.id}", json={"disabled": True})
    assert not ApiClient(user.server).post("/v1/session", json={"name": user.name, "password": PASSWORD}).is_success
    with open_page(f"logs?user={user.name}", admin) as page:
        expect(page.get_by_role("table")).to_contain_text("sign_in.refused")
        page.get_by_label("Action", exact=True).select_option("sign_in")
        assert [row["action"] for row in download_csv(page, "Export as CSV", "button")] == ["sign_in"]


def test_training_form_reports_a_deleted_dataset_and_start_model_and_selects_no_other(admin, open_page, marker_model):
    datasets = [make_dataset("ridge"), make_dataset("valley")]
    catalog = admin.request_json("GET", "/v1/versions")
    catalog["versions"] = [version | {"has_weights": bool(version["id"])} for version in catalog["versions"]]
    with open_page("training", admin) as page:
        page.route("**/v1/versions", lambda route: route.fulfill(json=catalog))
        stub_task_lists(page, datasets=datasets)
        fill_fields(page, {"Model name": "oaks"})
        page.get_by_label("Start from").select_option(label=marker_model)
        del datasets[0]
        catalog["versions"] = [version for version in catalog["versions"] if version["reference"] != marker_model]
        click_button(page, "Start training")
        expect(page.get_by_role("alert")).to_have_text(
            [
                "Dataset: ridge has been deleted. Choose another.",
                f"Start from: {marker_model} has been deleted. Choose another.",
            ]
        )


def test_a_rejected_value_is_reported_beside_its_field_by_its_label(admin, open_page, check_layout):
    with open_page("training", admin) as page:
        stub_task_lists(page, datasets=[make_dataset("0" * 32)])
        page.get_by_text("Hyperparameters").click()
        fill_fields(page, {"Model name": "oaks", "Seed": 2**40})
        page.get_by_text("Hyperparameters").click()
        click_button(page, "Start training")
        expect(page.locator(".field", has=page.get_by_label("Seed")).get_by_role("alert")).to_contain_text("“Seed”")
        expect(page.get_by_label("Seed")).to_be_focused()
        check_layout(page, "field-error")

        page.get_by_label("Network").select_option("yolo11n")
        click_button(page, "Start training")
        expect(page.get_by_role("alert")).to_contain_text("“Start from” is a YOLOv8n")


def test_survey_form_shows_a_promoted_model_at_once(admin, open_page, marker_model):
    with open_page("surveys", admin) as page:
        selected = page.get_by_label("Model", exact=True).locator(":checked")
        expect(selected).to_contain_text("crowns@")
        versions = admin.request_json("GET", "/v1/versions")["versions"]
        version_id = next(version["id"] for version in versions if version["reference"] == marker_model)
        admin.request_json("POST", f"/v1/versions/{version_id}/promote")
        defaults = {admin.request_json("GET", "/v1/models")["models"][0]["name"] for _ in range(10)}
        page.evaluate("dispatchEvent(new Event('focus'))")
        expect(selected).to_contain_text(marker_model)
    admin.request_json("POST", "/v1/versions/rollback")
    assert defaults == {"dots"}


def test_grants_and_key_scopes_are_set_in_the_console(admin, user, open_page, check_layout):
    with open_page("users", admin) as page:
        page.get_by_role("row", name=user.name).get_by_role("button", name="Grant URLs").click()
        fill_fields(page, {"May read imagery under": "s3://imagery/a, b, https://tiles.example/,"})
        check_layout(page, "grants")
        click_button(page, "Save grants")
        expect(page.get_by_role("dialog")).to_have_count(0)
    expected = {"read": ["s3://imagery/a, b/", "https://tiles.example/"], "write": []}
    assert user.request_json("GET", "/v1/grants") == expected
    with open_page("account", user) as page:
        fill_fields(page, {"What it is for": "dashboard"})
        page.get_by_label("It may use").select_option(label="Reading")
        click_button(page, "Create key")
        expect(page.get_by_role("row", name="dashboard")).to_contain_text("Reading")
        check_layout(page, "scoped-key")
