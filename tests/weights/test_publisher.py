"""The publisher uploads versions in order, prunes old ones and retries a failing store."""

import numpy as np
import pytest

from russet.errors import UserError
from russet.weights import chain
from russet.weights.anchors import open_anchor
from russet.weights.config import WeightsSection
from russet.weights.publisher import Publisher
from russet.weights.rebuild import rebuild
from russet.weights.stores import FolderStore, StoreError
from tests.support.runs import until


def weights(step):
    """Return a source of one tensor, in which each step changes one more value."""
    bits = np.arange(20_000, dtype=np.uint16)
    bits[:step] += 1
    return lambda: [("w", bits)]


def newest_anchor(objects):
    return max(stored.version for stored in objects if stored.kind == "anchor")


def test_every_retained_version_can_be_rebuilt_and_older_ones_are_pruned(tmp_path):
    store = FolderStore(tmp_path / "store")
    heads, failures = [], []
    config = WeightsSection(anchor_every=3, keep_anchors=2)
    publisher = Publisher(store, config, tmp_path, 5, lambda *head: heads.append(head), failures.append)
    for step in range(11):
        assert publisher.publish(weights(step)) == step
        until(lambda step=step: heads and newest_anchor(heads[-1][1]) == step // 3 * 3)
        until(lambda step=step: heads[-1][0] == step)
    assert publisher.close()
    objects = chain.from_listing(store.sizes("weights/"))
    assert (heads[-1], failures) == ((10, objects), [])
    assert sorted({stored.version for stored in objects}) == [6, 7, 8, 9, 10]
    for version in range(6, 11):
        rebuild(objects, version, store.url, tmp_path / "out")
        assert (open_anchor(tmp_path / "out")["w"] == weights(version)()[0][1]).all()
    with pytest.raises(UserError, match="versions 6 to 10"):
        rebuild(objects, 5, store.url, tmp_path / "out")
    assert Publisher(store, config, tmp_path, 5, print, print, above=5).version == 10


@pytest.mark.parametrize(("outages", "expected"), [(1, [0, 1]), (10**6, [])])
def test_a_failing_store_is_retried_and_the_head_never_skips_ahead(tmp_path, outages, expected):
    class Flaky(FolderStore):
        calls = 0

        def put(self, key, source):
            self.calls += 1
            if self.calls <= outages:
                source.read()
                raise StoreError("The store is down.")
            super().put(key, source)

    store = Flaky(tmp_path / "store")
    heads, failures = [], []
    publisher = Publisher(store, WeightsSection(), tmp_path, 0.5, lambda head, _: heads.append(head), failures.append)
    publisher.publish(weights(0))
    publisher.publish(weights(1))
    until(lambda: failures or len(heads) == 2)
    assert publisher.close() == bool(expected)
    assert heads == expected
    assert ["The store is down" in failure for failure in failures] == ([] if expected else [True])
    # A retry that began where the failed try stopped reading would store an empty object.
    assert [stored.bytes > 100 for stored in chain.from_listing(store.sizes("weights/"))] == [True] * len(expected)
