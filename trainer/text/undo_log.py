"""A log on disk of what each step changed in the network's weights, by which an audit takes them to an older version.

An entry is the XOR of the weights' bits before and after a step, so applying it goes either way. It is taken from the
values that the network computes with, on their own device. That makes it the same for every plane, for LoRA and for a
rank's shard. The published deltas would not serve: they apply only forwards, and only to a whole copy on the host.

An entry's file is a series of zstd frames, one for each changed block. A sparse block has the gaps between its changed
positions as int32, and then the XOR at each. A dense one has the XOR at every position. Each array is stored byte
column by byte column, since its high bytes are nearly all zero. The index stays in memory, so no log outlives its
process.
"""

import logging
import shutil
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import zstandard
from torch import Tensor

from russet.errors import brief
from russet.models.devices import one_thread_only
from russet.models.network import Network, local_shard
from russet.trainer.ranks import Ranks
from russet.weights.threads import split_across_threads

log = logging.getLogger(__name__)

BLOCK = 1 << 22
DENSE_SHARE = 0.25
"""A block is dense when more than this share of it changed."""
DISK_SHARE = 0.25
"""The most that all ranks' logs take together, of the disk's room that the next checkpoint does not need."""
CHECKPOINT_BYTES = 12
"""For each trained weight."""

Item = TypeVar("Item")


class _Block(NamedTuple):
    """One changed block: where it lies in its parameter, and where its frame lies in the entry's file."""

    parameter: str
    start: int
    changes: int | None
    """None if it is dense."""
    offset: int
    size: int


@dataclass
class _Entry:
    """All that one step changed. A block is there once for each time that the step wrote it."""

    path: Path
    blocks: list[_Block] = field(default_factory=list)
    size: int = 0


