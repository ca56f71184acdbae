"""The changes to some blocks of tensors, as bytes. Each change is a signed step in units of last place.

A dense frame is one block: a step for every position, in byte planes under zstd.

A sparse frame covers many blocks, since most have too few changes to be worth numpy's calls. It is two parameters,
`width` and `pivot`, and then under zstd:

1. A symbol for each gap between a block's changed positions: all but its low `width` bits, or ESCAPE.
2. A symbol for each step, likewise. A step of one size is twice as many units for each halving of a bfloat16, so the
   old value's exponent, against `pivot`, says how many low bits are noise that no entropy coder can shrink.
3. What was escaped, the gaps' low bits, and the steps' noise.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from russet.weights.planes import Bits

DENSE_SHARE = 0.2
"""Above this share of changes, finding the positions costs more time than their gaps save in size."""
MODELLED_GAP = 50
"""With changes closer than this, nearly every step is one unit, and exponents say little."""
ESCAPE, MOST_NOISE = 255, 8
_SCAN = 1 << 17
"""Values compared at once, so that the result is searched while it is in the processor's cache."""

Indices = NDArray[np.int64]
Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class Changes:
    """Of one block."""

    positions: Indices
    before: Bits
    after: Bits


def changed(old: Bits, new: Bits) -> Indices | None:
    """None if the block is dense."""
    found, count = [], 0
    for start in range(0, len(old), _SCAN):
        found.append(np.flatnonzero(old[start : start + _SCAN] != new[start : start + _SCAN]) + start)
        if (count := count + len(found[-1])) > DENSE_SHARE * len(old):
            return None
    return np.concatenate(found)


def encode_dense(old: Bits, new: Bits, zstd: zstandard.ZstdCompressor) -> bytes:
    codes = _zigzag(new - old)
    return _compressed([(codes >> (8 * place)).astype(np.uint8) for place in range(codes.itemsize)], zstd)


