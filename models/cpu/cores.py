"""Dividing a machine's cores between a trainer and its local workers, by which of them are computing just now.

Threads that outnumber cores spin waiting for one another, and a fixed split idles the share of whoever is waiting.
So each process has a byte in a shared file, which is 1 while it computes.
"""

import functools
import mmap
import os

import torch


class Cores:
    def __init__(self, setting: str | None) -> None:
        """`setting` is `PLACE:CORES:FILE`. With none, torch's own thread count stands."""
        self._flags: mmap.mmap | None = None
        if setting:
            place, count, path = setting.split(":", 2)
            self._place, self._count = int(place), int(count)
            with open(path, "r+b") as file:
                self._flags = mmap.mmap(file.fileno(), 0)

    def take(self) -> None:
        """Call often while computing."""
        if self._flags:
            self._flags[self._place] = 1
            if (threads := max(1, self._count // max(1, sum(self._flags[:])))) != torch.get_num_threads():
                torch.set_num_threads(threads)

    def rest(self) -> None:
        if self._flags:
            self._flags[self._place] = 0


@functools.cache
def cores() -> Cores:
    return Cores(os.environ.get("RUSSET_CORES"))
