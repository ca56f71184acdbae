"""A lossless delta: the tensors' changed blocks.

The object is a safetensors file. `frames` has the frames end to end. `blocks` is a table under zstd, of five rows of
int32: each block's tensor (its place among the sorted names), its number, its count of steps, where its noise starts
(DENSE for a dense block), and for the last block of a frame, the frame's size in bytes.
"""

import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import zstandard

from russet.errors import brief
from russet.weights import frames
from russet.weights.planes import BF16, Bits, Mismatch, check_labels, labels

CODEC = "gap-step-zstd"
BLOCK = 1 << 22
FRAME = 1 << 15
"""A sparse frame ends with the block that takes it to this many changes."""
DENSE = -1
LARGEST_TABLE = 1 << 24


class DeltaWriter:
    def __init__(self) -> None:
        self._table: list[tuple[int, int, int, int, int]] = []
        self._frames = bytearray()
        self._pending: dict[np.dtype[Any], dict[tuple[int, int], frames.Changes]] = defaultdict(dict)
        self._counts: dict[np.dtype[Any], int] = defaultdict(int)
        # Short matches in noise cost more than they save, so only long runs are matched.
        settings = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6, write_content_size=False)
        self._zstd = zstandard.ZstdCompressor(compression_params=settings)

    def add(self, tensor: int, old: Bits, new: Bits) -> None:
        """Code one flat tensor."""
        for number, start in enumerate(range(0, len(old), BLOCK)):
            before, after = old[start : start + BLOCK], new[start : start + BLOCK]
            if (positions := frames.changed(before, after)) is None:
                self._frames += (frame := frames.encode_dense(before, after, self._zstd))
                self._table.append((tensor, number, len(before), DENSE, len(frame)))
            elif len(positions):
                changes = frames.Changes(positions, before.take(positions), after.take(positions))
                self._pending[old.dtype][tensor, number] = changes
                self._counts[old.dtype] += len(positions)
                if self._counts[old.dtype] >= FRAME:
                    self._end_frame(old.dtype)

    def finish(self, base: str, digest: str, plane: str = BF16, others: Sequence["DeltaWriter"] = ()) -> bytes:
        """`others` have coded other tensors of the same delta."""
        for writer in (self, *others):
            for kind in list(writer._pending):
                writer._end_frame(kind)
        for other in others:
            self._table += other._table
            self._frames += other._frames
        table = zstandard.compress(np.array(self._table, "<i4").reshape(-1, 5).T.tobytes())
        arrays = {"blocks": np.frombuffer(table, np.uint8), "frames": np.frombuffer(self._frames, np.uint8)}
        return safetensors.numpy.save(arrays, labels("delta", CODEC, plane) | {"base": base, "digest": digest})

    def _end_frame(self, kind: np.dtype[Any]) -> None:
        blocks, self._counts[kind] = self._pending.pop(kind), 0
        frame, offsets = frames.encode_sparse(list(blocks.values()), self._zstd)
        sizes = [0] * (len(blocks) - 1) + [len(frame)]
        for (place, changes), offset, size in zip(blocks.items(), offsets, sizes, strict=True):
            self._table.append((*place, len(changes.positions), offset, size))
        self._frames += frame


@dataclass
class _Frame:
    data: frames.Bytes
    count: int = 0
    unapplied: int = 0
    decoded: frames.Sparse | None = None
    """Kept only until each of its changes has been made."""
    lock: threading.Lock = field(default_factory=threading.Lock)

    def sparse(self, count: int) -> frames.Sparse:
        """For making so many of its changes."""
        with self.lock:
            decoded = self.decoded or frames.Sparse(self.data.tobytes(), self.count)
            self.unapplied = (self.unapplied or self.count) - count
            self.decoded = decoded if self.unapplied else None
        return decoded


class Delta:
    def __init__(self, path: Path) -> None:
        self._blocks: dict[int, list[tuple[int, _Frame, int, int, int]]] = defaultdict(list)
        try:
            with safetensors.safe_open(path, "np") as file:
                metadata, packed, data = file.metadata() or {}, file.get_tensor("blocks"), file.get_tensor("frames")
            check_labels(metadata, "delta", CODEC)
            self.base: str = metadata["base"]
            self.digest: str = metadata["digest"]
            table, frame = frames.expanded(packed.tobytes(), LARGEST_TABLE), _Frame(data)
            rows = table.view("<i4").reshape(5, -1).T.tolist()
            if len({(row[0], row[1]) for row in rows}) < len(rows):
                raise ValueError("it has a block twice")
            for tensor, number, count, offset, size in rows:
                if min(tensor, number) < 0 or not 0 < count <= BLOCK or frame.count > BLOCK:
                    raise ValueError("a block or a frame is too large")
                self._blocks[tensor].append((number * BLOCK, frame, frame.count, count, offset))
                frame.count += count
                if size:
                    frame.data, frame = frame.data[:size], _Frame(frame.data[size:])
        except (
            safetensors.SafetensorError,
            zstandard.ZstdError,
            LookupError,
            TypeError,
            ValueError,
            AttributeError,
        ) as error:
            raise Mismatch(f"the delta is damaged: {brief(error)}") from error

    def expect(self, tensors: int) -> None:
        """Call before applying it. A block that is never applied would keep its frame in memory."""
        if max(self._blocks, default=-1) >= tensors:
            raise Mismatch("the delta is for a model with more tensors")

    def apply(self, tensor: int, bits: Bits) -> list[frames.Indices | None]:
        """Change one flat tensor in place. The caller checks the digest of the result. Safe in many threads.

        Returns the changed positions in each block, or None for one that is dense.
        """
        touched: list[frames.Indices | None] = []
        try:
            for start, frame, first, count, offset in self._blocks.get(tensor, ()):
                block = bits[start : start + BLOCK]
                if offset == DENSE:
                    frames.apply_dense(frame.data.tobytes(), block)
                    touched.append(None)
                    continue
                positions = frame.sparse(count).apply(first, count, offset, block)
                touched.append(positions + start if start else positions)
        except (zstandard.ZstdError, ValueError, IndexError, TypeError) as error:
            raise Mismatch(f"the delta is damaged: {brief(error)}") from error
        return touched
