import math

import numpy as np
import pytest
import torch

from russet.models.network import Network
from russet.models.scoring import Continuation, score
from russet.trainer.checkpoints import Checkpoints, Manifest
from russet.trainer.config import TrainSection
from russet.trainer.text.losses import LossInputs, advantages, dppo
from russet.trainer.text.packing import build_examples, pack
from russet.trainer.text.policy import Policy
from russet.weights.planes import digest_of
from tests.support.messages import group, sample

NORM = "model.norm.weight"


@pytest.fixture
def make(tiny):
    def learner(spread=0.1, **settings):
        network = Network.pretrained(tiny("llama", spread=spread), 13, torch.device("cpu"))
        return Policy(network, TrainSection(**{"kl_budget": 0, "max_grad_norm": 1e9} | settings), 1.0, 50)

    return learner


def step(learner, groups):
    gradient = learner.backward(groups)
    learner.update(1e-2 if gradient.finite and gradient.grad_norm else None)
    return gradient


def packed(groups, budget):
    return pack(build_examples(groups, TrainSection(), 50, 0), budget)


def scored(learner, tokens):
    continuation = Continuation([1, 9, 3], np.array(tokens, np.int32), np.ones(len(tokens), bool))
    return score(learner.network, [continuation], 1.0)


MIXED = [group([sample([5, 2], 1.0), sample([4] * 50, 0.0)]), group([sample([3], 0.5), sample([6, 7], 0.0)], [1, 8])]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [3, 7, 8])
def test_equal_rewards_have_advantages_of_exactly_zero(dtype, size):
    assert not advantages(torch.full((1, size), 0.2, dtype=dtype)).any()


def test_advantages_are_not_scaled():
    assert advantages(torch.tensor([[4.0, 0, 0, 0]])).tolist() == [[3, -1, -1, -1]]


@pytest.mark.parametrize(
    ("p", "q", "advantage", "weight"),
    [
        (0.5, 0.4, 2, 2.5),
        (0.7, 0.4, 2, 0),
        (0.7, 0.4, -2, -3.5),
        (0.1, 0.4, -2, 0),
        (0.1, 0.4, 2, 0.5),
        (0.1, 0.001, 2, 10),
        (0.1, 1e-44, -1, -5),
    ],
)
def test_a_tokens_loss_and_gradient(p, q, advantage, weight):
    logprob = torch.tensor([math.log(p)], requires_grad=True)
    loss, masked = dppo(
        LossInputs(logprob, torch.tensor([math.log(q)]), torch.tensor([float(advantage)]), None), TrainSection()
    )
    loss.backward()
    assert (loss.item(), logprob.grad.item()) == pytest.approx((-weight * math.log(p), -weight), rel=1e-5)
    assert masked.item() == (weight == 0)


def test_the_loss_is_divided_by_samples_times_the_length_limit(make):
    learner = make()
    good, bad = scored(learner, [5, 2]).detach().numpy(), scored(learner, [4]).detach().numpy()
    gradient = learner.backward([group([sample([5, 2], 1.0, good), sample([4], 0.0, bad)])])
    assert gradient.loss == pytest.approx((-0.5 * good.sum() + 0.5 * bad.sum()).item() / (2 * 50), rel=1e-4)
    assert gradient.mismatch < 1e-5


def test_the_gradient_is_the_same_in_one_micro_batch_or_many(make):
    whole, split = make(), make(micro_batch_tokens=5)
    assert (len(packed(MIXED, 4096)), len(packed(MIXED, 5))) == (1, 3)
    assert whole.backward(MIXED).loss == pytest.approx(split.backward(MIXED).loss)
    for name, master in whole.masters.values.items():
        assert master.grad.any()
        torch.testing.assert_close(master.grad, split.masters.values[name].grad, atol=1e-6, rtol=1e-4)


