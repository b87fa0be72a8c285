"""Naming a job's species over HTTP."""

from tests.support.species import create_mixed_stand_job, get_true_species, install_backbone


def test_species_are_named_corrected_reused_and_undone(service, admin, stored_markers, tmp_path):
    install_backbone(service)
    user = admin.create_user()
    job, next_job = (create_mixed_stand_job(user, stored_markers, tmp_path, seed) for seed in range(2))
    path, next_path = (f"/v1/jobs/{created['id']}/images/0" for created in (job, next_job))

    def list_named_pairs(named_job, **query):
        return {
            (get_true_species(tree["box"]), tree["species"])
            for tree in user.get_result(named_job, **query).json()["trees"]
        }

    def rename_examples(species):
        ids = [tree["id"] for tree in user.get_result(job).json()["trees"] if get_true_species(tree["box"]) == species]
        edits = [{"op": "rename", "id": id, "species": species} for id in ids[:5]]
        revision = user.request_json("GET", f"{path}/species")["revision"]
        user.request_json("POST", f"{path}/edits", json={"revision": revision, "edits": edits})

    assert "no examples" in user.post(f"{path}/species", json={}).json()["detail"]
    assert user.get(f"{path}/classifier").status_code == 404
    rename_examples("oak")
    rename_examples("birch")
    queued = user.post(f"{path}/species", json={})
    assert queued.status_code == 202
    user.wait_for_task("classifications", queued.json()["task"])
    assert list_named_pairs(job) == {("oak", "oak"), ("birch", "birch"), ("dead", "red")}
    assert {species for _, species in list_named_pairs(job, corrected=False)} == {"red"}

    rename_examples("dead")
    naming = user.post(f"{path}/species", json={})
    assert (naming.status_code, naming.json()["examples"]) == (200, {"oak": 5, "birch": 5, "dead": 5})
    probabilities = [tree["species_probability"] for tree in user.get_result(job).json()["trees"]]
    assert [tree["species_probability"] for tree in naming.json()["least_certain"]] == sorted(probabilities)[:12]
    expected = {("oak", "oak"), ("birch", "birch"), ("dead", "dead")}
    assert list_named_pairs(job) == expected

    assert user.put(f"{next_path}/classifier", content=b"{}").status_code == 422
    uploaded = user.request_json("PUT", f"{next_path}/classifier", content=user.get(f"{path}/classifier").content)
    user.wait_for_task("classifications", uploaded["task"])
    assert list_named_pairs(next_job) == expected

    assert admin.create_user().delete(f"{path}/species").status_code == 404
    assert user.request_json("DELETE", f"{path}/species")["classifier_species"] is None
    assert user.get_result(job).json()["counts"] == {"red": 45, "blue": 0, "oak": 5, "birch": 5, "dead": 5}