def encode_sparse(blocks: Sequence[Changes], zstd: zstandard.ZstdCompressor) -> tuple[bytes, list[int]]:
    """The blocks' values are all of one type. Also returns where each block's noise starts, in bits."""
    starts = np.cumsum([0, *(len(each.positions) for each in blocks[:-1])])
    positions = np.concatenate([each.positions for each in blocks], dtype=np.uint32, casting="unsafe")
    gaps = positions.copy()
    gaps[1:] -= positions[:-1] + 1
    gaps[starts] = positions[starts]
    mean = int(gaps[:: 1 + len(gaps) // 4096].mean())
    width, before = max(0, mean.bit_length() - 4), np.concatenate([each.before for each in blocks])
    codes = _zigzag(np.concatenate([each.after for each in blocks]) - before) - 1
    offsets, raw = np.zeros(len(blocks), np.int64), _low_bits(gaps, width)
    if pivot := _pivot(before, codes) if before.itemsize == 2 and mean >= MODELLED_GAP else 0:
        noise = _noise(pivot)[0].take(before >> 7)
        offsets[1:] = np.add.reduceat(noise, starts, dtype=np.int64).cumsum()[:-1]
        noisy = np.flatnonzero(noise > 0)
        wanted = np.flatnonzero(np.unpackbits(np.uint8(255) >> (8 - noise.take(noisy))).view(np.bool_))
        raw.append(np.packbits(np.unpackbits(codes.take(noisy).astype(np.uint8)).take(wanted)))
        codes >>= noise
    (gap_symbols, long_gaps), (step_symbols, long_steps) = _symbols(gaps >> width), _symbols(codes)
    parts = [gap_symbols, step_symbols, np.concatenate([long_gaps, long_steps, *raw])]
    return bytes([width, pivot]) + _compressed(parts, zstd), offsets.tolist()


def apply_dense(frame: bytes, block: Bits) -> None:
    planes = expanded(frame, block.nbytes).reshape(block.itemsize, len(block)).astype(block.dtype)
    block += _unzigzag(planes[0] | planes[1] << 8 if block.itemsize == 2 else planes[0])


class Sparse:
    """A frame, decoded as far as it can be without the old values.

    A damaged one raises ValueError, IndexError or ZstdError, or gives wrong values.
    """

    def __init__(self, frame: bytes, count: int) -> None:
        (width, self._pivot), self._data = frame[:2], expanded(frame[2:], 16 * count + 64)
        if width > 30:
            raise ValueError("a gap is wider than any block")
        symbols = self._take(count), self._take(count)
        gaps, self._codes = self._escaped(symbols[0], np.uint32), self._escaped(symbols[1], np.uint16)
        gaps <<= width
        for byte in range(width // 8):
            gaps |= self._take(count).astype(np.uint32) << (8 * byte)
        if width % 8:
            planes = (np.unpackbits(self._take(-(-count // 8)), count=count) for _ in range(width % 8))
            gaps |= functools.reduce(lambda high, low: high + high + low, planes).astype(np.uint32) << width // 8 * 8
        self._sums = np.zeros(count + 1, np.int64)
        np.add(gaps, 1, out=self._sums[1:]).cumsum(out=self._sums[1:])
        if len(self._data) > count:
            raise ValueError("a frame has more noise than its steps can hold")
        padded = np.pad(self._data, 1).astype(np.uint16)
        pairs = padded[:-1] << 8 | padded[1:]
        self._ending = np.stack([(pairs >> (8 - bit)).astype(np.uint8) for bit in range(8)], axis=1).reshape(-1)
        """For each place in the noise, the eight bits before it."""

    def apply(self, first: int, count: int, offset: int, block: Bits) -> Indices:
        """Make these of the frame's changes, whose noise starts at bit `offset`, in place. Returns where."""
        positions: Indices = self._sums[first + 1 : first + count + 1] - (self._sums[first] + 1)
        before = block.take(positions)
        codes: NDArray[Any] = self._codes[first : first + count]
        if self._pivot:
            noise, masks = _noise(self._pivot).take(before >> 7, axis=1)
            codes = codes << noise | self._ending[offset:].take(noise.cumsum(dtype=np.int64)) & masks
        block[positions] = before + _unzigzag(codes + 1).astype(block.dtype, copy=False)
        return positions

    def _take(self, size: int) -> Bytes:
        taken, self._data = self._data[:size], self._data[size:]
        if len(taken) < size:
            raise ValueError("a frame ends early")
        return taken

    def _escaped(self, symbols: Bytes, kind: type) -> NDArray[Any]:
        values: NDArray[Any] = symbols.astype(kind)
        escaped = np.flatnonzero(symbols == ESCAPE)
        values[escaped] = self._take(4 * len(escaped)).copy().view("<u4")
        return values


def _symbols(values: NDArray[Any]) -> tuple[Bytes, Bytes]:
    symbols, escaped = values.astype(np.uint8), np.flatnonzero(values >= ESCAPE)
    symbols[escaped] = ESCAPE
    return symbols, values[escaped].astype("<u4").view(np.uint8)


def _low_bits(values: NDArray[np.uint32], width: int) -> list[Bytes]:
    """Whole bytes from the lowest up, then single bits from the highest down."""
    whole = [(values >> (8 * byte)).astype(np.uint8) for byte in range(width // 8)]
    rest = (values >> (width // 8 * 8)).astype(np.uint8)
    return whole + [np.packbits(rest & (1 << bit)) for bit in reversed(range(width % 8))]


def _pivot(before: Bits, codes: Bits) -> int:
    """The exponent from which up a step has no noise, judged from a sample of the larger steps."""
    stride = 1 + len(codes) // 1024
    if not len(large := np.flatnonzero(codes[::stride] > 3) * stride):
        return 0
    estimates = np.sort((before[large] >> 7 & 0xFF) + np.frexp(codes[large])[1])
    return min(255, max(0, int(estimates[len(large) // 2]) - 3))


@functools.cache
def _noise(pivot: int) -> Bytes:
    """By a value's sign and exponent: how many bits of its step are noise, and their mask."""
    counts = np.clip(pivot - np.arange(512) % 256, 0, MOST_NOISE)
    return np.stack([counts, (1 << counts) - 1]).astype(np.uint8)


def _compressed(parts: list[Bytes], zstd: zstandard.ZstdCompressor) -> bytes:
    parts = [part for part in parts if len(part)]
    stream = zstd.compressobj(size=sum(map(len, parts)))
    # Ending a zstd block after each part gives each its own entropy table.
    ends = [zstandard.COMPRESSOBJ_FLUSH_BLOCK] * (len(parts) - 1) + [zstandard.COMPRESSOBJ_FLUSH_FINISH]
    return b"".join(stream.compress(part.data) + stream.flush(end) for part, end in zip(parts, ends, strict=True))


def expanded(frame: bytes, most: int) -> Bytes:
    return np.frombuffer(zstandard.ZstdDecompressor().stream_reader(frame).read(most), np.uint8)


def _zigzag(steps: Bits) -> Bits:
    """0, -1, 1, -2... -> 0, 1, 2, 3..., so that a small step either way is a small number."""
    signed: NDArray[Any] = steps.view(f"i{steps.itemsize}")
    codes: Bits = ((signed + signed) ^ (signed >> (8 * steps.itemsize - 1))).view(steps.dtype)
    return codes


def _unzigzag(codes: Bits) -> Bits:
    return ((codes >> 1) ^ -(codes & 1)).view(codes.dtype)
