import math

import numpy as np
import pytest

from russet.producers.dispatch.intake import check_record
from russet.queues.messages import Task
from russet.queues.text import TextRecord
from russet.queues.verdicts import Rejected
from russet.trainer.text.intake import TextIntake
from tests.support.messages import SPEC, record, sample


def checked(made, arrays):
    intake = TextIntake(SPEC, lambda row: [1, 3])
    task = Task(lease=1, prompt={}, samples=2, seed=0, **intake.prepare({}))
    return check_record(intake, SPEC.digest, TextRecord.decode(made.encode()), arrays, task).samples


def test_a_record_arrives_bit_for_bit():
    logprobs = np.random.default_rng(0).uniform(-20, 0, 3).astype(np.float32)
    first, second = checked(*record([sample([3, 12, 0], 0.1, logprobs, "length", [True, False, True]), sample()]))
    assert (first.tokens.tolist(), first.mask.tolist()) == ([3, 12, 0], [True, False, True])
    assert (first.logprobs.tobytes(), first.reward, first.stop) == (logprobs.tobytes(), 0.1, "length")
    assert second.tokens.tolist() == [5, 2]


@pytest.mark.parametrize(
    ("verdict", "made"),
    [
        ("wrong_size", record([sample()])),
        ("wrong_size", record([])),
        ("wrong_spec", record([sample(), sample()], spec="other")),
        ("too_long", record([sample(), sample([5] * 5)])),
        ("malformed", record([sample(), sample([13])])),
        ("malformed", record([sample(), sample([-1])])),
        ("malformed", record([sample(), sample(mask=[False, False])])),
        ("malformed", (record([sample(), sample()])[0], b"not safetensors")),
        ("malformed", (record([sample(), sample()])[0], record([sample()])[1])),
        ("malformed", record([sample(), sample(reward=math.nan)])),
        ("bad_reward", record([sample(), sample(reward=1e300)])),
        ("malformed", record([sample(), sample(logprobs=[-1, math.nan])])),
        ("malformed", record([sample(), sample(logprobs=[-1, -math.inf])])),
        ("bad_logprobs", record([sample(), sample(logprobs=[-1, -1e38])])),
        ("wrong_spec", record([sample(), sample()], prompt="other")),
        ("bad_logprobs", record([sample(), sample(logprobs=[-1, 0.5])])),
        ("env_error", record([], failure="env_error", detail="down")),
    ],
)
def test_each_fault_has_its_verdict(verdict, made):
    with pytest.raises(Rejected) as raised:
        checked(*made)
    assert raised.value.verdict == verdict
