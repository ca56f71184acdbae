"""A model by its own library's plainest route: one whole sequence, on the CPU, in float32, with no cache."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import orjson
from numpy.typing import NDArray

from russet.weights.planes import Bits

Plain = tuple[dict[str, Bits], NDArray[np.float32]]
"""The weights in the bf16 plane, and the logits that those very values give."""


def by_transformers(source: Path, tokens: Sequence[int]) -> Plain:
    import torch
    import transformers

    from russet.models.network import to_bits

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, use_safetensors=True)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(parameter.bfloat16())
        logits = model(torch.tensor([tokens])).logits[0].numpy()
    return {name: to_bits(parameter) for name, parameter in model.named_parameters()}, logits


def by_mlx_lm(source: Path, config: Path, tokens: Sequence[int]) -> Plain:
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_lm.utils import load_model

    with mx.stream(mx.cpu):
        model, _ = load_model(source, model_config=orjson.loads(config.read_bytes()))
        model.set_dtype(mx.bfloat16)
        plane = {name: np.array(value.view(mx.uint16)) for name, value in tree_flatten(model.parameters())}
        model.set_dtype(mx.float32)
        return plane, np.array(model(mx.array([tokens]))[0])
