"""A real publisher and store, with a follower at the other end."""

import numpy as np
import pytest

from russet.consumers import weight_sync as following
from russet.consumers.fetcher import Fetcher
from russet.consumers.weight_sync import WeightSync
from russet.queues.messages import Head
from russet.run.specs import HeadWriter
from russet.weights.config import WeightsSection
from russet.weights.publisher import Publisher
from russet.weights.stores import FolderStore
from tests.support.messages import SPEC
from tests.support.runs import until


def weights(step):
    bits = np.arange(20_000, dtype=np.uint16)
    bits[:step] += 1
    return bits


class Line:
    """Stands where the engine and the worker's link to Redis do."""

    def __init__(self, folder):
        self.folder, self.store, self.shapes = folder, FolderStore(folder / "store"), {"w": (20_000,)}
        self.bits, self.head, self.problems = np.zeros(20_000, np.uint16), None, []
        self.begin(term=1)
        self.follower = WeightSync(self, self, SPEC.digest, folder, Fetcher(folder / "cache", 10**6))

    def begin(self, term):
        self.writer = HeadWriter(Head(term=term, spec=SPEC), self.store)
        self.publisher = Publisher(self.store, WeightsSection(), self.folder, 5, self.announce, pytest.fail)
        self.shown = True

    def announce(self, version, links):
        self.writer.set_version(version, links)
        if self.shown:
            self.head = self.writer.build()

    def publish(self, *steps):
        for step in steps:
            version = self.publisher.publish(lambda step=step: [("w", weights(step))])
            until(lambda version=version: self.writer.build().version == version)

    def holds(self, version, step):
        until(lambda: self.follower.apply() or self.follower.version == version, 20)
        return (self.bits == weights(step)).all()

    def read(self, name):
        return self.bits.copy()

    def write(self, patch):
        self.bits[slice(None) if patch.positions is None else patch.positions] = patch.values

    def report(self, problem=None, needs_anchor=False):
        self.problems += [problem] if problem else []
        if needs_anchor:
            self.publisher.repair()

    def wake(self):
        pass


@pytest.fixture
def line(tmp_path, monkeypatch):
    monkeypatch.setattr(following, "RETRY_AFTER", 0.05)
    made = Line(tmp_path)
    yield made
    made.follower.close()


def test_a_worker_at_7_follows_a_trainer_that_resumed_from_5(line):
    line.publish(*range(8))
    assert line.holds(version=7, step=7)
    line.publisher.close()
    line.begin(term=2)
    line.publish(5, 60)
    assert line.holds(version=9, step=60)
    assert line.problems == []


@pytest.mark.parametrize("fault", ["missing", "flipped", "memory"])
def test_a_bad_delta_or_a_bad_bit_is_noticed_and_repaired(line, fault):
    line.publish(0, 1)
    assert line.holds(version=1, step=1)
    line.shown = False
    line.publish(2, 3)
    (path,) = (line.folder / "store" / "weights").glob("00000002-*")
    if fault == "missing":
        path.unlink()
    elif fault == "flipped":
        data = bytearray(path.read_bytes())
        data[-8] ^= 0x55
        path.write_bytes(data)
    else:
        line.bits[-1] ^= 1
    line.shown, line.head = True, line.writer.build()
    assert line.holds(version=3, step=3)
    assert line.problems
