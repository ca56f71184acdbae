"""Copying checkpoints to the store."""

from russet.run.backups import Uploader
from russet.run.folder import RunFolder
from russet.trainer.checkpoints import Checkpoints, Manifest
from russet.weights.stores import FolderStore, StoreError


def test_a_last_upload_that_fails_fails_the_run_and_leaves_the_one_before(tmp_path):
    class Failing(FolderStore):
        broken = False

        def put(self, key, source):
            if self.broken and key.endswith("manifest.json"):
                raise StoreError("The store is down.")
            super().put(key, source)

    def write(folder):
        (folder / "shard").write_text(folder.name)
        return [{"shard": folder.name}]

    store = Failing(tmp_path / "store")
    folder = RunFolder(tmp_path)
    failures = []
    for step in (1, 2, 3):
        store.broken = step == 3
        uploader = Uploader(store, folder, 1, failures.append)
        uploader.offer(Checkpoints(folder.checkpoints).save(Manifest(step=step), write))
        uploader.close()
    assert [key for key in store.sizes("checkpoints/") if "manifest" in key] == [
        "checkpoints/00000001-000002/manifest.json"
    ]
    assert len(failures) == 1
    assert "not in the store: The store is down" in failures[0]
