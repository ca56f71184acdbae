import math

import numpy as np
import pytest

from russet.producers.dispatch.intake import check_record
from russet.queues.messages import MAX_WORKER_MESSAGE_BYTES, Task
from russet.queues.text import MAX_MARKS, TextRecord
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


def marked(versions, mask=None):
    """Return a record of versions 3 to 6, whose second sample has four tokens and these marks."""
    return record([sample(versions=[(0, 3)]), sample([5] * 4, mask=mask, versions=versions)], version=3, last_version=6)


def test_version_marks_arrive():
    assert [each.versions for each in checked(*marked([(0, 4), (3, 6)]))] == [[(0, 3)], [(0, 4), (3, 6)]]


@pytest.mark.parametrize(
    ("cause", "made"),
    [
        ("its first token", marked([])),
        ("its first token", marked([(1, 3)])),
        ("out of order", marked([(0, 3), (1, 3)])),
        ("out of order", marked([(0, 4), (1, 3)])),
        ("out of order", marked([(0, 3), (2, 4), (2, 5)])),
        ("not at a token", marked([(0, 3), (4, 4)])),
        ("not at a token", marked([(0, 3), (2, 4)], mask=[True, True, False, True])),
        ("outside its versions", marked([(0, 2)])),
        ("outside its versions", marked([(0, 3), (1, 7)])),
    ],
)
def test_impossible_version_marks_are_malformed(cause, made):
    with pytest.raises(Rejected, match=f"malformed: .*{cause}"):
        checked(*made)


@pytest.mark.parametrize(("extra", "sent"), [(0, MAX_MARKS), (1, 0)])
def test_a_header_has_its_marks_only_while_they_are_sure_to_fit(extra, sent):
    marks = [(100_000 + index, 1_000_000 + index) for index in range(MAX_MARKS + extra)]
    made, _ = record([sample(versions=marks), *[sample()] * 1023])
    assert len(made.samples[0].versions) == sent
    assert len(made.encode()) < MAX_WORKER_MESSAGE_BYTES
