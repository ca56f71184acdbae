"""Only one trainer at a time can change a run's store."""

import io

import pytest

from russet.errors import UserError
from russet.weights.ownership import ClaimedStore
from russet.weights.stores import FolderStore, StoreError


def test_a_live_trainer_keeps_another_out_and_one_that_has_ended_does_not(tmp_path):
    first, second = ClaimedStore(FolderStore(tmp_path), "a"), ClaimedStore(FolderStore(tmp_path), "b")
    assert first.wait_until_free() == second.wait_until_free() == 0
    first.claim(1, 3, pytest.fail)
    with pytest.raises(UserError, match="Another trainer has just taken"):
        second.claim(1, 3, pytest.fail)
    with pytest.raises(UserError, match="Another trainer is driving"):
        second.wait_until_free()
    first.release()
    assert second.wait_until_free() == 1


def test_a_trainer_that_wakes_after_a_takeover_changes_nothing(tmp_path):
    sleeper = ClaimedStore(FolderStore(tmp_path), "z")
    successor = ClaimedStore(FolderStore(tmp_path), "a")
    lost = []
    sleeper.claim(1, 0.3, lambda: lost.append(True))
    sleeper._stop_renewing.set()
    successor.claim(successor.wait_until_free() + 1, 30, pytest.fail)
    successor.put("weights/x", io.BytesIO(b"new"))
    for change in (lambda: sleeper.put("weights/x", io.BytesIO(b"old")), lambda: sleeper.delete("weights/x")):
        with pytest.raises(StoreError, match="later trainer"):
            change()
    successor.release()
    assert (successor.get("weights/x"), bool(lost)) == (b"new", True)
