"""A model by its own library's plainest route, with no run: its weights, and one float32 pass on the CPU."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from russet.errors import UserError, brief
from russet.weights.planes import Bits


def weights_in(name: str, source: Path, description: Path) -> Iterator[tuple[str, Bits]]:
    """The weights in `source`, as the bf16 plane."""
    try:
        yield from _mlx_weights(source, description) if name == "mlx" else _torch_weights(source)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"The weights in {source} cannot be loaded: {brief(error)}. Fetch them again.") from error


def logits(name: str, source: Path, description: Path, tokens: Sequence[int]) -> NDArray[np.float32]:
    """From the weights' bfloat16 values, on one whole sequence, with no cache."""
    if name == "mlx":
        import mlx.core as mx

        with mx.stream(mx.cpu):
            model = _by_mlx_lm(source, description)
            model.set_dtype(mx.float32)
            return np.array(model(mx.array([tokens]))[0])
    import torch

    with torch.no_grad():
        return np.array(_by_transformers(source).float()(torch.tensor([tokens])).logits[0].numpy())


def _torch_weights(source: Path) -> Iterator[tuple[str, Bits]]:
    import torch

    from russet.models.network import Network

    return Network.pretrained(source, 0, torch.device("cpu"), "auto").plane()


def _mlx_weights(source: Path, description: Path) -> Iterator[tuple[str, Bits]]:
    import mlx.core as mx
    from mlx.utils import tree_flatten

    from russet.consumers.text.engines.mlx_weights import plane_pieces

    tensors = tree_flatten(_by_mlx_lm(source, description).parameters())
    while tensors:  # Each is read when it is needed, and freed after.
        name, value = tensors.pop()
        yield from plane_pieces(name, np.array(value.view(mx.uint16)))


def _by_transformers(source: Path) -> Any:
    import torch

    from russet.models.network import load_pretrained

    return load_pretrained(source, torch.bfloat16)


def _by_mlx_lm(source: Path, description: Path) -> Any:
    import mlx.core as mx
    from mlx_lm.utils import load_model

    model, _ = load_model(source, lazy=True, model_config=orjson.loads((description / "config.json").read_bytes()))
    model.set_dtype(mx.bfloat16)
    return model