def test_micro_batches_keep_to_the_budget_and_keep_groups_together():
    groups = [group([sample([4] * n, 1.0), sample([5] * n)], [1, n, 3]) for n in (1, 2, 3, 5, 8, 8)]
    batches = packed(groups, 24)
    assert sum(map(len, batches)) == 12
    for batch in batches:
        assert len(batch) % 2 == 0
        assert 3 * len(batch) / 2 + sum(len(example.tokens) for example in batch) <= 24
    assert len(batches) == 4


def test_a_step_makes_the_rewarded_sample_likelier_under_the_published_weights(make):
    learner = make()
    before = scored(learner, [5, 2]).sum()
    step(learner, MIXED)
    assert scored(learner, [5, 2]).sum() > before
    for name, master in learner.masters.values.items():
        assert torch.equal(learner.network.parameters[name], master.bfloat16().float())
    assert not torch.equal(learner.network.parameters[NORM], learner.masters.values[NORM])


@pytest.mark.parametrize("fault", ["masked", "nan"])
def test_a_batch_that_is_all_masked_or_not_finite_leaves_the_weights_alone(make, fault):
    learner = make(spread=1.0)
    step(learner, MIXED)  # Adam now has momentum.
    before = {key: value.clone() for key, value in learner.state().items()}
    if fault == "masked":
        likeliest = max(range(13), key=lambda token: scored(learner, [token]).item())
        gradient = step(learner, [group([sample([likeliest], 1.0, [-30.0]), sample([0], 0.0, [0.0])], [1, 9, 3])])
        assert (gradient.masked_share, gradient.finite) == (1, True)
    else:
        learner.network.parameters[NORM].register_hook(lambda grad: grad * math.nan)
        assert not step(learner, MIXED).finite
    assert all(torch.equal(value, before[key]) for key, value in learner.state().items())


def resumed(learner, fresh, folder):
    Checkpoints(folder).save(Manifest(step=1), learner.save)
    for key, tensor in Checkpoints(folder).latest().tensors():
        fresh.restore(key, tensor)
    fresh.masters.update_network()
    return fresh


def test_steps_too_small_for_bfloat16_add_up_across_a_resume(make, tmp_path):
    def push(learner):
        for _ in range(100):
            learner.masters.values[NORM].grad = torch.ones(32)
            learner.update(1e-6)
        return learner

    learner, start = make(), torch.full([32], 0.02)
    learner.restore(f"weights/{NORM}", start)
    learner = push(resumed(push(learner), make(), tmp_path))
    assert learner.masters.values[NORM][0].item() == pytest.approx(0.0198, abs=1e-6)
    assert learner.network.parameters[NORM][0] == torch.tensor(0.0198).bfloat16() < start.bfloat16()[0]


def test_a_resumed_learner_takes_the_very_same_next_step(make, tmp_path):
    learner = make()
    step(learner, MIXED)
    state = torch.get_rng_state()
    torch.manual_seed(123)
    fresh = make()
    torch.set_rng_state(state)
    Checkpoints(tmp_path).save(Manifest(), learner.save)
    torch.manual_seed(123)
    for key, tensor in Checkpoints(tmp_path).latest().tensors():
        fresh.restore(key, tensor)
    fresh.masters.update_network()
    assert torch.equal(torch.get_rng_state(), state)
    for each in (learner, fresh):
        step(each, MIXED[1:])
    assert digest_of(dict(learner.network.plane())) == digest_of(dict(fresh.network.plane()))
    assert all(torch.equal(master, fresh.masters.values[name]) for name, master in learner.masters.values.items())


def test_groups_share_a_micro_batch_only_up_to_enough_and_are_split_only_by_the_budget():
    examples = build_examples([MIXED[0], MIXED[1], MIXED[1]], TrainSection(), 50, 0)
    assert [len(batch) for batch in pack(examples, 100)] == [6]
    assert [len(batch) for batch in pack(examples, 100, merge_up_to=20)] == [2, 4]
