"""A decoding step of the Llama kind for MLX's CPU back end, in fewer and larger calls than mlx-lm's layers make.

Metal has kernels that do this already, and keeps mlx-lm's layers.
"""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.models.activations import swiglu

KINDS = ("llama", "qwen2", "qwen3")


def suits(model: Any) -> bool:
    return model.model_type in KINDS and not getattr(model.args, "sliding_window", None)


def step(model: Any, tokens: Any, caches: Sequence[Any]) -> Any:
    """[lines, 1] -> [lines, hidden]"""
    hidden = model.embed_tokens(tokens)[:, 0]
    for layer, cache in zip(model.layers, caches, strict=True):
        hidden += _attend(layer.self_attn, layer.input_layernorm(hidden), cache)
        mlp, normed = layer.mlp, layer.post_attention_layernorm(hidden)
        hidden += product(mlp.down_proj, swiglu(product(mlp.gate_proj, normed), product(mlp.up_proj, normed)))
    return model.norm(hidden)


def product(layer: Any, inputs: Any) -> Any:
    """For a few rows, BLAS is faster with the weight on the left. An embedding is taken as the head tied to it."""
    if type(layer) not in (nn.Linear, nn.Embedding):
        return getattr(layer, "as_linear", layer)(inputs)
    outputs = (layer.weight @ inputs.T).T
    return outputs + layer.bias if "bias" in layer else outputs


def _attend(attention: Any, inputs: Any, cache: Any) -> Any:
    lines, heads, key_heads = len(inputs), attention.n_heads, attention.n_kv_heads
    query = product(attention.q_proj, inputs).reshape(lines, heads, 1, -1)
    key, value = (product(attention[name], inputs).reshape(lines, key_heads, 1, -1) for name in ("k_proj", "v_proj"))
    if "q_norm" in attention:
        query, key = attention.q_norm(query), attention.k_norm(key)
    query, key = mx.split(attention.rope(mx.concatenate([query, key], axis=1), offset=cache.offset), [heads], axis=1)
    keys, values = cache.update_and_fetch(key, value)
    # The query heads that share a key head stand in as that head's positions, so each key is read once.
    grouped = query.reshape(lines, key_heads, heads // key_heads, -1)
    mixed = mx.fast.scaled_dot_product_attention(grouped, keys, values, scale=attention.scale, mask=cache.mask)
    return product(attention.o_proj, mixed.reshape(lines, -1))
