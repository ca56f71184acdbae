"""Each loss against a reference that shares no code with it, and against TRL."""

import math
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from russet.trainer.config import TrainSection
from russet.trainer.schedules import learning_rate
from russet.trainer.text.losses import LOSSES
from tests.support.learners import batch, learner_for, step


def plain_logprobs(model, group, sample):
    logits = model(torch.tensor([[*group.experience.prompt_tokens, *sample.tokens]])).logits[
        0, len(group.experience.prompt_tokens) - 1 : -1
    ]
    return logits.log_softmax(-1)[range(len(sample.tokens)), sample.tokens.tolist()]


def plain_term(loss, logprob, worker, advantage, sample_ratio):
    p, q = logprob.exp(), math.exp(worker)
    if loss == "dppo":
        widening = (advantage > 0 and p > q) or (advantage < 0 and p < q)
        return 0 * logprob if abs(p - q) > 0.2 and widening else -advantage * min(p.item() / q, 5) * logprob
    if loss == "cispo":
        return -advantage * min(p.item() / q, 5) * logprob
    ratio, width = (sample_ratio, 0.03) if loss == "gspo" else (p / q, 0.2)
    objective = min(ratio * advantage, min(max(ratio, 1 - width), 1 + width) * advantage)
    return -(max(objective, 3 * advantage) if advantage < 0 else objective) + 0 * logprob


def spread_batch(model):
    """The workers' log-probabilities are near the model's for some samples, and far on either side for others."""
    rng, groups = np.random.default_rng(0), batch(groups=8)
    for group in groups:
        for sample in group.experience.samples:
            noise = rng.normal(rng.choice([0, -2, 0.5]), 1, len(sample.tokens)) * rng.choice([0.02, 1])
            sample.logprobs[:] = np.minimum(0, plain_logprobs(model, group, sample).detach().numpy() + noise)
    return groups


def assert_same(learner, gradient, model, expected):
    expected.backward()
    assert gradient.loss == pytest.approx(expected.item(), rel=1e-4)
    for name, parameter in model.named_parameters():
        assert (learner.masters.values[name].grad - parameter.grad).norm() < 1e-4 * parameter.grad.norm(), name


@pytest.fixture
def models(tiny, tmp_path):
    """A learner one step from its start, and plain models with its weights and with the starting ones."""

    def made(**settings):
        folder = tiny("llama", spread=0.3)
        learner = learner_for(folder, tmp_path, micro_batch_tokens=40, **settings)
        step(learner, batch())
        model, start = (transformers.AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
        model.load_state_dict(dict(learner.network.weight_views()), strict=False)
        return learner, model, start.requires_grad_(False)

    return made


@pytest.mark.parametrize("penalty", [0, 0.3])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_and_its_gradient_are_the_plain_ones(models, loss, penalty):
    learner, model, start = models(loss=loss, kl_penalty=penalty)
    groups, total = spread_batch(model), 0
    for group in groups:
        mean = sum(each.reward for each in group.experience.samples) / 4
        for sample in group.experience.samples:
            now, first = (plain_logprobs(each, group, sample)[sample.mask] for each in (model, start))
            workers = sample.logprobs[sample.mask].tolist()
            ratio = (sum(a - b for a, b in zip(now, workers, strict=True)) / len(now)).exp()
            for logprob, worker, before in zip(now, workers, first, strict=True):
                drift = (before - logprob).exp() - (before - logprob) - 1
                term = plain_term(loss, logprob, worker, sample.reward - mean, ratio) + penalty * drift
                total += term / (len(now) if loss == "gspo" else 12) / 32
    gradient = learner.backward(groups)
    assert 0 < gradient.masked_share < 0.7
    assert_same(learner, gradient, model, total)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"loss": "grpo"}, {"loss_type": "dr_grpo"}),
        ({"loss": "grpo", "average_over": "tokens", "clip_high": 0.28}, {"loss_type": "bnpo", "epsilon_high": 0.28}),
        ({"loss": "grpo", "average_over": "sample", "kl_penalty": 0.1, "scale_rewards": True}, {"beta": 0.1}),
        ({"loss": "gspo", "clip_low": 0.2}, {"importance_sampling_level": "sequence"}),
    ],
)
def test_grpo_and_gspo_are_trls_with_no_dual_clip(models, ours, theirs):
    from trl import GRPOConfig, GRPOTrainer

    learner, model, start = models(dual_clip=1e9, **ours)
    groups = spread_batch(model)
    pairs = [(group, sample) for group in groups for sample in group.experience.samples]

    def padded(rows):
        return torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True)

    rewards = torch.tensor([sample.reward for _, sample in pairs]).view(-1, 4)
    divisor = rewards.std(1, keepdim=True) + 1e-4 if ours.get("scale_rewards") else 1
    inputs = {
        "prompt_ids": padded(group.experience.prompt_tokens for group, _ in pairs),
        "prompt_mask": torch.ones(len(pairs), 3, dtype=torch.long),
        "completion_ids": padded(sample.tokens for _, sample in pairs).long(),
        "completion_mask": padded(np.ones_like(sample.tokens) for _, sample in pairs).long(),
        "tool_mask": padded(sample.mask for _, sample in pairs).long(),
        "advantages": ((rewards - rewards.mean(1, keepdim=True)) / divisor).flatten(),
        "old_per_token_logps": padded(sample.logprobs for _, sample in pairs),
        "ref_per_token_logps": padded(plain_logprobs(start, *pair) for pair in pairs),
    }
    # TRL's own loss method, on a trainer that has only the settings that it reads.
    trainer, logprobs = object.__new__(GRPOTrainer), padded(plain_logprobs(model, *pair) for pair in pairs)
    usual = {
        "loss_type": "grpo",
        "importance_sampling_level": "token",
        "beta": 0,
        "epsilon_low": 0.2,
        "epsilon_high": 0.2,
    }
    vars(trainer).update(
        usual | theirs,
        **dict.fromkeys(("aux_loss_enabled", "use_vllm", "_entropy_bonus_enabled", "off_policy_mask_threshold")),
        model=model,
        args=SimpleNamespace(delta=GRPOConfig.delta, use_bias_correction_kl=False),
        accelerator=SimpleNamespace(gather=lambda each: each, reduce=lambda each, **_: each, num_processes=1),
        top_entropy_quantile=1.0,
        max_completion_length=12,
        _metrics=defaultdict(lambda: defaultdict(list)),
        _get_per_token_logps_and_entropies=lambda *_, **__: (logprobs, logprobs.detach(), None),
    )
    assert_same(learner, learner.backward(groups), model, trainer._compute_loss(model, inputs))


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.8536, 0.5, 0.1464]),
    ],
)
def test_the_rate_warms_up_and_then_follows_its_schedule(schedule, shares):
    config = TrainSection(steps=6, warmup_steps=2, schedule=schedule)
    assert [learning_rate(config, taken) / 1e-6 for taken in range(6)] == pytest.approx(shares, abs=1e-4)
