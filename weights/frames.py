"""Encoding and decoding frames, the compressed units that a delta is made of. `deltas.py` has the file around them.

Weights are handled as unsigned integers: a bfloat16's bit pattern, or an 8-bit quantised code. The terms are:

    block   A stretch of one flattened tensor.
    step    The new integer minus the old one, wrapping around. A step of 1 or -1 moves to a neighbouring value.
    code    A step as a small unsigned number, by zigzag encoding: 0, -1, 1, -2... become 0, 1, 2, 3...
    gap     The number of unchanged values between a change and the one before it, or the start of its block.

A **dense frame** holds one block in which many values changed. It is one zstd stream: the low byte of every value's
code and then, for 16-bit values, the high byte of every code.

A **sparse frame** holds only the values that changed. It covers many blocks, because most have too few changes to
repay numpy's cost per call. The high bits of a gap or a code are predictable, and become a one-byte *symbol* that
zstd's entropy coder shrinks. The low bits are close to random, and are packed as they are. For N changes:

    gap_bits          1 byte: how many low bits of each gap are left out of its symbol.
    pivot             1 byte: the exponent that decides how many low bits of each code are left out (see below).
    In one zstd stream:
      gap symbols     N bytes: gap >> gap_bits, or ESCAPE if that is 255 or more.
      step symbols    N bytes: (code - 1) >> its noise bits, or ESCAPE. No change has code 0, hence the - 1.
      escaped gaps    A little-endian uint32 for each ESCAPE among the gap symbols.
      escaped steps   The same for the step symbols.
      gaps' low bits  N bytes for each whole byte of gap_bits, lowest first. Then a bitmap of N bits, padded to a
                      byte, for each remaining bit, highest first.
      noise           The low bits of each (code - 1), end to end, most significant first.

The number of *noise bits* differs from one change to the next. An optimiser moves all weights by a similar amount,
but each time a bfloat16 is halved its neighbours are twice as close, so the same move takes twice the step. A change
therefore has `pivot - exponent` noise bits, limited to between 0 and 8, where the exponent is that of the old value.
The decoder has the old value, so the count is not stored. With a pivot of 0 there are no noise bits.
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
"""A block is dense when more than this share of it changed. Finding positions then costs more than it saves."""
MIN_GAP_FOR_NOISE = 50
"""Below this mean gap a frame has no noise bits: nearly every step is then 1 or -1, whatever the exponent."""
MAX_NOISE_BITS = 8
ESCAPE = 255
"""The symbol for a number that does not fit in a byte, and is stored in full later in the frame."""
_MANTISSA_BITS = 7
"""Shifting a bfloat16 right by this leaves its sign and exponent."""
_SCAN_LENGTH = 1 << 17
"""How many values are compared at once, so that the result is searched while it is in the processor's cache."""

Indices = NDArray[np.int64]
Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class BlockChanges:
    """The positions that changed in one block, with the old and new value at each."""

    positions: Indices
    old: Bits
    new: Bits


def changed_positions(old: Bits, new: Bits) -> Indices | None:
    """Return the positions at which two blocks differ, or None if so many do that a dense frame is better."""
    found = []
    count = 0
    for start in range(0, len(old), _SCAN_LENGTH):
        end = start + _SCAN_LENGTH
        positions = np.flatnonzero(old[start:end] != new[start:end]) + start
        found.append(positions)
        count += len(positions)
        if count > DENSE_SHARE * len(old):
            return None
    return np.concatenate(found)


def encode_dense(old: Bits, new: Bits, zstd: zstandard.ZstdCompressor) -> bytes:
    """Encode the change from one block to another as a dense frame, which has a step for every position."""
    codes = _zigzag(new - old)
    return _compress_parts([(codes >> (8 * byte)).astype(np.uint8) for byte in range(codes.itemsize)], zstd)


def apply_dense(frame: bytes, block: Bits) -> None:
    """Decode a dense frame, and add its steps to `block` in place."""
    code_bytes = decompress(frame, block.nbytes).reshape(block.itemsize, len(block)).astype(block.dtype)
    block += _unzigzag(code_bytes[0] | code_bytes[1] << 8 if block.itemsize == 2 else code_bytes[0])


