"""Published weights as the files that other libraries load."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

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
MLX_NAMES, STACKED = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}, "switch_mlp"
"""What mlx-lm calls LFM2-MoE's matrices, and a layer's experts."""


def write_model(folder: Path, tensors: Mapping[str, Bits], form: WeightFormat, kind: Kind = "model") -> None:
    """Add the weights to a folder that has the config. `tensors` has any base's too.

    A `model` has exactly the published values, which takes float32 once they are dequantised or merged.
    """
    config = orjson.loads((folder / "config.json").read_bytes())
    shapes = {name: tensors[name].shape for name in model_names(tensors)}
    with atomic_write(folder / "model.safetensors") as file:
        if kind == "int8":
            stacks = _as_mlx_lm_stacks(tensors) if config["model_type"] == "lfm2_moe" else {n: [n] for n in tensors}
            shapes = {name: (len(each),) * (STACKED in name) + tensors[each[0]].shape for name, each in stacks.items()}
            write_tensors(file, shapes, (tensors[name] for each in stacks.values() for name in each), {})
            config["quantization"] = {"group_size": GROUP, "bits": 8}
        elif not (form.plane == INT8 or form.lora_rank):
            write_anchor(file, shapes, (tensors[name] for name in shapes), digest_of(tensors))
        else:
            values, wide = (_merged(tensors, name, form) for name in shapes), kind == "model"
            write_tensors(file, shapes, values if wide else map(float32_to_bf16, values), {}, wide)
            config |= {"dtype": "float32"} if wide else {}
    _write_json(folder / "config.json", config)


def write_adapter(folder: Path, tensors: Mapping[str, Bits], form: WeightFormat, model: str, revision: str) -> None:
    """As peft saves one."""
    adapters = {f"base_model.model.{name}": bits for name, bits in tensors.items() if is_adapter(name)}
    with atomic_write(folder / "adapter_model.safetensors") as file:
        write_tensors(file, {name: bits.shape for name, bits in adapters.items()}, adapters.values(), {})
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model,
        "revision": None if revision == "local" else revision,
        "r": form.lora_rank,
        "lora_alpha": form.lora_alpha,
        "target_modules": sorted({name.partition(".lora_")[0] for name in tensors if is_adapter(name)}),
    }
    _write_json(folder / "adapter_config.json", config)


def _as_mlx_lm_stacks(names: Iterable[str]) -> dict[str, list[str]]:
    """mlx-lm renames and stacks this model's weights as it loads them, but not their scales."""
    stacks: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: (len(name), name)):  # So that expert 10 follows expert 9.
        renamed = ".".join(MLX_NAMES.get(word, word) for word in re.sub(r"experts\.\d+", STACKED, name).split("."))
        stacks.setdefault(renamed, []).append(name)
    return stacks


def _merged(tensors: Mapping[str, Bits], name: str, form: WeightFormat) -> NDArray[np.float32]:
    values = values_of(tensors, name)
    down, up = (f"{name.removesuffix('.weight')}.lora_{side}.weight" for side in "AB")
    if down in tensors:
        values += np.float32(form.lora_scale) * bf16_to_float32(tensors[up]) @ bf16_to_float32(tensors[down])
    return values


def _write_json(path: Path, fields: Mapping[str, Any]) -> None:
    path.write_bytes(orjson.dumps(fields, option=orjson.OPT_INDENT_2))
