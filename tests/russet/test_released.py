"""Every release's programs still work, and its runs still open."""

import tarfile

import numpy as np
import orjson
import pytest
from safetensors.torch import load_file

from russet.host.redis_server import choose_url
from tests.support.release import RELEASED, interface

releases = pytest.mark.parametrize("release", sorted(RELEASED.iterdir()), ids=lambda path: path.name)


@releases
def test_every_name_in_a_released_interface_still_exists(release):
    promised = set(orjson.loads((release / "interface.json").read_bytes()))
    assert promised
    assert promised - set(interface()) == set()


def weights_of(export):
    """Return the values of each of an export's tensors."""
    policy = export / "policy.npz"
    tensors = np.load(policy) if policy.exists() else load_file(export / "model.safetensors")
    return {name: tensor.tolist() for name, tensor in tensors.items()}


@pytest.mark.parametrize("stored_run", sorted(RELEASED.glob("*/*.tar.xz")), ids=lambda path: "/".join(path.parts[-2:]))
def test_a_run_that_a_release_stored_exports_the_same_weights_and_resumes(stored_run, run):
    with tarfile.open(stored_run) as archive:
        archive.extractall(run.root, filter="data")
    stored = orjson.loads((run.dir / "run.json").read_bytes())
    (run.dir / "run.json").write_bytes(orjson.dumps(stored | {"redis_url": choose_url(None)}))  # For a free port.
    before = run.summary()
    run.command("export", "--version", 2, run.root / "again")
    assert weights_of(run.root / "again") == weights_of(run.root / "version-2")

    run.train(train__steps=5)
    after = run.finish()
    enqueued = 5 * 4 if stored_run.name == "control.tar.xz" else before.prompts.enqueued  # Segments are made to order.
    assert (after.steps, after.term, after.prompts.enqueued) == (5, 2, enqueued)
    assert len(set(run.trained_ids())) == after.prompts.trained == before.prompts.trained + 8