class UndoLog:
    """Records the steps that are taken between `begin` and `commit`, and applies them to the network again on request.

    It owns one rank's folder of entries. Only the training thread calls it. Until `begin` is called it does nothing.
    """

    def __init__(self, network: Network, ranks: Ranks) -> None:
        self._network = network
        self._ranks = ranks
        self._folder: Path | None = None
        self._entries: dict[int, _Entry] = {}
        """By the version that each step made, oldest first and with no gap."""
        self._open: _Entry | None = None
        self._present = 0
        self._held = 0
        """The newest version, and the one that the network holds. They differ only during an audit."""
        self._lock = threading.Lock()  # Guards the open entry's file, and the weights while an entry is applied.

    @property
    def size(self) -> int:
        """The bytes that this rank's entries take on disk."""
        return sum(entry.size for entry in self._entries.values())

    def begin(self, folder: Path, version: int) -> None:
        """Start the entry of the step that will make `version`, in this rank's own part of `folder`."""
        if self._folder is None:
            self._folder = folder / str(self._ranks.rank)
            weakref.finalize(self, _remove, self._folder)
        self._open = _Entry(self._folder / str(version))

    @contextmanager
    def recording(self, parameter: str) -> Iterator[None]:
        """Add what the block does to one parameter to the open entry, if there is one."""
        entry = self._open
        if entry is None:
            yield
            return
        bits = self._bits(parameter)
        before = bits.clone()
        yield
        try:
            self._append(entry, parameter, before.bitwise_xor_(bits))
        except OSError as error:
            log.warning("Groups from before this step cannot be verified: %s.", brief(error))
            self.clear()

    def commit(self, version: int, keep: int) -> int:
        """Note that the weights are now `version`, and return the oldest version that this rank can go back to.

        It keeps at most `keep` entries, and fewer if the disk is short. A step that was not recorded ends them all.
        """
        self._present = version
        self._held = version
        if self._open is None:
            self.clear()
            return version
        self._entries[version] = self._open
        self._open = None
        room = self._room()
        while len(self._entries) > keep or self.size > room:
            _delete(self._entries.pop(next(iter(self._entries))))
        return version - len(self._entries)

    def move_to(self, version: int) -> bool:
        """Give the network an earlier version, which `commit` must have said is within reach.

        Returns False if an entry cannot be read. The log is then empty, and the network's weights are no version's.
        """
        low, high = sorted((version, self._held))
        try:
            for each in range(low + 1, high + 1):  # XORs commute, so the order does not matter.
                self._toggle(self._entries[each])
        except (OSError, zstandard.ZstdError) as error:
            log.warning("The undo log is damaged, so older groups cannot be verified: %s.", brief(error))
            self.clear()
            return False
        self._held = version
        return True

    def note_restored(self) -> None:
        """Note that the network has been given the present weights again."""
        self._held = self._present

    def clear(self) -> None:
        """Delete every entry, including an open one."""
        for entry in filter(None, [*self._entries.values(), self._open]):
            _delete(entry)
        self._entries = {}
        self._open = None

    def _toggle(self, entry: _Entry) -> None:
        """Turn the weights after an entry's step into those before it, or the reverse."""

        def apply(blocks: Iterator[_Block]) -> None:
            decompressor = zstandard.ZstdDecompressor()
            for block in blocks:
                with entry.path.open("rb") as file:
                    file.seek(block.offset)
                    data = decompressor.decompress(file.read(block.size))
                self._apply(block, np.frombuffer(data, np.uint8))

        self._split_work(entry.blocks, apply)

    def _split_work(self, items: Sequence[Item], work: Callable[[Iterator[Item]], None]) -> None:
        """Run `work` over the items, on several threads if there are several items and the device allows it."""
        if len(items) <= 1 or one_thread_only(self._network.device):
            work(iter(items))
        else:
            split_across_threads(items, work)

    def _bits(self, parameter: str) -> Tensor:
        """Return a flat, writable view of this rank's part of a parameter, as integers."""
        values = local_shard(self._network.parameters[parameter]).view(-1)
        return values.view(torch.int16 if values.itemsize == 2 else torch.int32)

    def _append(self, entry: _Entry, parameter: str, xor: Tensor) -> None:
        """Compress each block of a parameter's XOR that is not all zeros, and add it to the entry's file."""

        def write(starts: Iterator[int]) -> None:
            compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
            for start in starts:
                changes, arrays = _encode(xor[start : start + BLOCK])
                if changes == 0:
                    continue
                frame = compressor.compress(np.concatenate([_to_columns(array) for array in arrays]).data)
                with self._lock:
                    file.write(frame)
                    entry.blocks.append(_Block(parameter, start, changes, entry.size, len(frame)))
                    entry.size += len(frame)

        entry.path.parent.mkdir(parents=True, exist_ok=True)
        with entry.path.open("ab" if entry.size else "wb") as file:
            self._split_work(range(0, len(xor), BLOCK), write)

    def _apply(self, block: _Block, data: np.typing.NDArray[np.uint8]) -> None:
        """XOR one decompressed block into the network's weights."""
        bits = self._bits(block.parameter)[block.start : block.start + BLOCK]
        gap_bytes = torch.int32.itemsize * (block.changes or 0)
        xor = _from_columns(data[gap_bytes:], bits.dtype, bits.device)
        if block.changes is None:
            with self._lock:
                bits ^= xor
        else:
            positions = _from_columns(data[:gap_bytes], torch.int32, bits.device).cumsum(0)
            with self._lock:
                bits[positions] ^= xor

    def _room(self) -> float:
        """Return the most bytes that this rank's entries may take."""
        assert self._folder
        try:
            free = shutil.disk_usage(self._folder).free
        except OSError:
            return 0
        trained = sum(each.numel() for each in self._network.parameters.values() if each.requires_grad)
        return DISK_SHARE * max(0, (free - CHECKPOINT_BYTES * trained) / self._ranks.size + self.size)


def _encode(xor: Tensor) -> tuple[int | None, list[Tensor]]:
    """Return how many of a block's values changed, or None if it is dense, and the arrays to store for it."""
    if torch.count_nonzero(xor) > DENSE_SHARE * len(xor):
        return None, [xor]
    positions = xor.nonzero()[:, 0]
    return len(positions), [positions.diff(prepend=positions.new_zeros(1)).int(), xor[positions]]


def _to_columns(values: Tensor) -> np.typing.NDArray[np.uint8]:
    """Return the first byte of every value, then the second byte of every value, and so on, on the host."""
    return torch.cat(values.view(torch.uint8).view(-1, values.itemsize).unbind(1)).cpu().numpy()


def _from_columns(data: np.typing.NDArray[np.uint8], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Rebuild on `device` the values that `_to_columns` took apart."""
    values = torch.empty(len(data) // dtype.itemsize, dtype=dtype, device=device)
    columns = torch.tensor(data, device=device).view(dtype.itemsize, -1)
    for target, column in zip(values.view(torch.uint8).view(-1, dtype.itemsize).unbind(1), columns, strict=True):
        target.copy_(column)
    return values


def _delete(entry: _Entry) -> None:
    with suppress(OSError):
        entry.path.unlink()


def _remove(folder: Path) -> None:
    """Delete a rank's folder, and the folder around it if that leaves it empty."""
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        folder.parent.rmdir()
