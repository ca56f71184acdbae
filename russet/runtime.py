"""Tuning of the garbage collector and of malloc, for russet's own processes."""

import atexit
import ctypes
import gc
import platform


def reduce_gc_overhead() -> None:
    """Make the garbage collector run less often, and skip its pass at exit.

    torch and transformers make millions of objects that live until exit, and scanning them takes seconds.
    """
    gc.set_threshold(50_000, 20, 20)
    atexit.register(gc.freeze)


def use_one_malloc_arena() -> None:
    """Make all threads share one glibc malloc arena. Call it before any thread starts.

    Otherwise each thread gets its own heaps, which glibc unmaps every time that a delta's arrays are freed.
    """
    _mallopt(-8, 1)  # M_ARENA_MAX


def keep_freed_memory() -> None:
    """Stop glibc from handing each freed tensor back to the system, only to fault its pages in again."""
    # Larger tensors stay mapped: on the heap they leave holes, and memory grows with every step.
    _mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD, at its maximum.
    _mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD


def _mallopt(setting: int, value: int) -> None:
    """Set one of glibc's malloc parameters. With any other C library, do nothing."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(setting, value)
