"""An mlx-lm model in the run's form, whose weights are written in place as the plane's tensors."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.utils import load_model

from russet.weights.exports import MLX_NAMES, STACKED
from russet.weights.planes import GROUP, INT8, Bits, WeightFormat
from russet.weights.updates import Patch

_FILE_NAMES = {theirs: ours for ours, theirs in MLX_NAMES.items()}


class _Adapted(nn.Module):  # type: ignore[misc]
    """Kept apart from its base, as in the trainer: merging would round a small adapter away."""

    def __init__(self, base: Any, shape: tuple[int, int], form: WeightFormat) -> None:
        super().__init__()
        self.base_layer, self.scale = base, form.lora_scale
        self.lora_A = nn.Linear(shape[1], form.lora_rank, bias=False)
        self.lora_B = nn.Linear(form.lora_rank, shape[0], bias=False)

    def __call__(self, inputs: Any) -> Any:
        return self.base_layer(inputs) + self.scale * self.lora_B(self.lora_A(inputs))


def plane_pieces(name: str, array: Any) -> Iterator[tuple[str, Any]]:
    """mlx-lm stacks a layer's experts, and renames LFM2-MoE's matrices."""
    words = name.replace(".base_layer.", ".").split(".")
    name = ".".join(_FILE_NAMES.get(word, word) if "feed_forward" in words else word for word in words)
    if STACKED in words:
        yield from ((name.replace(STACKED, f"experts.{number}"), array[number]) for number in range(len(array)))
    else:
        yield name, array


class MlxWeights:
    def __init__(self, folder: Path, dtype: str, form: WeightFormat) -> None:
        # Until it is evaluated, a placeholder takes no memory: an int8 model never exists in any wider form.
        self._model = _shaped(load_model(folder, lazy=True, strict=False)[0], form)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._bits: dict[str, Bits] = {}
        parameters = []
        for name, placeholder in tree_flatten(self._model.parameters()):
            codes, shape = placeholder.dtype == mx.uint32, tuple(placeholder.shape)
            parameter = mx.zeros(shape, mx.uint32 if codes else getattr(mx, dtype))
            mx.eval(parameter)
            # numpy shares the parameter's memory, so updates happen in place, and reads need no MLX stream.
            bits = np.array(parameter.view(mx.uint8 if codes else mx.uint16), copy=False)
            if dtype == "float32" and not codes:
                bits = bits[..., 1::2]  # A bfloat16 is the upper half of a float32.
            for piece, view in plane_pieces(name, bits):
                # A depthwise convolution is [channels, width, 1] here and [channels, 1, width] in the plane.
                self.shapes[piece] = (shape[0], 1, shape[1]) if name.endswith("conv.conv.weight") else view.shape
                self._bits[piece] = view.reshape(-1)
                assert np.may_share_memory(self._bits[piece], bits)
            parameters.append((name, parameter))
        self._model.load_weights(parameters)

    def read(self, name: str) -> Bits:
        return self._bits[name].copy()

    def write(self, patch: Patch) -> None:
        mx.synchronize()
        self._bits[patch.name][slice(None) if patch.positions is None else patch.positions] = patch.values


def _shaped(model: Any, form: WeightFormat) -> Any:
    adapted = {
        path: module.weight.shape
        for path, module in model.named_modules()
        if form.lora_rank and isinstance(module, nn.Linear) and ".layers." in path and not path.endswith(".gate")
    }
    if form.plane == INT8:

        def wanted(path: str, module: Any) -> bool:
            return hasattr(module, "to_quantized") and form.quantises(f"{path}.weight", module.weight.shape[-2:])

        nn.quantize(model, GROUP, 8, class_predicate=wanted)
    if adapted:
        modules = dict(model.named_modules())
        model.update_modules(
            tree_unflatten([(path, _Adapted(modules[path], shape, form)) for path, shape in adapted.items()])
        )
    return model
