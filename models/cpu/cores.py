"""Sharing a machine's cores between a trainer and its local workers, according to which of them are computing.

Threads that outnumber the cores spin while they wait for one another, and a fixed split leaves the cores of a waiting
process idle. So each process has one byte in a shared file, which is 1 while it computes.
"""

import functools
import mmap
import os

import torch


class CoreShare:
    """This process's share of the cores. Only the thread that computes calls it."""

    def __init__(self, setting: str | None) -> None:
        """`setting` is `INDEX:CORES:FILE`, where INDEX is this process's byte. With None, the methods do nothing."""
        self._busy_flags: mmap.mmap | None = None
        if setting:
            index, core_count, path = setting.split(":", 2)
            self._index = int(index)
            self._core_count = int(core_count)
            with open(path, "r+b") as file:
                self._busy_flags = mmap.mmap(file.fileno(), 0)

    def take(self) -> None:
        """Mark this process as busy, and set torch's thread count to an equal share among the busy processes."""
        if self._busy_flags:
            self._busy_flags[self._index] = 1
            threads = max(1, self._core_count // max(1, sum(self._busy_flags[:])))
            if threads != torch.get_num_threads():
                torch.set_num_threads(threads)

    def rest(self) -> None:
        """Mark this process as idle, so that the others take its cores."""
        if self._busy_flags:
            self._busy_flags[self._index] = 0


@functools.cache
def cores() -> CoreShare:
    """Return this process's `CoreShare`, as configured by RUSSET_CORES."""
    return CoreShare(os.environ.get("RUSSET_CORES"))
