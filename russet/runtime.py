"""Tuning of the interpreter, for russet's own processes."""

import atexit
import ctypes
import gc
import platform


def reduce_gc_overhead() -> None:
    """torch and transformers make millions of objects that live to the end, and sweeping them takes seconds."""
    gc.set_threshold(50_000, 20, 20)
    atexit.register(gc.freeze)


def use_one_malloc_arena() -> None:
    """Before any thread starts. glibc gives each its own heaps, and returns them as soon as a delta's arrays go."""
    _mallopt(-8, 1)  # M_ARENA_MAX


def keep_freed_memory() -> None:
    """Stop glibc from handing each freed tensor back to the system, only to fault its pages in again."""
    # Larger tensors stay mapped: on the heap they leave holes, and memory grows with every step.
    _mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD, at its maximum.
    _mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD


def _mallopt(setting: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(setting, value)
