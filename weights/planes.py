"""Published weights as bit patterns, and the digest that identifies them.

numpy has no bfloat16, so a tensor of the bf16 plane is an array of uint16.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import orjson
import xxhash
from numpy.typing import NDArray

Bits = NDArray[np.uint16]
Shapes = Mapping[str, tuple[int, ...]]
Source = Callable[[], Iterable[tuple[str, Bits]]]
"""Yields a fresh copy of each tensor, in the order of their sorted names."""

FORMAT = "1"
PLANE = "bf16"


class Mismatch(Exception):
    """An object is damaged, or does not belong with the weights that it was applied to."""


class Digest:
    """Covers every tensor's name, shape and bits, whatever order they are added in."""

    def __init__(self) -> None:
        self._tensors: dict[str, Any] = {}

    def add(self, name: str, shape: tuple[int, ...], bits: Bits) -> None:
        self._tensors[name] = [shape, xxhash.xxh3_128_hexdigest(np.ascontiguousarray(bits).data)]

    def hex(self) -> str:
        return xxhash.xxh3_128_hexdigest(orjson.dumps(self._tensors, option=orjson.OPT_SORT_KEYS))


def digest_of(tensors: Mapping[str, Bits]) -> str:
    digest = Digest()
    for name, bits in tensors.items():
        digest.add(name, bits.shape, bits)
    return digest.hex()


def check_labels(metadata: Mapping[str, str], kind: str, codec: str) -> None:
    for key, value in labels(kind, codec).items():
        if metadata.get(key) != value:
            raise Mismatch(f"its {key} is {metadata.get(key)!r}, and this russet reads {value!r}")


def labels(kind: str, codec: str) -> dict[str, str]:
    return {"russet": FORMAT, "kind": kind, "codec": codec, "plane": PLANE}
