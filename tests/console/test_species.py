"""Naming species in the console."""

from playwright.sync_api import expect

from tests.console.steps import click_button, get_image_resource
from tests.support.species import create_mixed_stand_job, get_true_species, install_backbone


def test_trees_are_named_from_examples_and_uncertain_ones_are_offered(
    server, user, marker_model, open_page, check_layout, tmp_path
):
    install_backbone(server)
    job = create_mixed_stand_job(user, marker_model, tmp_path)
    trees = user.get_result(job).json()["trees"]
    edits = [
        {"op": "rename", "id": tree["id"], "species": species}
        for species in ("oak", "birch")
        for tree in [tree for tree in trees if get_true_species(tree["box"]) == species][:5]
    ]
    user.request_json("POST", f"/v1/jobs/{job['id']}/images/0/edits", json={"revision": 0, "edits": edits})
    with open_page(f"surveys/{job['id']}", user) as page:
        table = page.get_by_role("table", name="Trees by species")
        expect(page.locator(".total")).to_contain_text("Plausible range: 50 to 71 trees")
        click_button(page, "Name all trees")
        expect(table.get_by_role("row", name="oak")).to_contain_text("26")
        expect(page.locator(".uncertain-trees img")).to_have_count(12)
        check_layout(page, "species")

        uncertain = next(
            tree for tree in get_image_resource(user, job, "species")["least_certain"] if tree["species"] == "oak"
        )
        click_button(page, f"Tree {uncertain['id']} is oak")
        expect(page.get_by_text("Your examples: 6 oak, 5 birch.")).to_be_visible()
        click_button(page, "Undo naming")
        expect(table.get_by_role("row", name="red")).to_contain_text("49")
        expect(page.locator(".uncertain-trees")).to_have_count(0)
