"""Damaging valid inputs in ways that keep most of their structure, and a cap on what reading one may cost.

A test under `@fuzz` tries the same few dozen inputs on every run. With FUZZ_EXAMPLES set, it tries that many new ones.
"""

import copy
import json
import math
import os
import re
import reprlib
import signal
import struct
import tracemalloc
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st

MAX_CPU_SECONDS = 10
MAX_BYTES = 200 << 20
"""Far more than any input here needs. They catch a cost that grows faster than the input, on however busy a machine."""
MAX_INFLATED_CHARS = 500_000


class Raw:
    """Text that goes into a document as it stands, to spell what no encoder would write."""

    def __init__(self, text):
        self.text = text

    def __repr__(self):
        return self.text


def nested(depth, opener="[", closer="]"):
    return Raw(opener * depth + "0" + closer * depth)


NUMBERS = [0, 1, -1, 2, 255, 256, 0.5, -0.0, 1e-320, 1e6, 1e30, 3e38, -3e38, 1e100, 1.7e308, -1.7e308]
NUMBERS += [2**bits + offset for bits in (20, 31, 32, 40, 53, 63, 64) for offset in (-1, 0)]
TEXTS = ["", " ", "\n", "\0", "\ud800", "\udcff", "\x1b[2J", "\u202e", "\u0663", "\u00b2", "\u0130", "\U0001f98a"]
TEXTS += ["<b>", "[/red]", "{0}", "%s", '"', "'", "\\", "[", "{", "/", "..", ":", "@", "#", "?", "-1", "1e999", "NaN"]
VALUES = [None, True, False, [], {}, [[]], [{}], [None], {"": None}, math.nan, math.inf, -math.inf]
VALUES += [Raw("1e999"), Raw("9" * 400), Raw("9" * 5000), Raw("0x" + "f" * 5000)]
VALUES += map(Raw, ["{1, 2}", "(1, 2)", "b'1'", "1j", "...", "{1: 2, None: 3}"])
# Just inside the limits of russet, pydantic, orjson's encoder, Python and orjson's decoder, and then past them all.
VALUES += [nested(depth) for depth in (28, 190, 248, 251, 600, 1018, 20_000)]
VALUES += [nested(depth, '{"a":', "}") for depth in (28, 248, 600, 1018)]
DTYPES = "BOOL U8 I8 F8_E4M3 F8_E5M2 F8_E8M0 F4 F6_E2M3 I16 U16 F16 BF16 I32 U32 F32 C64 F64 I64 U64".split()  # noqa: SIM905


def fuzz(test):
    """Run a test many times, each with a seeded `Random` as `rng`. A failure prints its seed and its mutations."""
    # The seed is all that hypothesis draws, so there is nothing to shrink. An input has at most three mutations.
    options = {"phases": [Phase.generate], "print_blob": True}
    if examples := os.environ.get("FUZZ_EXAMPLES"):
        options |= {"max_examples": int(examples), "derandomize": False}
    return settings(**options)(given(rng=st.randoms(use_true_random=True))(test))


@contextmanager
def capped():
    """Fail the test if the block takes more processor time or memory than the caps.

    Python's and numpy's allocations are traced. Others, such as Arrow's, show only on Linux, in the resident size.
    """
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    resident = _peak_resident()
    previous = signal.signal(signal.SIGPROF, lambda *_: pytest.fail(f"it took over {MAX_CPU_SECONDS} s of CPU"))
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
    tracemalloc.start()
    try:
        yield
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
        assert peak < MAX_BYTES, f"it took {peak >> 20} MB"
        assert (grown := _peak_resident() - resident) < 2 * MAX_BYTES, f"it took {grown >> 20} MB"


def _peak_resident():
    """Return the most bytes that this process has had in memory, or 0 if the system does not say."""
    with suppress(OSError):
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    return 0


def to_json(value):
    """Return a value as JSON, as far as it is that. A NaN, half a surrogate pair and `Raw` text are all let through."""
    raws = []

    def hold(raw):
        raws.append(raw.text)
        return "\x01raw"

    first, *rest = json.dumps(value, default=hold).split(r'"\u0001raw"')
    return first + "".join(raw + text for raw, text in zip(raws, rest, strict=True))


def mutated(rng, value, words=()):
    """Return a copy of a JSON value with one to three parts changed. `words` are what its parser looks for in text."""
    root = [copy.deepcopy(value)]
    for _ in range(rng.choice([1, 1, 2, 3])):
        places = list(_places(root))
        path, parent, key = rng.choice(places)
        action = rng.random()
        if action < 0.08 and parent is not root:
            note(f"{path} is deleted")
            del parent[key]
        elif action < 0.16 and isinstance(parent, dict):
            name = rng.choice([*words, *TEXTS[:5], key.upper()])
            note(f"{path} is given as {name!r}")
            parent[name] = parent.pop(key) if rng.random() < 0.5 else copy.deepcopy(parent[key])
        else:
            _, other, other_key = rng.choice(places)
            parent[key] = copy.deepcopy(other[other_key] if action < 0.24 else _changed(rng, parent[key], words))
            note(f"{path} = {reprlib.repr(parent[key])}")
    return root[0]


def _places(parent, path=""):
    """Yield the path, the container and the key of every value in a document, but for those late in a long one."""
    for key in list(parent)[:40] if isinstance(parent, dict) else range(min(len(parent), 6)):
        yield f"{path}/{key!a:.40}", parent, key
        if isinstance(parent[key], dict | list):
            yield from _places(parent[key], f"{path}/{key!a:.40}")


