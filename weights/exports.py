"""Writing published weights as the files that transformers, mlx-lm and peft load."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
import orjson
from numpy.typing import NDArray

from russet.files.atomic import atomic_write
from russet.weights.anchors import write_anchor, write_tensors
from russet.weights.planes import (
    GROUP,
    INT8,
    Bits,
    WeightFormat,
    bf16_to_float32,
    digest_of,
    float32_to_bf16,
    is_adapter,
    model_names,
    values_of,
)

Kind = Literal["model", "bf16", "int8", "adapter"]
"""The formats that can be exported."""
MLX_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
"""What mlx-lm calls each of LFM2-MoE's feed-forward matrices."""
STACKED = "switch_mlp"
"""What mlx-lm calls a layer's experts, whose matrices it stacks along a new first axis."""


def write_model(folder: Path, tensors: Mapping[str, Bits], weight_format: WeightFormat, kind: Kind = "model") -> None:
    """Write model.safetensors into a folder that has the model's config.json, and update the config to match.

    With LoRA, `tensors` must hold the base weights as well as the adapters. The kinds are:

        model   Exactly the published values. These need float32 if they are dequantised or have adapters merged in.
        bf16    The same values, rounded to bfloat16.
        int8    The quantised tensors as they are, for mlx-lm.
    """
    config = orjson.loads((folder / "config.json").read_bytes())
    shapes = {name: tensors[name].shape for name in model_names(tensors)}
    with atomic_write(folder / "model.safetensors") as file:
        if kind == "int8":
            _write_for_mlx_lm(file, tensors, config["model_type"])
            config["quantization"] = {"group_size": GROUP, "bits": 8}
        elif weight_format.plane != INT8 and not weight_format.lora_rank:
            write_anchor(file, shapes, (tensors[name] for name in shapes), digest_of(tensors))
        elif kind == "model":
            write_tensors(
                file, shapes, (_merged_values(tensors, name, weight_format) for name in shapes), {}, float32=True
            )
            config["dtype"] = "float32"
        else:
            write_tensors(
                file, shapes, (float32_to_bf16(_merged_values(tensors, name, weight_format)) for name in shapes), {}
            )
    _write_json(folder / "config.json", config)


def write_adapter(
    folder: Path, tensors: Mapping[str, Bits], weight_format: WeightFormat, model: str, revision: str
) -> None:
    """Write the LoRA adapters among `tensors` into `folder` in peft's format, naming `model` as their base."""
    adapters = {f"base_model.model.{name}": bits for name, bits in tensors.items() if is_adapter(name)}
    with atomic_write(folder / "adapter_model.safetensors") as file:
        write_tensors(file, {name: bits.shape for name, bits in adapters.items()}, adapters.values(), {})
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model,
        "revision": None if revision == "local" else revision,
        "r": weight_format.lora_rank,
        "lora_alpha": weight_format.lora_alpha,
        "target_modules": sorted({name.partition(".lora_")[0] for name in tensors if is_adapter(name)}),
    }
    _write_json(folder / "adapter_config.json", config)


def _write_for_mlx_lm(file: IO[bytes], tensors: Mapping[str, Bits], model_type: str) -> None:
    """Write quantised tensors as a safetensors file, with the names and shapes that mlx-lm expects."""
    stacks = _lfm2_moe_stacks(tensors) if model_type == "lfm2_moe" else {name: [name] for name in tensors}
    shapes = {}
    for name, members in stacks.items():
        shape = tensors[members[0]].shape
        shapes[name] = (len(members), *shape) if STACKED in name else shape
    write_tensors(file, shapes, (tensors[member] for members in stacks.values() for member in members), {})


def _lfm2_moe_stacks(names: Iterable[str]) -> dict[str, list[str]]:
    """Map each of mlx-lm's tensor names for LFM2-MoE to the published tensors that are stacked to make it.

    mlx-lm renames and stacks this model's weights as it loads them, but not their scales, so the export has to.
    """
    stacks: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: (len(name), name)):  # So that expert 10 follows expert 9.
        renamed = ".".join(MLX_NAMES.get(word, word) for word in re.sub(r"experts\.\d+", STACKED, name).split("."))
        stacks.setdefault(renamed, []).append(name)
    return stacks


def _merged_values(tensors: Mapping[str, Bits], name: str, weight_format: WeightFormat) -> NDArray[np.float32]:
    """Return the values of tensor `name` in float32, dequantised and with any LoRA adapter of its own added in."""
    values = values_of(tensors, name)
    down, up = (f"{name.removesuffix('.weight')}.lora_{side}.weight" for side in "AB")
    if down in tensors:
        values += np.float32(weight_format.lora_scale) * bf16_to_float32(tensors[up]) @ bf16_to_float32(tensors[down])
    return values


def _write_json(path: Path, fields: Mapping[str, Any]) -> None:
    path.write_bytes(orjson.dumps(fields, option=orjson.OPT_INDENT_2))
