"""Llama-style decoder layers for inference, in about a third of the operations that transformers' layers take."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from russet.models.layouts import Layout

FUSABLE_ARCHITECTURES = ("llama", "qwen2", "qwen3")


def can_fuse(model: Any) -> bool:
    """Return whether `FusedDecoder` implements this model's architecture. The caller must rule out LoRA adapters."""
    return model.config.model_type in FUSABLE_ARCHITECTURES and model.config.hidden_act == "silu"


class FusedDecoder:
    """An inference-only replacement for a model's stack of layers.

    It shares memory with the model's weights, so it sees every update that is written to them in place.
    """

    def __init__(self, model: Any) -> None:
        self._model = model.model
        self.layers = [_FusedLayer(layer) for layer in model.model.layers]

    def hidden_states(self, layout: Layout) -> Tensor:
        """Run the layers and the final norm on a layout's tokens. Returns [tokens, hidden]."""
        hidden = self._model.embed_tokens(layout.tokens)
        cos, sin = (each[0, :, None] for each in self._model.rotary_emb(hidden, layout.positions[None]))
        # With the sign folded into sin, rotating half of a head is a plain roll.
        sin[..., : sin.shape[-1] // 2].neg_()
        for layer in self.layers:
            hidden = layer(hidden, cos, sin, layout)
        return _rms_norm(hidden, self._model.norm)


class _FusedLayer(nn.Module):
    """One decoder layer, with a single matrix for query, key and value, and another for the MLP's gate and up."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        attention = layer.self_attn
        self.qkv = _concatenate_linears(attention.q_proj, attention.k_proj, attention.v_proj)
        self.out = attention.o_proj
        self.gate_up = _concatenate_linears(layer.mlp.gate_proj, layer.mlp.up_proj)
        self.down = layer.mlp.down_proj
        self._norms = (layer.input_layernorm, layer.post_attention_layernorm)
        self._query_key_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else ()
        self._query_key_heads = [
            each.out_features // attention.head_dim for each in (attention.q_proj, attention.k_proj)
        ]
        self._head_dim: int = attention.head_dim
        self._index: int = attention.layer_idx
        self._scale: float = attention.scaling

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor, layout: Layout) -> Tensor:
        # Calling `forward` directly skips nn.Module's hook handling, which shows in a step of many small operations.
        heads = self.qkv.forward(_rms_norm(hidden, self._norms[0])).unflatten(1, (-1, self._head_dim))
        query_key, value = heads.tensor_split([sum(self._query_key_heads)], dim=1)
        if self._query_key_norms:
            parts = query_key.split(self._query_key_heads, dim=1)
            query_key = torch.cat(list(map(_rms_norm, parts, self._query_key_norms)), dim=1)
        rotated = torch.addcmul(query_key * cos, query_key.roll(self._head_dim // 2, -1), sin)
        query, key = rotated.transpose(0, 1).split(self._query_key_heads)
        attended = layout.attend(self._index, query, key, value.transpose(0, 1), self._scale)
        hidden = self.out.forward(attended.flatten(1)).add_(hidden)
        gate, up = self.gate_up.forward(_rms_norm(hidden, self._norms[1])).chunk(2, dim=1)
        output: Tensor = self.down.forward(functional.silu(gate).mul_(up)).add_(hidden)
        return output


def _rms_norm(values: Tensor, norm: Any) -> Tensor:
    """Apply a transformers RMS norm module in one operation."""
    return functional.rms_norm(values, values.shape[-1:], norm.weight, norm.variance_epsilon)


def _concatenate_linears(*parts: Any) -> nn.Linear:
    """Return one linear layer that gives all the parts' outputs, and make their parameters views of its own."""
    has_bias = parts[0].bias is not None
    whole = nn.Linear(1, 1, bias=has_bias, device="meta")
    for name in ("weight", "bias") if has_bias else ("weight",):
        parameters = [getattr(part, name) for part in parts]
        joined = torch.cat([parameter.detach() for parameter in parameters])
        setattr(whole, name, nn.Parameter(joined, requires_grad=False))
        for parameter, view in zip(parameters, joined.split([len(each) for each in parameters]), strict=True):
            parameter.data = view
    return whole
