"""Log-probabilities of completions, with shared prefixes computed once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from russet.models.layouts import TreeLayout
from russet.models.network import Network
from russet.models.tree import Tree


@dataclass(frozen=True)
class Continuation:
    prompt: Sequence[int]
    tokens: NDArray[np.int32]
    mask: NDArray[np.bool_]


def score(network: Network, continuations: Sequence[Continuation], temperature: float) -> Tensor:
    """The log-probability of every token whose mask is set, end to end. -> [tokens]"""
    return network.enter(lambda: _score(network, continuations, temperature))


def likeliest(network: Network, tokens: Sequence[int], positions: int, count: int) -> tuple[Tensor, Tensor]:
    """After each of the last tokens: the highest log-probabilities, and their ids. -> twice [positions, count]"""
    layout = TreeLayout(Tree([tokens]), network.device)
    with torch.no_grad():
        found = network.enter(lambda: network.log_softmax(network.hidden(layout)[-positions:], 1.0))
    values, ids = found.topk(min(count, found.shape[1]))
    return values, ids


def _score(network: Network, continuations: Sequence[Continuation], temperature: float) -> Tensor:
    sequences = [np.concatenate([each.prompt, each.tokens[:-1]]) for each in continuations]
    tree = Tree(sequences, on_cpu=network.device.type == "cpu")
    pairs = zip(continuations, tree.paths, strict=True)
    predictors = np.concatenate([path[len(each.prompt) - 1 :][each.mask] for each, path in pairs])
    tokens = np.concatenate([each.tokens[each.mask] for each in continuations]).astype(np.int64)
    arrays = (*np.unique(predictors, return_inverse=True), tokens)
    nodes, rows, targets = (torch.from_numpy(each).to(network.device) for each in arrays)
    return network.logprobs(network.hidden(TreeLayout(tree, network.device))[nodes], rows, targets, temperature)
