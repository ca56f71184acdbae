import numpy as np
import pytest
import torch

from russet.errors import UserError
from russet.weights.planes import digest_of
from tests.support.learners import batch, learner_for, step


def cramped(learner, room, room_if_recomputing=0):
    """Makes a pass of more tokens than there is room for fail as the allocator does, part of the way through."""
    hidden, sizes = learner.network.hidden_states, []

    def limited(layout):
        sizes.append(size := len(layout.tokens))
        output = hidden(layout)
        if size > max(room, room_if_recomputing * learner.network.activation_checkpointing):
            output.register_hook(lambda _: torch.empty(1 << 60, dtype=torch.uint8))
        return output

    learner.network.hidden_states = limited
    return sizes


@pytest.mark.parametrize(("room", "recomputing"), [(20, False), (5, True)])
def test_out_of_memory_halves_the_micro_batch_then_recomputes_and_the_gradient_is_the_same(
    tiny, tmp_path, room, recomputing
):
    roomy, tight = (learner_for(tiny("lfm2"), tmp_path, micro_batch_tokens=64) for _ in range(2))
    cramped(tight, room, 20)
    assert tight.backward(batch()).loss == pytest.approx(roomy.backward(batch()).loss, abs=1e-6)
    assert (tight.micro_batch_tokens <= 32, tight.activation_checkpointing) == (True, recomputing)
    for name, master in roomy.masters.values.items():
        torch.testing.assert_close(tight.masters.values[name].grad, master.grad, atol=1e-6, rtol=1e-4)


def test_activation_checkpointing_keeps_less(tiny, tmp_path):
    def kept(**settings):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: sizes.append(each.numel()) or each, lambda each: each
        ):
            learner_for(tiny("llama"), tmp_path, **settings).backward(batch())
        return sum(sizes)

    assert kept(activation_checkpointing=True) < kept() / 3


def test_the_smoke_step_tries_the_longest_sample_changes_nothing_and_refuses_what_cannot_fit(tiny, tmp_path):
    learner = learner_for(tiny("llama"), tmp_path)
    before, sizes = {key: value.clone() for key, value in learner.state().items()}, cramped(learner, 100)
    learner.smoke_step(40, 60)
    assert max(sizes) == 99  # The last token is only predicted.
    assert all(torch.equal(value, before[key]) for key, value in learner.state().items())
    assert all(master.grad is None for master in learner.masters.values.values())
    with pytest.raises(UserError, match=r"no memory for one sample of 140 tokens. Lower rollout\.max_new_tokens"):
        learner.smoke_step(40, 100)


@pytest.mark.parametrize("plane", ["bf16", "int8g64"])
def test_a_runaway_step_is_cut_down_to_the_kl_budget_and_reported_raw(tiny, tmp_path, plane):
    free, guarded, gentle = (
        learner_for(tiny("llama", width=64), tmp_path, plane=plane, kl_budget=each) for each in (0, 0.1, 0)
    )
    groups = batch(groups=1)
    watched = np.concatenate([np.full(each.mask.sum(), each.reward != 0.5) for each in groups[0].experience.samples])
    before = free.score(groups[0])
    step(free, groups, 1.0)
    _, update = step(guarded, groups, 1.0)
    runaway, kept = (np.expm1(gap := (each.score(groups[0]) - before)[watched]) - gap for each in (free, guarded))
    assert update.kl == pytest.approx(runaway.mean(), rel=1e-3)
    assert update.kl > 2
    assert update.step_share < 0.1
    assert kept.clip(-2, 2).mean() <= 0.1
    step(gentle, groups, update.step_share or None)
    for name, master in gentle.masters.values.items():
        torch.testing.assert_close(guarded.masters.values[name], master, atol=1e-6, rtol=0)
    np.testing.assert_allclose(guarded.score(groups[0]), gentle.score(groups[0]), atol=0.01)


def test_a_step_within_the_budget_is_left_alone(tiny, tmp_path):
    free, guarded = (learner_for(tiny("llama"), tmp_path, kl_budget=each) for each in (0, 0.2))
    assert [step(each, batch(), 1e-4)[1].step_share for each in (free, guarded)] == [1, 1]
    assert digest_of(dict(free.plane())) == digest_of(dict(guarded.plane()))
