"""Scoring packed samples: the prefix tree, both attention paths, and the sliced output layer."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from russet.models import attention, output, scoring
from russet.models.devices import WorkSizes, work_sizes
from russet.models.network import Network
from russet.models.scoring import Continuation, score
from russet.models.source import ARCHITECTURES
from russet.models.tree import PrefixTree
from tests.support.gpu import NEEDS_CUDA, emulate_flash_attention

CPU = torch.device("cpu")


def continuation(prompt, tokens, mask=None):
    return Continuation(prompt, np.array(tokens, np.int32), np.array(mask or [True] * len(tokens)))


def use_sizes(monkeypatch, attention_block, slice_ids, alignment):
    """Make scoring cut its work this finely, so that a tiny model takes several blocks and slices."""
    sizes = WorkSizes(attention_block, logits_per_slice=0, matrix_alignment=alignment)
    for module in (scoring, output):
        monkeypatch.setattr(module, "work_sizes", lambda _: sizes)
    monkeypatch.setattr(output, "MIN_SLICE_IDS", slice_ids)


@given(st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=6), min_size=1, max_size=8))
def test_a_tree_has_one_node_for_each_distinct_prefix(sequences):
    built = PrefixTree(sequences)
    assert len(built) == len({tuple(each[: end + 1]) for each in sequences for end in range(len(each))})
    for sequence, path in zip(sequences, built.paths, strict=True):
        assert built.tokens[path].tolist() == sequence
        assert built.positions[path].tolist() == list(range(len(sequence)))
        assert built.parents[path].tolist() == [-1, *path[:-1]]
        assert [node for node in range(len(built)) if node <= path[-1] < built.subtree_ends[node]] == path.tolist()


@pytest.mark.parametrize("kernel", ["small blocks", "one block", "flash", pytest.param("cuda", marks=NEEDS_CUDA)])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_packed_samples_get_the_values_and_gradient_that_transformers_gives_each_alone(
    tiny, monkeypatch, architecture, kernel
):
    if kernel == "small blocks":
        use_sizes(monkeypatch, attention_block=2, slice_ids=4, alignment=1)
    elif kernel == "flash":
        use_sizes(monkeypatch, attention_block=2, slice_ids=4, alignment=8)
        emulate_flash_attention(monkeypatch)
    batch = [
        continuation([1, 9, 3], [5, 6, 2]),
        continuation([1, 9, 3], [5, 6, 2]),
        continuation([1, 9, 3], [5]),
        continuation([1, 9, 3], [7, 8, 4, 4, 4, 4, 2], [True, False, False, True, True, True, True]),
        continuation([1, 9, 4, 4, 11, 12], [3, 2]),
        continuation([6], [7, 8]),
    ]
    network = Network.pretrained(tiny(architecture), 13, torch.device("cuda") if kernel == "cuda" else CPU)
    packed = score(network, batch, 0.6).cpu()
    plain = AutoModelForCausalLM.from_pretrained(tiny(architecture), dtype=torch.float32)
    expected = []
    for each in batch:
        logits = plain(torch.tensor([[*each.prompt, *each.tokens]])).logits[0, len(each.prompt) - 1 : -1]
        expected.append((logits / 0.6).log_softmax(-1)[range(len(each.tokens)), each.tokens.tolist()][each.mask])
    torch.testing.assert_close(packed, torch.cat(expected), atol=1e-4, rtol=0)
    weights = torch.linspace(-1, 2, len(packed))
    (packed * weights).sum().backward()
    (torch.cat(expected) * weights).sum().backward()
    for name, parameter in plain.named_parameters():
        torch.testing.assert_close(network.parameters[name].grad.cpu(), parameter.grad, atol=1e-4, rtol=1e-4)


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
    use_sizes(monkeypatch, attention_block=128, slice_ids=4, alignment=1)
    torch.manual_seed(0)
    network = Network.pretrained(tiny("llama", spread=1.0), 11, CPU, dtype)  # Two of its ids have no token.
    weight, hidden = network._model.lm_head.weight.requires_grad_(not frozen), torch.randn(5, 32, dtype=dtype)
    inputs = [hidden.requires_grad_(), weight][: 2 - frozen]
    rows, targets = torch.tensor([0, 0, 0, 1, 3, 4, 4]), torch.tensor([3, 3, 4, 0, 10, 7, 8])
    sliced, whole = network.target_logprobs(hidden, rows, targets, 0.6), network.log_softmax(hidden, 0.6)[rows, targets]
    torch.testing.assert_close(sliced, whole, atol=1e-4, rtol=0)
    found, expected = (torch.autograd.grad(each, inputs, torch.linspace(-1, 2, 7)) for each in (sliced, whole))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def test_a_pass_with_no_token_to_score_has_a_zero_gradient(tiny):
    network = Network.pretrained(tiny("llama"), 13, CPU)
    score(network, [continuation([1, 9], [5, 6], [False, False])], 1.0).sum().backward()
    assert {bool(parameter.grad.any()) for parameter in network.parameters.values()} == {False}


def test_bfloat16_logits_get_a_float32_softmax(tiny):
    network = Network.pretrained(tiny("llama", spread=1.0), 13, CPU)
    head, hidden = network._model.lm_head.bfloat16(), torch.randn(5, 32).bfloat16()
    expected = (head(hidden).double() / 0.6).log_softmax(-1).float()
    torch.testing.assert_close(network.log_softmax(hidden, 0.6), expected, atol=1e-4, rtol=0)


def test_masked_attention_never_lets_torch_choose_cudnn(tiny, monkeypatch):
    allowed = []
    attend = torch.nn.functional.scaled_dot_product_attention

    def watched(*arguments, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    score(Network.pretrained(tiny("llama"), 13, CPU), [continuation([1, 9], [5, 6]), continuation([4], [3])], 1.0)
    assert allowed == [False, False]
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_the_installed_torch_accepts_the_flash_attention_call_and_differentiates_it():
    query, key = (torch.empty(10, heads, 64, dtype=torch.bfloat16, device="meta").requires_grad_() for heads in (4, 2))
    offsets = torch.empty(3, dtype=torch.int32, device="meta")
    attended = attention.flash_attention(
        query, key, key, query_offsets=offsets, key_offsets=offsets, longest_query=6, longest_key=6, scale=0.1
    )
    assert attended.shape == query.shape
    assert [each.shape for each in torch.autograd.grad(attended.sum(), [query, key])] == [query.shape, key.shape]


def test_flash_attention_keeps_no_copy_of_a_long_prompt_for_each_short_sample(tiny, monkeypatch):
    emulate_flash_attention(monkeypatch)
    samples = [continuation([1] * 100, [token, 2]) for token in range(3, 11)]
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: shapes.append(each.shape) or each, lambda each: each):
        score(Network.pretrained(tiny("llama"), 13, CPU), samples, 1.0)
    assert max(size for shape in shapes for size in shape) == 100 + 8


def test_a_gpus_output_layer_multiplies_only_aligned_matrices():
    strides = []

    class WatchProducts(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function is torch.ops.aten.mm.default:
                strides.extend(max(matrix.stride()) for matrix in (*args, result))
            return result

    hidden, weight = (torch.empty(rows, 1536, device="meta").requires_grad_() for rows in (4001, 151665))
    indices = torch.empty(4001, dtype=torch.int64, device="meta")
    assert work_sizes(hidden.device) == work_sizes(torch.device("cuda"))
    with WatchProducts():
        output.target_logprobs(hidden, weight, indices, indices, 1.0).sum().backward()
    assert {stride % 8 for stride in strides} == {0}