def _changed(rng, value, words):
    """Return something in a value's place. Mostly it is of the same type, so that it gets past the first checks."""
    if rng.random() < 0.3 or value is None or isinstance(value, Raw):
        return rng.choice(rng.choice([NUMBERS, TEXTS, VALUES, VALUES]))
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return rng.choice([value + 1, value - 1, -value, rng.choice(NUMBERS), rng.choice(NUMBERS)])
    if isinstance(value, str):
        return mutated_text(rng, value, words)
    if rng.random() < 0.5 or not value:
        return rng.choice([to_json(value), repr(value), [value]])
    if isinstance(value, dict):
        item = rng.choice([*value.values(), None])
        return value | {str(number): item for number in range(_repeats(rng, len(to_json(item)) + 10))}
    item = rng.choice([value[0], value[-1], {}, None])
    return [*value, *[item] * _repeats(rng, len(to_json(item)) + 2)]


def _repeats(rng, size):
    """Return how often to repeat something of this size. Now and then that fills much of a message."""
    most = max(1, MAX_INFLATED_CHARS // max(1, size))
    return min(most, rng.choices([1, 2, 30, 300, most], [70, 15, 12, 2.5, 0.5])[0])


def mutated_text(rng, text, words=()):
    """Return text with a stretch replaced by an odd character, one of `words` or a part of it, maybe repeated."""
    start = rng.choice([0, len(text), rng.randint(0, len(text))])
    end = rng.choice([start, start, rng.randint(start, len(text)), len(text)])
    own = text[rng.randint(0, len(text)) :][: rng.randint(1, 20)]
    piece = rng.choice(rng.choice([TEXTS, words or TEXTS, [own]]))
    times = _repeats(rng, len(piece))
    note(f"text[{start}:{end}] = {piece!r} * {times}")
    return text[:start] + piece * times + text[end:]


def mutated_bytes(rng, data):
    """Return bytes that are cut short, or have a bit flipped, a stretch moved or a number overwritten."""
    start = rng.randint(0, len(data))
    flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in data[start : start + 1])
    extreme = rng.choice([b"\0", b"\xff", b"\x7f", b"\x80"]) * rng.choice([1, 2, 4, 8])
    moved = data[rng.randint(0, len(data)) :][:64]
    piece, length = rng.choice([(b"", len(data)), (flipped, 1), (flipped, 1), (extreme, len(extreme)), (moved, 0)])
    note(f"bytes[{start}:{start + length}] = {piece!r}")
    return data[:start] + piece + data[start + length :]


def mutated_json(rng, document, words=()):
    """Return the bytes of a JSON document with some of its values, or now and then some of its bytes, changed."""
    if rng.random() < 0.1:
        return mutated_bytes(rng, document)
    return to_json(mutated(rng, json.loads(document), words)).encode()


def mutated_array(rng, array):
    """Return an array with extreme values in it or, less often, with another type or shape."""
    if rng.random() < 0.2 or not array.size:
        changed = rng.choice([array[1:], array[None], array.T, array.astype(np.float64), np.zeros((), array.dtype)])
        note(f"an array becomes {changed.dtype} {changed.shape}")
        return changed.copy()
    if array.dtype.kind == "f":
        values = [0, 1e-45, 1e-3, 9999, 999_999, 9e11, 1e19, 3.4e38, math.inf, math.nan]
    else:
        values = [0, 0, 1, 1, 2, 3, 12, 13, 127, 255, 2**22, 2**31 - 1]
    value = rng.choice(values) * rng.choice([1, -1])
    where = rng.choice([rng.randrange(array.size), 0, -1, slice(None), slice(None, None, 2)])
    note(f"{array.dtype} {array.shape}[{where}] = {value}")
    changed = array.copy()
    flat = changed.reshape(-1).view(np.uint8 if array.dtype == bool else array.dtype)  # A file's bool is any byte.
    flat[where] = np.array(value).astype(flat.dtype)
    return changed


def mutated_arrays(rng, data):
    """Return a safetensors file with some of its arrays' values changed, or else as `mutated_tensor_file` does."""
    if rng.random() < 0.3:
        return mutated_tensor_file(rng, data)
    arrays = safetensors.numpy.load(data)
    for name in rng.sample(sorted(arrays), rng.choice([1, 1, 2])):
        note(f"in {name}")
        arrays[name] = mutated_array(rng, arrays[name])
    return safetensors.numpy.save(arrays)


def mutated_tensor_file(rng, data):
    """Return a safetensors file whose header lies, or whose bytes are damaged."""
    if rng.random() < 0.3:
        return mutated_bytes(rng, data)
    (size,) = struct.unpack("<Q", data[:8])
    header = json.loads(data[8 : 8 + size])
    if rng.random() < 0.3:  # The same bytes as another type, with a shape to match, pass the library's own checks.
        entry = header[rng.choice(sorted(header.keys() - {"__metadata__"}))]
        start, end = entry["data_offsets"]
        entry["dtype"] = rng.choice(DTYPES)
        bits = int(entry["dtype"].partition("_")[0].lstrip("BOLUIFC") or 8)
        entry["shape"] = [1] * rng.choice([0, 0, 1, 100]) + [(end - start) * 8 // bits]
        note(f"a tensor becomes {reprlib.repr(entry)}")
    else:
        header = mutated(rng, header, DTYPES)
    return with_header(header, data[8 + size :])


def with_header(header, data=b""):
    """Return a safetensors file with this header, whatever it says."""
    encoded = to_json(header).encode()
    return struct.pack("<Q", len(encoded)) + encoded + data
