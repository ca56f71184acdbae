"""Work on many tensors side by side. numpy, zstd and xxhash all let other threads run."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

MOST = 4
"""Each holds a tensor, and more would only wait for memory."""

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def split_across_threads(items: Iterable[Item], work: Callable[[Iterator[Item]], Result]) -> list[Result]:
    """Each thread calls `work` once, with the items that it gets to first. They are made one at a time, in order."""
    source, lock, failed = iter(items), threading.Lock(), threading.Event()

    def share() -> Iterator[Item]:
        while not failed.is_set():
            with lock:
                try:
                    item = next(source)
                except StopIteration:
                    return
            yield item

    def run(_: int) -> Result:
        try:
            return work(share())
        except BaseException:
            failed.set()
            raise

    with ThreadPoolExecutor(count := min(MOST, usable_cores()), "weights") as pool:
        return list(pool.map(run, range(count)))
