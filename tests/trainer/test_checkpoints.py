import errno
import os
import resource

import numpy as np
import pytest
import torch

from russet.errors import UserError
from russet.trainer import checkpoints as module
from russet.trainer.checkpoints import CheckpointFailed, Checkpoints, Manifest, write_arrays, write_shards


def state(value):
    return {"a": torch.full([100], value), "b": torch.full([1 << 20], value)}


def saver(value):
    return lambda folder: [write_shards(folder, state(value))]


@pytest.fixture
def checkpoints(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "SHARD_BYTES", 1000)
    made = Checkpoints(tmp_path)
    made.save(Manifest(step=1), saver(1.0))
    return made


def holds(checkpoints, step):
    latest = checkpoints.latest()
    tensors = dict(latest.tensors())
    return latest.manifest.step == step and all(torch.equal(tensors[key], state(float(step))[key]) for key in "ab")


def test_the_checkpoint_before_survives_a_disk_that_fills(checkpoints, tmp_path):
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, limit[1]))
    try:
        with pytest.raises(CheckpointFailed, match="The one before is intact"):
            checkpoints.save(Manifest(step=2), saver(2.0))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert holds(checkpoints, 1)
    assert len(list(tmp_path.iterdir())) == 1


def test_one_that_a_crash_left_without_a_manifest_is_ignored_and_cleared(checkpoints, tmp_path):
    (tmp_path / "000002").mkdir()
    (tmp_path / "000002" / "shard-0000.safetensors").write_bytes(b"half")
    assert holds(checkpoints, 1)
    checkpoints.save(Manifest(step=3), saver(3.0))
    assert holds(checkpoints, 3)
    assert len(list(tmp_path.iterdir())) == 1


def test_a_flipped_byte_is_not_resumed_from(checkpoints):
    path = checkpoints.latest().folder / "shard-000-0001.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    with pytest.raises(UserError, match="damaged"):
        list(checkpoints.latest().tensors())


def test_a_failed_checkpoint_whose_manifest_cannot_be_deleted_keeps_its_shards(tmp_path, monkeypatch):
    unlink = os.unlink

    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    def write(folder):
        shards = write_arrays(folder, {"a": np.ones(2)})
        monkeypatch.setattr("russet.trainer.checkpoints.fsync_path", fail)
        monkeypatch.setattr(os, "unlink", lambda path, **at: (fail if "manifest" in str(path) else unlink)(path, **at))
        return [shards]

    with pytest.raises(CheckpointFailed):
        Checkpoints(tmp_path).save(Manifest(step=1), write)
    assert dict(Checkpoints(tmp_path).latest().arrays())["a"].tolist() == [1, 1]
