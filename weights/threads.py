"""Working on several tensors at once. Threads are enough, because numpy, zstd and xxhash all release the GIL."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

MAX_THREADS = 4
"""Each thread holds a tensor in memory, and more threads would only compete for memory bandwidth."""

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores() -> int:
    """Return the number of CPU cores that this process may run on."""
    # os.process_cpu_count does this from Python 3.13.
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def split_across_threads(items: Iterable[Item], work: Callable[[Iterator[Item]], Result]) -> list[Result]:
    """Share `items` among a few threads, and return each thread's result.

    Each thread calls `work` once, with an iterator that takes the next unclaimed item whenever it is advanced. If one
    call raises, the others get no more items, and the error is raised here.
    """
    # Executor.map would draw every item before it began, which here means a whole copy of the model.
    remaining = iter(items)
    lock = threading.Lock()
    failed = threading.Event()

    def claim_items() -> Iterator[Item]:
        while not failed.is_set():
            with lock:
                try:
                    item = next(remaining)
                except StopIteration:
                    return
            yield item

    def run(_: int) -> Result:
        try:
            return work(claim_items())
        except BaseException:
            failed.set()
            raise

    threads = min(MAX_THREADS, usable_cores())
    with ThreadPoolExecutor(threads, "weights") as pool:
        return list(pool.map(run, range(threads)))
