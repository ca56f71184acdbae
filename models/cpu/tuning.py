"""The changes that a `Network` makes to its model once it knows that it will compute on a CPU."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from russet.models.cpu.cores import cores
from russet.models.cpu.linear import use_onednn
from russet.runtime import keep_freed_memory


def tune_modules(layers: Sequence[nn.Module], output_layer: nn.Module) -> None:
    """Switch a model's linear layers to oneDNN, rebalance the cores before each layer, and tune the allocator."""
    keep_freed_memory()
    use_onednn(output_layer)
    for layer in layers:
        use_onednn(layer)
        layer.register_forward_pre_hook(_take_cores)


def _take_cores(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """Claim this process's share of the cores now, and again when the backward pass reaches this layer."""
    cores().take()
    if inputs[0].requires_grad:
        inputs[0].register_hook(lambda _: cores().take())


def split_tied_gradient(model: Any) -> dict[str, Tensor]:
    """Give a tied, trainable embedding a second parameter on the same memory, whose gradient is sparse.

    Returns that parameter by its name, or an empty dict for any other embedding. A pass looks up few rows, and would
    otherwise fill a whole table with zeros only to add it to the output layer's gradient.
    """
    embeddings = model.model.embed_tokens
    if embeddings.weight is not model.lm_head.weight or not embeddings.weight.requires_grad:
        return {}
    embeddings.weight = nn.Parameter(embeddings.weight.detach())
    embeddings.sparse = True
    return {"model.embed_tokens.weight": embeddings.weight}
