from contextlib import closing

import pytest

from russet.consumers.text.engines.protocol import SampledTokens
from russet.consumers.text.episodes import Episodes, make_record
from russet.consumers.text.rollouts import Rollouts
from russet.environments.builtin.maths import Maths
from russet.environments.builtin.quickstart import Quickstart
from russet.environments.chat import Tokenizer
from russet.environments.config import EnvSection
from russet.environments.token_env import TokenEnv, TokenLimits
from russet.queues.text import TextTask, unpack_samples
from tests.support.tasks import byte_tokenizer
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
        return SampledTokens([self.following[token] for token in tokens], [-1.0] * len(tokens))

    def keep(self, rows):
        self.rows = len(rows)


def task(lease, last=9, length=4):
    prompt = {"prompt": "animal: fox, bed?", "answer": "fox"}
    return TextTask(lease=lease, tokens=[1, last], prompt=prompt, samples=2, max_new_tokens=length, seed=0)


@pytest.fixture(scope="module")
def token_env(tmp_path_factory):
    return TokenEnv(
        Quickstart(), Tokenizer(make_tokenizer(tmp_path_factory.mktemp("tokenizer"))), TokenLimits(13, 64, {1, 2})
    )


def finish(rollouts, token_env):
    done = []
    with closing(Episodes(rollouts, token_env)) as episodes:
        while rollouts.busy:
            done += episodes.advance(0)
    return done


@pytest.mark.parametrize(
    ("following", "tokens", "stop"),
    [({9: 5, 5: 6, 6: 2}, [5, 6, 2], "stop"), ({9: 5, 5: 1}, [5, 1], "stop"), ({9: 5, 5: 5}, [5] * 4, "length")],
)
def test_a_sample_is_exactly_what_was_drawn_and_all_of_it_is_trained(token_env, following, tokens, stop):
    rollouts = Rollouts(Counter(following), token_env.ends_turn, 1.0, 8)
    rollouts.add([task(0)])
    for sample in unpack_samples(*make_record(finish(rollouts, token_env)[0], "spec")):
        assert (sample.tokens.tolist(), sample.stop, sample.reward) == (tokens, stop, 1.0)
        assert sample.mask.tolist() == [True] * len(tokens)


def test_a_new_task_joins_while_a_long_one_is_still_decoding(token_env):
    rollouts = Rollouts(Counter({9: 9, 8: 2}), token_env.ends_turn, 1.0, 4)
    rollouts.add([task(0, length=50), *(task(lease, last=8) for lease in (1, 2, 3))])
    ended = [rows[0].rollout.task.lease for _ in range(60) for rows in rollouts.advance(0)]
    assert ended == [1, 2, 3, 0]


def test_an_allocation_error_shrinks_the_batch_and_loses_no_task(token_env):
    rollouts = Rollouts(engine := Counter({9: 9}, most=5), token_env.ends_turn, 1.0, 16)
    rollouts.add(map(task, range(8)))
    done = finish(rollouts, token_env)
    assert sorted((rollout.task.lease, len(rollout.rows), not rollout.error) for rollout in done) == [
        (n, 2, True) for n in range(8)
    ]
    assert rollouts.capacity == engine.busiest == 4


def test_a_group_that_never_fits_is_reported_and_not_made_smaller(token_env):
    rollouts = Rollouts(Counter({9: 9}, most=1), token_env.ends_turn, 1.0, 16)
    rollouts.add([task(0)])
    record, _ = make_record(finish(rollouts, token_env)[0], "spec")
    assert (record.failure, record.samples) == ("too_long", [])


def test_withdrawn_leases_stop_decoding(token_env):
    rollouts = Rollouts(engine := Counter({9: 9}), token_env.ends_turn, 1.0, 4)
    rollouts.add(map(task, range(3)))
    rollouts.advance(7)
    assert rollouts.started() == {0: 7, 1: 7}
    rollouts.cancel({0, 2})
    assert [rollout.task.lease for rollout in finish(rollouts, token_env)] == [1]
    assert engine.rows <= 2


def test_samples_with_broken_calls_each_get_their_penalty_and_the_group_stays_whole(tmp_path):
    call = '<tool_call>{"name": "math_submit", "arguments": %s}</tool_call>'
    texts = [call % '{"answer": "1"}'] * 6 + [call[:40], call % '["1"]']
    real = byte_tokenizer(tmp_path, "qwen3")
    scripts = [real.encode(text + "<|im_end|>") for text in texts]

    class Scripted:
        def admit(self, prompts, copies, dice):
            self.rows = [iter(script) for script in scripts]
            return self.step(None, dice)

        def step(self, tokens, dice):
            return SampledTokens([next(row) for row in self.rows], [-1.0] * len(self.rows))

        def keep(self, rows):
            self.rows = [self.rows[row] for row in rows]

    token_env = TokenEnv(
        Maths(EnvSection(name="math")), Tokenizer(tmp_path), TokenLimits(300, 999, {real.eos_token_id})
    )
    rollouts = Rollouts(Scripted(), token_env.ends_turn, 1.0, 8)
    rollouts.add([TextTask(lease=0, tokens=[1], prompt={"answer": "1"}, samples=8, max_new_tokens=99, seed=0)])
    samples = unpack_samples(*make_record(finish(rollouts, token_env)[0], "spec"))
    assert [sample.reward for sample in samples] == [1] * 6 + [-1, -0.5]
