"""Deltas and anchors give back exactly the weights that went in, or are refused."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from russet.weights import deltas
from russet.weights.anchors import open_anchor, write_anchor
from russet.weights.deltas import Delta, DeltaWriter
from russet.weights.planes import Mismatch, digest_of, float32_to_bf16
from russet.weights.updates import stage_anchor, stage_deltas


def encoded(old, new):
    """Return the delta between two versions of a model with one tensor."""
    writer = DeltaWriter()
    writer.add(0, old, new)
    return writer.finish(digest_of({"w": old}), digest_of({"w": new}))


def applied(path, data, old, new):
    """Apply the delta `data` to a copy of `old` as a worker would, checking it against the digest of `new`."""
    path.write_bytes(data)
    result = old.copy()
    for patch in stage_deltas([Delta(path)], {"w": old.shape}, lambda _: old.copy(), digest_of({"w": new})):
        result[slice(None) if patch.positions is None else patch.positions] = patch.values
    return result


def random_pair(size, share, seed=0):
    """Return random bits, and a copy with about `share` of them replaced."""
    rng = np.random.default_rng(seed)
    old, other = rng.integers(0, 1 << 16, (2, size), dtype=np.uint16)
    return old, np.where(rng.random(size) < share, other, old)


@given(st.integers(1, 3000), st.sampled_from([0, 0.001, 0.05, 0.5, 1]), st.integers(0, 99))
def test_any_bits_survive_a_delta(tmp_path_factory, size, share, seed):
    old, new = random_pair(size, share, seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deltas, "BLOCK", 1000)
        assert (applied(tmp_path_factory.getbasetemp() / "delta", encoded(old, new), old, new) == new).all()


@given(st.sampled_from([1e-7, 1e-6, 1e-5, 1e-3]), st.sampled_from([0.01, 0.2]), st.integers(0, 99))
def test_a_training_step_survives_on_either_plane(tmp_path_factory, rate, spread, seed):
    rng = np.random.default_rng(seed)
    path = tmp_path_factory.getbasetemp() / "delta"
    before = rng.normal(0, spread, 20_000).astype(np.float32)
    after = before + rng.normal(0, rate, len(before)).astype(np.float32)
    for form in (float32_to_bf16, lambda values: (values * 3000).astype(np.int64).astype(np.uint8)):
        old, new = form(before), form(after)
        assert (applied(path, encoded(old, new), old, new) == new).all()


@given(st.sampled_from([1, 40, 10_000]), st.integers(0, 99))
def test_tensors_that_share_frames_survive_in_any_order_and_from_several_writers(tmp_path_factory, frame, seed):
    rng = np.random.default_rng(seed)
    path = tmp_path_factory.getbasetemp() / "delta"
    old, new = {}, {}
    writers = [DeltaWriter(), DeltaWriter()]
    for name in "abcdefgh":
        before = rng.normal(0, 0.1, rng.integers(1, 9000)).astype(np.float32)
        after = before + rng.normal(0, rng.choice([0, 1e-6, 3e-6, 1e-2]), len(before)).astype(np.float32)
        form = float32_to_bf16 if name < "g" else lambda values: (values * 3000).astype(np.int64).astype(np.uint8)
        old[name], new[name] = form(before), form(after)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deltas, "CHANGES_PER_FRAME", frame)
        for place in rng.permutation(8):
            rng.choice(writers).add(place, old[sorted(old)[place]], new[sorted(old)[place]])
    path.write_bytes(writers[0].finish("", "", others=writers[1:]))
    shapes = {name: bits.shape for name, bits in old.items()}
    delta = Delta(path)
    for _ in range(2):
        result = {name: bits.copy() for name, bits in old.items()}
        for patch in stage_deltas([delta], shapes, lambda name: old[name].copy(), digest_of(new)):
            result[patch.name][slice(None) if patch.positions is None else patch.positions] = patch.values
        assert digest_of(result) == digest_of(new)


def test_gaps_wider_than_two_bytes_survive(tmp_path):
    old = np.zeros(deltas.BLOCK + 10, np.uint16)
    new = old.copy()
    new[[0, 70_000, deltas.BLOCK - 1, deltas.BLOCK + 9]] = [1, 0xFFFF, 0x8000, 0x7FFF]
    assert (applied(tmp_path / "delta", encoded(old, new), old, new) == new).all()


def test_small_steps_take_under_two_bytes_each():
    old, _ = random_pair(1_000_000, 0)
    rng = np.random.default_rng(1)
    new = old + rng.choice([0, 1, 0xFFFF], len(old), p=[0.99, 0.005, 0.005]).astype(np.uint16)
    assert len(encoded(old, new)) < 2 * np.count_nonzero(old != new)


@given(st.integers(0, 10**6), st.integers(0, 255))
def test_a_damaged_delta_never_gives_other_weights(tmp_path_factory, place, flip):
    old, new = random_pair(2000, 0.05)
    data = bytearray(encoded(old, new))
    if flip:
        data[place % len(data)] ^= flip
    else:
        del data[place % len(data) :]
    try:
        result = applied(tmp_path_factory.getbasetemp() / "damaged", data, old, new)
    except Mismatch:
        result = new
    assert (result == new).all()


@pytest.mark.parametrize(("indices", "fault"), [([0, 0], "a block twice"), ([0, 1], "more tensors")])
def test_a_delta_with_blocks_that_the_model_has_no_place_for_is_refused(tmp_path, indices, fault):
    old, new = random_pair(2000, 0.05)
    writers = [DeltaWriter(), DeltaWriter()]
    for writer, index in zip(writers, indices, strict=True):
        writer.add(index, old, new)
    with pytest.raises(Mismatch, match=fault):
        applied(tmp_path / "delta", writers[0].finish("", "", others=writers[1:]), old, new)


def test_a_delta_on_other_weights_is_noticed(tmp_path):
    old, new = random_pair(2000, 0.05)
    wrong = old.copy()
    wrong[np.flatnonzero(old == new)[0]] ^= 1
    with pytest.raises(Mismatch, match="digest"):
        applied(tmp_path / "delta", encoded(old, new), wrong, new)


@pytest.mark.parametrize("damage", [lambda data: data[:-2], lambda data: data[:5], lambda data: data[:-1] + b"\x07"])
def test_a_damaged_anchor_is_noticed(tmp_path, damage):
    tensors = {"w": np.arange(6, dtype=np.uint16).reshape(2, 3)}
    path = tmp_path / "anchor"
    with path.open("wb") as file:
        write_anchor(file, {"w": (2, 3)}, tensors.values(), digest_of(tensors))
    assert (open_anchor(path)["w"] == tensors["w"]).all()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(Mismatch):
        stage_anchor(path, {"w": (2, 3)}, digest_of(tensors))
