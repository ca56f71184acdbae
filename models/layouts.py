"""How the tokens of one forward pass relate to one another.

The model sees one flat row of tokens. Only attention and short convolutions mix tokens, and a layout does both.
"""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from russet.models.tree import Block, Tree


class Layout(Protocol):
    tokens: Tensor
    positions: Tensor

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """[heads, tokens, dim], and twice [key heads, tokens, dim] -> [tokens, heads, dim]"""

    def window(self, layer: int, values: Tensor, width: int) -> Tensor:
        """Each token's value with those before it, oldest first. [tokens, channels] -> [tokens, width, channels]"""


class TreeLayout:
    """Each token sees its ancestors in a prefix tree."""

    def __init__(self, tree: Tree, device: torch.device, known: int = 0) -> None:
        """The first `known` nodes, which every sequence has, stay out of the pass: its mixing is given their values."""
        self.tree, self.known = tree, known
        self.tokens, self.positions = (
            torch.from_numpy(each[known:]).to(device) for each in (tree.tokens, tree.positions)
        )
        self._blocks = [Block(known, tree.blocks[0].stop, np.arange(known)), *tree.blocks[1:]]
        self._ends = torch.from_numpy(tree.ends).to(device)
        self._views: list[tuple[Tensor, Tensor | None]] = []
        self._windows: dict[int, Tensor] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        blocks = self._blocks
        self._views = self._views or [self._view(block, value.dtype) for block in blocks]
        repeats, outputs = len(query) // len(key), []
        parts = query.split([block.stop - block.start for block in blocks], dim=1)
        for part, (visible, mask) in zip(parts, self._views, strict=True):
            # Key heads are repeated because CUDA's memory-efficient kernel takes no mask with grouped heads.
            keys, values = (each.index_select(1, visible).repeat_interleave(repeats, 0)[None] for each in (key, value))
            outputs.append(
                functional.scaled_dot_product_attention(
                    part[None], keys, values, attn_mask=mask, is_causal=mask is None, scale=scale
                )[0]
            )
        return torch.cat(outputs, dim=1).transpose(0, 1)

    def window(self, layer: int, values: Tensor, width: int) -> Tensor:
        if width not in self._windows:
            # Index -1 is a row of zeros, and its own parent.
            parents, columns = np.append(self.tree.parents, -1), [np.arange(self.known, len(self.tree))]
            for _ in range(width - 1):
                columns.insert(0, parents[columns[0]])
            self._windows[width] = torch.from_numpy(np.stack(columns, axis=1)).to(values.device)
        return functional.pad(values, (0, 0, 0, 1))[self._windows[width]]

    def _view(self, block: Block, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """The nodes that a block may see, and its mask over them: None for a plain causal sequence."""
        device = self.tokens.device
        nodes = torch.arange(block.start, block.stop, device=device)
        if self.tree.positions[block.stop - 1] == len(nodes) - 1 and not len(block.ancestors):
            return nodes, None
        visible = torch.cat([torch.from_numpy(block.ancestors).to(device), nodes])
        allowed = (visible <= nodes[:, None]) & (nodes[:, None] < self._ends[visible])
        return visible, torch.zeros(allowed.shape, dtype=dtype, device=device).masked_fill_(~allowed, -torch.inf)
