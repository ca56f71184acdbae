from dataclasses import replace

import numpy as np
import pytest
import torch

from russet.environments.chat import Tokenizer
from russet.environments.protocol import Environment, Grade
from russet.environments.token_env import TokenEnv, TokenLimits
from russet.models.network import Network
from russet.trainer.config import TrainSection
from russet.trainer.text.audit import Auditor
from russet.trainer.text.policy import Policy
from tests.support.messages import SPEC, group, sample
from tests.support.tiny import reference_logprobs


class FoxFirst(Environment):
    def grade(self, prompt, completion):
        return Grade(float(completion.startswith("fox")))


@pytest.fixture
def setting(tiny):
    network = Network.pretrained(tiny("llama"), 13, torch.device("cpu"))
    auditor = Auditor(
        Policy(network, TrainSection(), 1.0, 4),
        SPEC,
        TokenEnv(FoxFirst(), Tokenizer(tiny("llama")), TokenLimits(13, 64, {2})),
    )
    auditor.after_update(0)
    drawn = [[5, 6, 2], [7, 8, 9], [3, 3, 4]]
    honest = group(
        [sample(each, float(each[0] == 5), reference_logprobs(tiny("llama"), [1, 9, 3], each)) for each in drawn]
    )
    return network, auditor, honest


def altered(honest, **changes):
    return group([replace(each, **{k: v(each) for k, v in changes.items()}) for each in honest.experience.samples])


@pytest.mark.parametrize(
    ("verdict", "changes"),
    [
        ("bad_reward", {"reward": lambda each: 1.0}),
        ("bad_logprobs", {"logprobs": lambda each: each.logprobs - 0.2}),
        ("env_error", {"reward": lambda each: 0.0, "outcome": lambda each: "timeout"}),
        ("bad_reward", {"reward": lambda each: 1.0, "outcome": lambda each: "timeout"}),
        ("malformed", {"mask": lambda each: np.array([False, True, True])}),
    ],
)
def test_a_false_claim_is_rejected_and_rounding_is_not(setting, verdict, changes):
    _, auditor, honest = setting
    passed, failed = auditor.check([altered(honest, logprobs=lambda s: s.logprobs - 0.05), altered(honest, **changes)])
    assert (passed, failed.verdict) == (True, verdict)


@pytest.mark.parametrize(
    ("scale", "measured", "conclusive"), [(1.01, True, True), (3.0, True, False), (3.0, False, False)]
)
def test_a_stale_honest_group_passes_and_counts_only_if_the_weights_moved_little(setting, scale, measured, conclusive):
    network, auditor, honest = setting
    if measured:
        auditor.check([honest])
        auditor.before_update()
    network.parameters["model.norm.weight"].detach().mul_(scale)
    auditor.after_update(1)
    assert auditor.check([honest]) == [conclusive]
