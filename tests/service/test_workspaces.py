"""The files that a worker keeps on its own machine."""

from crowncount.service.store.tables import ADMIN_KEY_USER, Task
from crowncount.service.tasks.cleanup import clean_up_store
from crowncount.service.tasks.training.datasets import _extract_zip
from tests.support.clients import make_zip


def test_cleanup_keeps_cached_dataset_that_a_run_uses(store):
    tasks = [
        Task(id="used", kind="dataset", state="done"),
        Task(id="idle", kind="dataset", state="done"),
        Task(id="run", kind="run", state="running", spec={"dataset": "used"}),
    ]
    with store.database.open_session() as session:
        for task in tasks:
            task.user_id, task.name = ADMIN_KEY_USER, task.id
            session.add(task)
            (store.files.cache_directory / "tasks" / task.id).mkdir(parents=True)
    clean_up_store(store)
    assert sorted(directory.name for directory in store.files.cache_directory.glob("tasks/*")) == ["run", "used"]


def test_zip_member_names_are_decoded_correctly(tmp_path):
    content = make_zip({"a/XXXXXX.jpg": "", "a\\Y.jpg": "", "a/├⌐.jpg": ""})
    unmarked = content.replace(b"XXXXXX", "杉林".encode()).replace(b"Y.jpg", "é.jpg".encode("cp437"))
    (tmp_path / "a.zip").write_bytes(unmarked)
    directory = _extract_zip(tmp_path / "a.zip", tmp_path / "out")
    assert {file.name for file in directory.glob("a/*")} == {"杉林.jpg", "é.jpg", "├⌐.jpg"}
