"""Every release's programs still work, and its runs still open."""

import tarfile

import orjson
import pytest

from russet.host.redis_server import choose_url
from russet.weights.anchors import open_anchor
from russet.weights.planes import digest_of
from tests.support.release import RELEASED, interface

releases = pytest.mark.parametrize("release", sorted(RELEASED.iterdir()), ids=lambda path: path.name)


@releases
def test_every_name_in_a_released_interface_still_exists(release):
    promised = set(orjson.loads((release / "interface.json").read_bytes()))
    assert promised
    assert promised - set(interface()) == set()


@releases
def test_a_run_that_a_release_stored_exports_the_same_weights_and_resumes(release, run):
    with tarfile.open(release / "run.tar.xz") as archive:
        archive.extractall(run.root, filter="data")
    stored = orjson.loads((run.dir / "run.json").read_bytes())
    (run.dir / "run.json").write_bytes(orjson.dumps(stored | {"redis_url": choose_url(None)}))  # For a free port.
    before = run.summary()
    run.command("export", "--version", 2, run.root / "again")
    exports = (open_anchor(run.root / name / "model.safetensors") for name in ("version-2", "again"))
    assert len(set(map(digest_of, exports))) == 1

    run.train(train__steps=5)
    after = run.finish()
    assert (after.steps, after.term, after.prompts.enqueued) == (5, 2, before.prompts.enqueued)
    assert len(set(run.trained_ids())) == after.prompts.trained == before.prompts.trained + 8
