import pytest

from russet.consumers.engines.protocol import Draw
from russet.consumers.grading import make_record
from russet.consumers.rollouts import Rollouts
from russet.environments.chat import Tokenizer
from russet.environments.quickstart import Quickstart
from russet.queues.messages import Task
from russet.queues.records import unpack
from tests.support.tiny import make_tokenizer


class Counter:
    """An engine whose next token is set by the last one, and which holds only so many rows."""

    def __init__(self, following, most=100):
        self.following, self.most, self.rows, self.busiest = following, most, 0, 0

    def admit(self, prompts, copies, dice):
        self.rows += sum(copies)
        return self.step(
            [prompt[-1] for prompt, count in zip(prompts, copies, strict=True) for _ in range(count)], dice
        )

    def step(self, tokens, dice):
        if self.rows > self.most:
            raise MemoryError("too many rows")
        self.busiest = max(self.busiest, self.rows)
        return Draw([self.following[token] for token in tokens], [-1.0] * len(tokens))

    def keep(self, rows):
        self.rows = len(rows)


def task(lease, last=9, length=4):
    prompt = {"prompt": "animal: fox, bed?", "answer": "fox"}
    return Task(lease=lease, tokens=[1, last], prompt=prompt, samples=2, max_new_tokens=length, seed=0)


def finish(rollouts):
    done = []
    while rollouts.busy:
        done += rollouts.advance(0)
    return done


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(make_tokenizer(tmp_path_factory.mktemp("tokenizer")))


@pytest.mark.parametrize(
    ("following", "tokens", "stop"),
    [({9: 5, 5: 6, 6: 2}, [5, 6, 2], "stop"), ({9: 5, 5: 1}, [5, 1], "stop"), ({9: 5, 5: 5}, [5] * 4, "length")],
)
def test_a_sample_is_exactly_what_was_drawn_and_all_of_it_is_trained(tokenizer, following, tokens, stop):
    rollouts = Rollouts(Counter(following), [1, 2], 1.0, 8)
    rollouts.add([task(0)])
    for sample in unpack(*make_record(finish(rollouts)[0], "spec", Quickstart(), tokenizer)):
        assert (sample.tokens.tolist(), sample.stop, sample.reward) == (tokens, stop, 1.0)
        assert sample.mask.tolist() == [True] * len(tokens)


def test_a_new_task_joins_while_a_long_one_is_still_decoding():
    rollouts = Rollouts(Counter({9: 9, 8: 2}), [2], 1.0, 4)
    rollouts.add([task(0, length=50), *(task(lease, last=8) for lease in (1, 2, 3))])
    assert [rollout.task.lease for rollout in finish(rollouts)] == [1, 2, 3, 0]


def test_an_allocation_error_shrinks_the_batch_and_loses_no_task():
    rollouts = Rollouts(engine := Counter({9: 9}, most=5), [2], 1.0, 16)
    rollouts.add(map(task, range(8)))
    done = finish(rollouts)
    assert [(rollout.task.lease, len(rollout.rows), rollout.fitted) for rollout in done] == [
        (n, 2, True) for n in range(8)
    ]
    assert rollouts.capacity == engine.busiest == 4


def test_a_group_that_never_fits_is_reported_and_not_made_smaller(tokenizer):
    rollouts = Rollouts(Counter({9: 9}, most=1), [2], 1.0, 16)
    rollouts.add([task(0)])
    record, _ = make_record(finish(rollouts)[0], "spec", Quickstart(), tokenizer)
    assert (record.failure, record.samples) == ("too_long", [])


def test_withdrawn_leases_stop_decoding():
    rollouts = Rollouts(engine := Counter({9: 9}), [2], 1.0, 4)
    rollouts.add(map(task, range(3)))
    rollouts.advance(7)
    assert rollouts.started() == {0: 7, 1: 7}
    rollouts.cancel({0, 2})
    assert [rollout.task.lease for rollout in finish(rollouts)] == [1]
    assert engine.rows == 2
