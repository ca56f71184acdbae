import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from russet.models import output, tree
from russet.models.network import Network
from russet.models.scoring import Continuation, score
from russet.models.source import ARCHITECTURES
from russet.models.tree import Tree

CPU = torch.device("cpu")


def continuation(prompt, tokens, mask=None):
    return Continuation(prompt, np.array(tokens, np.int32), np.array(mask or [True] * len(tokens)))


@given(st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=6), min_size=1, max_size=8))
def test_a_tree_has_one_node_for_each_distinct_prefix(sequences):
    built = Tree(sequences)
    assert len(built) == len({tuple(each[: end + 1]) for each in sequences for end in range(len(each))})
    for sequence, path in zip(sequences, built.paths, strict=True):
        assert built.tokens[path].tolist() == sequence
        assert built.positions[path].tolist() == list(range(len(sequence)))
        assert built.parents[path].tolist() == [-1, *path[:-1]]
        assert [node for node in range(len(built)) if node <= path[-1] < built.ends[node]] == path.tolist()


@pytest.mark.parametrize("block", [4, 256])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_packed_samples_get_the_values_and_gradient_that_transformers_gives_each_alone(
    tiny, monkeypatch, architecture, block
):
    monkeypatch.setattr(tree, "BLOCK", block)
    monkeypatch.setattr(output, "NARROWEST", block)
    monkeypatch.setattr(output, "ON_CPU", 0)
    batch = [
        continuation([1, 9, 3], [5, 6, 2]),
        continuation([1, 9, 3], [5, 6, 2]),
        continuation([1, 9, 3], [5]),
        continuation([1, 9, 3], [7, 8, 4, 4, 4, 4, 2], [True, False, False, True, True, True, True]),
        continuation([1, 9, 4, 4, 11, 12], [3, 2]),
        continuation([6], [7, 8]),
    ]
    network = Network.pretrained(tiny(architecture), 13, CPU)
    packed = score(network, batch, 0.6)
    plain, expected = AutoModelForCausalLM.from_pretrained(tiny(architecture), dtype=torch.float32), []
    for each in batch:
        logits = plain(torch.tensor([[*each.prompt, *each.tokens]])).logits[0, len(each.prompt) - 1 : -1]
        expected.append((logits / 0.6).log_softmax(-1)[range(len(each.tokens)), each.tokens.tolist()][each.mask])
    torch.testing.assert_close(packed, torch.cat(expected), atol=1e-4, rtol=0)
    weights = torch.linspace(-1, 2, len(packed))
    (packed * weights).sum().backward()
    (torch.cat(expected) * weights).sum().backward()
    for name, parameter in plain.named_parameters():
        torch.testing.assert_close(network.parameters[name].grad, parameter.grad, atol=1e-4, rtol=1e-4)


def test_a_groups_prompt_is_computed_once(tiny):
    network, seen = Network.pretrained(tiny("llama"), 13, CPU), []
    network._model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    score(network, [continuation([1] * 100, [token, 2]) for token in range(3, 11)], 1.0)
    assert seen == [100 + 8]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("frozen", [False, True])
def test_slices_of_the_vocabulary_give_the_whole_softmaxs_values_and_gradient(
    tiny, monkeypatch, dtype, tolerance, frozen
):
    monkeypatch.setattr(output, "NARROWEST", 4)
    monkeypatch.setattr(output, "ON_CPU", 0)
    torch.manual_seed(0)
    network = Network.pretrained(tiny("llama", spread=1.0), 11, CPU, dtype)  # Two of its ids have no token.
    weight, hidden = network._model.lm_head.weight.requires_grad_(not frozen), torch.randn(5, 32, dtype=dtype)
    inputs = [hidden.requires_grad_(), weight][: 2 - frozen]
    rows, targets = torch.tensor([0, 0, 0, 1, 3, 4, 4]), torch.tensor([3, 3, 4, 0, 10, 7, 8])
    sliced, whole = network.logprobs(hidden, rows, targets, 0.6), network.log_softmax(hidden, 0.6)[rows, targets]
    torch.testing.assert_close(sliced, whole, atol=1e-4, rtol=0)
    found, expected = (torch.autograd.grad(each, inputs, torch.linspace(-1, 2, 7)) for each in (sliced, whole))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def test_a_pass_with_no_token_to_score_has_a_zero_gradient(tiny):
    network = Network.pretrained(tiny("llama"), 13, CPU)
    score(network, [continuation([1, 9], [5, 6], [False, False])], 1.0).sum().backward()
    assert not any(parameter.grad.any() for parameter in network.parameters.values())


def test_bfloat16_logits_get_a_float32_softmax(tiny):
    network = Network.pretrained(tiny("llama", spread=1.0), 13, CPU)
    head, hidden = network._model.lm_head.bfloat16(), torch.randn(5, 32).bfloat16()
    expected = (head(hidden).double() / 0.6).log_softmax(-1).float()
    torch.testing.assert_close(network.log_softmax(hidden, 0.6), expected, atol=1e-4, rtol=0)
