"""A decoder layer of the Llama kind in a third of the calls, for decoding. Other kinds keep transformers' own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from russet.models.layouts import Layout

KINDS = ("llama", "qwen2", "qwen3")


class FusedLayers:
    """Shares the model's weights, so what is written to those is computed with here."""

    def __init__(self, model: Any) -> None:
        self._model, self._layers = model.model, [_Layer(layer) for layer in model.model.layers]
        self.linears = [linear for layer in self._layers for linear in layer.linears]

    @staticmethod
    def suit(model: Any) -> bool:
        return model.config.model_type in KINDS and model.config.hidden_act == "silu"

    def hidden(self, layout: Layout, before_layer: Callable[[], None]) -> Tensor:
        """-> [tokens, hidden]"""
        hidden = self._model.embed_tokens(layout.tokens)
        cos, sin = (each[0, :, None] for each in self._model.rotary_emb(hidden, layout.positions[None]))
        sin[..., : sin.shape[-1] // 2].neg_()
        for layer in self._layers:
            before_layer()
            hidden = layer(hidden, cos, sin, layout)
        return _normed(hidden, self._model.norm)


class _Layer:
    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._attention = attention
        self._norms = layer.input_layernorm, layer.post_attention_layernorm
        self._heads = [each.out_features // attention.head_dim for each in (attention.q_proj, attention.k_proj)]
        self._head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else ()
        qkv, gate_up = (
            _joined(attention.q_proj, attention.k_proj, attention.v_proj),
            _joined(mlp.gate_proj, mlp.up_proj),
        )
        self.linears = [qkv, attention.o_proj, gate_up, mlp.down_proj]

    def __call__(self, hidden: Tensor, cos: Tensor, sin: Tensor, layout: Layout) -> Tensor:
        (qkv, out, gate_up, down), attention = self.linears, self._attention
        heads = qkv.forward(_normed(hidden, self._norms[0])).unflatten(1, (-1, attention.head_dim))
        rotating, value = heads.tensor_split([sum(self._heads)], dim=1)
        if self._head_norms:
            rotating = torch.cat(list(map(_normed, rotating.split(self._heads, dim=1), self._head_norms)), dim=1)
        rotated = torch.addcmul(rotating * cos, rotating.roll(attention.head_dim // 2, -1), sin)
        query, key = rotated.transpose(0, 1).split(self._heads)
        mixed = layout.attend(attention.layer_idx, query, key, value.transpose(0, 1), attention.scaling)
        hidden = out.forward(mixed.flatten(1)).add_(hidden)
        gate, up = gate_up.forward(_normed(hidden, self._norms[1])).chunk(2, dim=1)
        output: Tensor = down.forward(functional.silu(gate).mul_(up)).add_(hidden)
        return output


def _normed(values: Tensor, norm: Any) -> Tensor:
    return functional.rms_norm(values, values.shape[-1:], norm.weight, norm.variance_epsilon)


def _joined(*parts: Any) -> Any:
    """One linear layer with all of their outputs. Their parameters become views of its own."""
    whole = type(parts[0])(1, 1, bias=parts[0].bias is not None, device="meta")
    for name in ("weight", "bias")[: 1 + (parts[0].bias is not None)]:
        pieces = [getattr(part, name) for part in parts]
        setattr(whole, name, nn.Parameter(joined := torch.cat([piece.detach() for piece in pieces]), False))
        for piece, view in zip(pieces, joined.split([len(piece) for piece in pieces]), strict=True):
            piece.data = view
    return whole