def encode_sparse(blocks: Sequence[BlockChanges], zstd: zstandard.ZstdCompressor) -> tuple[bytes, list[int]]:
    """Encode the changes of several blocks, all of one dtype, as a sparse frame.

    Returns the frame and, for each block, the bit at which its noise starts. With that, a block can be applied
    without the old values of the blocks before it.
    """
    block_starts = np.cumsum([0, *(len(block.positions) for block in blocks[:-1])])
    gaps = _gaps(blocks, block_starts)
    mean_gap = int(gaps[:: 1 + len(gaps) // 4096].mean())  # A sample of at most 4096 is enough.
    gap_bits = max(0, mean_gap.bit_length() - 4)  # This leaves the mean gap a symbol below 16.
    low_bits = _pack_low_bits(gaps, gap_bits)

    old = np.concatenate([block.old for block in blocks])
    codes = _zigzag(np.concatenate([block.new for block in blocks]) - old) - 1
    is_bfloat16 = old.itemsize == 2
    pivot = _choose_pivot(old, codes) if is_bfloat16 and mean_gap >= MIN_GAP_FOR_NOISE else 0
    noise_offsets = np.zeros(len(blocks), np.int64)
    if pivot:
        noise_bits = _noise_table(pivot)[0].take(old >> _MANTISSA_BITS)
        noise_offsets[1:] = np.add.reduceat(noise_bits, block_starts, dtype=np.int64).cumsum()[:-1]
        low_bits.append(_pack_noise(codes, noise_bits))
        codes >>= noise_bits

    gap_symbols, escaped_gaps = _to_symbols(gaps >> gap_bits)
    step_symbols, escaped_steps = _to_symbols(codes)
    parts = [gap_symbols, step_symbols, np.concatenate([escaped_gaps, escaped_steps, *low_bits])]
    return bytes([gap_bits, pivot]) + _compress_parts(parts, zstd), noise_offsets.tolist()


class SparseFrame:
    """A sparse frame of `count` changes, decoded as far as is possible without the old values.

    It does not change once built, so several threads may apply its blocks at once. A damaged frame raises ValueError,
    IndexError or ZstdError, or gives wrong values, which the digest of the result then shows.
    """

    def __init__(self, frame: bytes, count: int) -> None:
        gap_bits, self._pivot = frame[:2]
        self._unread = decompress(frame[2:], 16 * count + 64)  # No change takes as many as 16 bytes.
        if gap_bits > 30:
            raise ValueError("a gap is wider than any block")
        gap_symbols = self._read(count)
        step_symbols = self._read(count)
        gaps = self._read_escaped(gap_symbols, np.uint32)
        self._codes = self._read_escaped(step_symbols, np.uint16)
        self._read_low_bits(gaps, gap_bits)

        # Running totals of gap + 1, so that one subtraction gives the positions of any block.
        self._distances = np.zeros(count + 1, np.int64)
        np.add(gaps, 1, out=self._distances[1:]).cumsum(out=self._distances[1:])

        if len(self._unread) > count:
            raise ValueError("a frame has more noise than its steps can hold")
        self._noise_windows = _bit_windows(self._unread)

    def apply(self, first: int, count: int, noise_offset: int, block: Bits) -> Indices:
        """Apply one block's changes to `block` in place, and return the positions that changed.

        They are the `count` changes from number `first` in the frame, and their noise starts at bit `noise_offset`.
        """
        positions: Indices = self._distances[first + 1 : first + count + 1] - (self._distances[first] + 1)
        old = block.take(positions)
        codes: NDArray[Any] = self._codes[first : first + count]
        if self._pivot:
            noise_bits, masks = _noise_table(self._pivot).take(old >> _MANTISSA_BITS, axis=1)
            noise = self._noise_windows[noise_offset:].take(noise_bits.cumsum(dtype=np.int64)) & masks
            codes = codes << noise_bits | noise
        block[positions] = old + _unzigzag(codes + 1).astype(block.dtype, copy=False)
        return positions

    def _read(self, size: int) -> Bytes:
        """Consume and return the next `size` bytes of the decompressed frame."""
        if len(self._unread) < size:
            raise ValueError("a frame ends early")
        data = self._unread[:size]
        self._unread = self._unread[size:]
        return data

    def _read_escaped(self, symbols: Bytes, dtype: type) -> NDArray[Any]:
        """Return `symbols` as numbers of `dtype`, with each ESCAPE replaced by the next uint32 in the frame."""
        values: NDArray[Any] = symbols.astype(dtype)
        escaped = np.flatnonzero(symbols == ESCAPE)
        values[escaped] = self._read(4 * len(escaped)).copy().view("<u4")
        return values

    def _read_low_bits(self, values: NDArray[np.uint32], width: int) -> None:
        """Shift `values` left by `width` in place, and fill in the low bits that `_pack_low_bits` stored."""
        count = len(values)
        whole_bytes, extra_bits = divmod(width, 8)
        values <<= width
        for byte in range(whole_bytes):
            values |= self._read(count).astype(np.uint32) << (8 * byte)
        if extra_bits:
            bitmaps = (np.unpackbits(self._read((count + 7) // 8), count=count) for _ in range(extra_bits))
            extra = functools.reduce(lambda high, low: high + high + low, bitmaps)
            values |= extra.astype(np.uint32) << (8 * whole_bytes)


def decompress(data: bytes, limit: int) -> Bytes:
    """Decompress zstd data, stopping at `limit` bytes so that a damaged object cannot exhaust memory."""
    # zstandard.decompress ignores its max_output_size when the data's own header states a size.
    return np.frombuffer(zstandard.ZstdDecompressor().stream_reader(data).read(limit), np.uint8)


def _gaps(blocks: Sequence[BlockChanges], block_starts: Indices) -> NDArray[np.uint32]:
    """Return the number of unchanged values before each change, counting afresh from the start of each block."""
    positions = np.concatenate([block.positions for block in blocks], dtype=np.uint32, casting="unsafe")
    gaps = positions.copy()
    gaps[1:] -= positions[:-1] + 1
    gaps[block_starts] = positions[block_starts]
    return gaps


def _to_symbols(values: NDArray[Any]) -> tuple[Bytes, Bytes]:
    """Return one byte for each value, ESCAPE where it is too large, and then those large values as uint32 bytes."""
    symbols = values.astype(np.uint8)
    escaped = np.flatnonzero(values >= ESCAPE)
    symbols[escaped] = ESCAPE
    return symbols, values[escaped].astype("<u4").view(np.uint8)


def _pack_low_bits(values: NDArray[np.uint32], width: int) -> list[Bytes]:
    """Pack the low `width` bits of every value: an array for each whole byte, then a bitmap for each bit left over."""
    whole_bytes, extra_bits = divmod(width, 8)
    packed = [(values >> (8 * byte)).astype(np.uint8) for byte in range(whole_bytes)]
    extra = (values >> (8 * whole_bytes)).astype(np.uint8)
    return packed + [np.packbits(extra & (1 << bit)) for bit in reversed(range(extra_bits))]


def _choose_pivot(old: Bits, codes: Bits) -> int:
    """Choose the exponent below which a change has noise bits, from a sample of the larger steps. 0 means no noise."""
    stride = 1 + len(codes) // 1024
    large = np.flatnonzero(codes[::stride] > 3) * stride
    if not len(large):
        return 0
    # A value's exponent plus its code's bit length is about the log of how far it moved, which is alike for all.
    exponents = (old[large] >> _MANTISSA_BITS) & 0xFF
    bit_lengths = np.frexp(codes[large])[1]
    median = int(np.sort(exponents + bit_lengths)[len(large) // 2])
    return min(255, max(0, median - 3))  # This leaves a typical code about 3 bits for its symbol.


@functools.cache
def _noise_table(pivot: int) -> Bytes:
    """Return a lookup table by a bfloat16's sign and exponent. Row 0 has its number of noise bits, and row 1 a mask."""
    counts = np.clip(pivot - np.arange(512) % 256, 0, MAX_NOISE_BITS)
    return np.stack([counts, (1 << counts) - 1]).astype(np.uint8)


def _pack_noise(codes: Bits, noise_bits: Bytes) -> Bytes:
    """Pack the low `noise_bits[i]` bits of each `codes[i]` end to end, most significant first."""
    noisy = np.flatnonzero(noise_bits > 0)
    masks = np.uint8(255) >> (8 - noise_bits.take(noisy))
    wanted = np.flatnonzero(np.unpackbits(masks).view(np.bool_))
    return np.packbits(np.unpackbits(codes.take(noisy).astype(np.uint8)).take(wanted))


def _bit_windows(data: Bytes) -> Bytes:
    """Return, for each bit offset in `data`, the 8 bits that end there, so that one lookup reads a field of bits."""
    padded = np.pad(data, 1).astype(np.uint16)
    pairs = padded[:-1] << 8 | padded[1:]
    return np.stack([(pairs >> (8 - bit)).astype(np.uint8) for bit in range(8)], axis=1).reshape(-1)


def _compress_parts(parts: list[Bytes], zstd: zstandard.ZstdCompressor) -> bytes:
    """Compress the parts as one zstd stream, flushing after each so that it gets an entropy table of its own."""
    parts = [part for part in parts if len(part)]
    stream = zstd.compressobj(size=sum(map(len, parts)))
    flushes = [zstandard.COMPRESSOBJ_FLUSH_BLOCK] * (len(parts) - 1) + [zstandard.COMPRESSOBJ_FLUSH_FINISH]
    return b"".join(stream.compress(part.data) + stream.flush(mode) for part, mode in zip(parts, flushes, strict=True))


def _zigzag(steps: Bits) -> Bits:
    """Map the signed steps 0, -1, 1, -2... to 0, 1, 2, 3..., so that a small step either way is a small number."""
    signed: NDArray[Any] = steps.view(f"i{steps.itemsize}")
    codes: Bits = ((signed + signed) ^ (signed >> (8 * steps.itemsize - 1))).view(steps.dtype)
    return codes


def _unzigzag(codes: Bits) -> Bits:
    """Map zigzag codes back to steps. A negative step wraps around, so adding it to an unsigned value subtracts."""
    return ((codes >> 1) ^ -(codes & 1)).view(codes.dtype)
