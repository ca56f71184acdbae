"""An anchor: all the weights, as a safetensors file that transformers and mlx-lm can also load.

The layout is written and mapped here because the safetensors library cannot give bfloat16 to numpy.
"""

import math
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import orjson

from russet.errors import brief
from russet.weights.planes import Bits, Digest, Mismatch, Shapes, Source, check_labels, labels

CODEC = "raw"
_LARGEST_HEADER = 100_000_000


def write_anchor(file: BinaryIO, shapes: Shapes, tensors: Iterable[Bits], digest: str) -> None:
    """Write `tensors`, which come in the order of `shapes`, one at a time."""
    header: dict[str, Any] = {"__metadata__": labels("anchor", CODEC) | {"format": "pt", "digest": digest}}
    offset = 0
    for name, shape in shapes.items():
        end = offset + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [offset, end]}
        offset = end
    encoded = orjson.dumps(header)
    encoded += b" " * (-len(encoded) % 8)
    file.write(struct.pack("<Q", len(encoded)) + encoded)
    for bits in tensors:
        file.write(np.ascontiguousarray(bits).data)


def write_source(file: BinaryIO, source: Source) -> None:
    """Reads the tensors twice, so as to hold only one at a time."""
    shapes, digest = {}, Digest()
    for name, bits in source():
        shapes[name] = bits.shape
        digest.add(name, bits.shape, bits)
    write_anchor(file, shapes, (bits for _, bits in source()), digest.hex())


def open_anchor(path: Path) -> dict[str, Bits]:
    """Map an anchor's tensors without reading them. The caller checks their digest."""
    try:
        with path.open("rb") as file:
            (size,) = struct.unpack("<Q", file.read(8))
            header = orjson.loads(file.read(min(size, _LARGEST_HEADER)))
        check_labels(header.pop("__metadata__"), "anchor", CODEC)
        data = np.asarray(np.memmap(path, np.uint16, "r", offset=8 + size))
        return {
            name: data[entry["data_offsets"][0] // 2 : entry["data_offsets"][1] // 2].reshape(entry["shape"])
            for name, entry in header.items()
        }
    except (struct.error, ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise Mismatch(f"the anchor is damaged: {brief(error)}") from error
