"""Published weights as bit patterns, and the digest that identifies them.

numpy has no bfloat16, so such a tensor is an array of uint16. In the int8g64 plane, a matrix X.weight is uint8 codes,
and X.scales and X.biases have one bfloat16 each for every 64 codes of a row: a value is scale * code + bias.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
import xxhash
from numpy.typing import NDArray

Bits = NDArray[np.unsignedinteger[Any]]
Shapes = Mapping[str, tuple[int, ...]]
Source = Callable[[], Iterable[tuple[str, Bits]]]
"""Yields a fresh copy of each tensor."""

FORMAT = "1"
BF16, INT8 = PLANES = ("bf16", "int8g64")
GROUP = 64
PARTS = (".weight", ".scales", ".biases")


@dataclass(frozen=True)
class WeightFormat:
    """What an engine must hold, beyond the model's config."""

    plane: str = BF16
    lora_rank: int = 0
    lora_alpha: float = 0.0

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank

    def quantises(self, name: str, shape: tuple[int, ...]) -> bool:
        """Norms, convolutions, routers and adapters stay as they are, as does a row that is not whole groups."""
        matrix = len(shape) == 2 and shape[1] % GROUP == 0 and name.endswith(".weight")
        return self.plane == INT8 and matrix and not name.endswith(".gate.weight") and not is_adapter(name)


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


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def quantised_part_names(name: str) -> list[str]:
    """The names of a quantised matrix's codes, scales and biases, given any one."""
    return [name.rpartition(".")[0] + part for part in PARTS]


def is_codes(name: str, names: Collection[str]) -> bool:
    return name.endswith(PARTS[0]) and quantised_part_names(name)[1] in names


def plane_of(names: Iterable[str]) -> str:
    return INT8 if any(name.endswith(PARTS[1]) for name in names) else BF16


def bf16_to_float32(bits: Bits) -> NDArray[np.float32]:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def float32_to_bf16(values: NDArray[np.float32]) -> Bits:
    """To the nearest bfloat16, and to the even one of two."""
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)


def dequantised(codes: Bits, scales: Bits, biases: Bits) -> NDArray[np.float32]:
    values = codes.reshape(-1, GROUP) * bf16_to_float32(scales).reshape(-1, 1)
    values += bf16_to_float32(biases).reshape(-1, 1)
    return values.reshape(codes.shape)


def values_of(tensors: Mapping[str, Bits], name: str) -> NDArray[np.float32]:
    return (
        dequantised(*(tensors[part] for part in quantised_part_names(name)))
        if is_codes(name, tensors)
        else bf16_to_float32(tensors[name])
    )


def model_names(tensors: Collection[str]) -> list[str]:
    """Those that the model itself has."""
    return [name for name in tensors if not name.endswith(PARTS[1:]) and not is_adapter(name)]


def check_labels(metadata: Mapping[str, str], kind: str, codec: str) -> None:
    for key, value in labels(kind, codec, INT8 if metadata.get("plane") == INT8 else BF16).items():
        if metadata.get(key) != value:
            raise Mismatch(f"its {key} is {metadata.get(key)!r}, and this russet reads {value!r}")


def labels(kind: str, codec: str, plane: str) -> dict[str, str]:
    return {"russet": FORMAT, "kind": kind, "codec": codec, "plane": plane}
