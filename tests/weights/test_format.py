"""A slow decoder that follows the written description of a delta, to prove that the description is right."""

import io

import numpy as np
import pytest
import safetensors.numpy
import zstandard

from russet.weights.deltas import DeltaWriter
from russet.weights.planes import float32_to_bf16


def decompressed(data):
    return io.BytesIO(zstandard.ZstdDecompressor().stream_reader(data).read())


def bits_of(data):
    return "".join(f"{byte:08b}" for byte in data)


def stepped(value, code):
    """Return a 16-bit value after the step that a zigzag code stands for."""
    return (value + (-(code + 1) // 2 if code % 2 else code // 2)) % 65536


def apply_dense(frame, values):
    stream = decompressed(frame)
    low, high = stream.read(len(values)), stream.read(len(values))
    values[:] = [stepped(value, a + 256 * b) for value, a, b in zip(values, low, high, strict=True)]


def apply_sparse(frame, rows, tensors):
    gap_bits, pivot = frame[:2]
    stream = decompressed(frame[2:])
    count = sum(row[2] for row in rows)
    symbols = stream.read(2 * count)
    numbers = [int.from_bytes(stream.read(4), "little") if symbol == 255 else symbol for symbol in symbols]
    gaps = [number << gap_bits for number in numbers[:count]]
    for byte in range(gap_bits // 8):
        gaps = [gap | low << 8 * byte for gap, low in zip(gaps, stream.read(count), strict=True)]
    for bit in reversed(range(gap_bits // 8 * 8, gap_bits)):
        bitmap = bits_of(stream.read((count + 7) // 8))
        gaps = [gap | int(low) << bit for gap, low in zip(gaps, bitmap[:count], strict=True)]
    noise = bits_of(stream.read())
    changes = zip(gaps, numbers[count:], strict=True)
    for tensor, _, steps, offset, _ in rows:
        values = tensors[tensor]
        position = -1
        for _ in range(steps):
            gap, high = next(changes)
            position += gap + 1
            width = min(8, max(0, pivot - (values[position] >> 7 & 0xFF)))
            low = int("0" + noise[offset : offset + width], 2)
            offset += width
            values[position] = stepped(values[position], (high << width | low) + 1)


@pytest.mark.parametrize(
    ("share", "layout"), [(1, "dense"), (0.1, "no noise"), (0.01, "noise"), (0.0001, "whole bytes of gap")]
)
def test_a_decoder_written_from_the_documented_layout_gives_the_new_weights(share, layout):
    rng = np.random.default_rng(0)
    values = rng.normal(0, 0.02, (2, 100_000)).astype(np.float32)
    moves = (rng.normal(0, 1e-3, values.shape) * (rng.random(values.shape) < share)).astype(np.float32)
    old, new = float32_to_bf16(values), float32_to_bf16(values + moves)
    writer = DeltaWriter()
    for index in range(2):
        writer.add(index, old[index], new[index])
    arrays = safetensors.numpy.load(writer.finish("", ""))

    rows = np.frombuffer(decompressed(arrays["blocks"].tobytes()).read(), "<i4").reshape(5, -1).T.tolist()
    frames = arrays["frames"].tobytes()
    tensors = old.tolist()
    if layout == "dense":
        assert [row[3] for row in rows] == [-1, -1]
        apply_dense(frames[: rows[0][4]], tensors[0])
        apply_dense(frames[rows[0][4] :], tensors[1])
    else:
        assert [row[4] for row in rows] == [0, len(frames)]
        assert (frames[0] >= 8, frames[1] > 0) == (layout == "whole bytes of gap", layout != "no noise")
        apply_sparse(frames, rows, tensors)
    assert tensors == new.tolist()
