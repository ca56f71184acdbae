"""Scheduling, cancelling and failing, on an engine that needs no model."""

import asyncio
import subprocess
import sys
import threading
from functools import partial

import pytest

from russet.consumers.text.engines.protocol import SampledTokens
from russet.consumers.text.episodes import play_group
from russet.consumers.text.records import make_record
from russet.environments.builtin.maths import Maths
from russet.environments.builtin.quickstart import Quickstart
from russet.environments.chat import Tokenizer
from russet.environments.config import EnvSection
from russet.environments.token_env import TokenEnv, TokenLimits
from russet.queues.text import TextTask, unpack_samples
from tests.support.rollouts import DrivenRollouts, ungraded
from tests.support.tasks import byte_tokenizer
from tests.support.tiny import make_tokenizer


class TableEngine:
    """An engine that looks up each next token by the last one, and runs out of memory above `max_rows`."""

    def __init__(self, next_token, max_rows=100):
        self.next_token = next_token
        self.max_rows = max_rows
        self.rows = 0
        self.peak_rows = 0
        self.prefills = []
        self.resumed_with = []

    def admit(self, prompts, copies, params):
        self.prefills.append(list(zip(prompts, copies, strict=True)))
        self.rows += sum(copies)
        return self.step([prompt[-1] for prompt, count in self.prefills[-1] for _ in range(count)], params)

    def step(self, tokens, params):
        if self.rows > self.max_rows:
            raise MemoryError("too many rows")
        self.peak_rows = max(self.peak_rows, self.rows)
        return SampledTokens([self.next_token[token] for token in tokens], [-1.0] * len(tokens))

    def copy_row(self, row):
        return object()

    def resume(self, parked, tokens, params):
        self.resumed_with.append(tokens)
        self.rows += 1
        return self.step(tokens[-1:], params)

    def keep(self, rows):
        self.rows = len(rows)


def task(lease, last=9, length=4, samples=2, **fields):
    prompt = {"prompt": "animal: fox, bed?", "answer": "fox"}
    return TextTask(
        lease=lease, tokens=[1, last], prompt=prompt, samples=samples, max_new_tokens=length, seed=0, **fields
    )


def ends_at_2(tokens):
    return tokens[-1] == 2


def graded(engine, token_env, capacity=8):
    return DrivenRollouts(engine, partial(play_group, token_env), capacity=capacity)


def leases(rollouts):
    return [rollout.task.lease for rollout in rollouts]


@pytest.fixture(scope="module")
def token_env(tmp_path_factory):
    tokenizer = Tokenizer(make_tokenizer(tmp_path_factory.mktemp("tokenizer")))
    return TokenEnv(Quickstart(), tokenizer, TokenLimits(13, 64, {1, 2}))


@pytest.mark.parametrize(
    ("next_token", "tokens", "stop"),
    [({9: 5, 5: 6, 6: 2}, [5, 6, 2], "stop"), ({9: 5, 5: 1}, [5, 1], "stop"), ({9: 5, 5: 5}, [5] * 4, "length")],
)
def test_a_sample_is_exactly_what_was_drawn_and_all_of_it_is_trained(token_env, next_token, tokens, stop):
    with graded(TableEngine(next_token), token_env) as rollouts:
        rollouts.add([task(0)])
        (rollout,) = rollouts.finish()
    samples = unpack_samples(*make_record(rollout, "spec"))
    assert len(samples) == 2
    for sample in samples:
        assert (sample.tokens.tolist(), sample.stop, sample.reward) == (tokens, stop, 1.0)
        assert sample.mask.tolist() == [True] * len(tokens)


def test_tasks_that_are_added_together_share_a_prefill_with_each_prompt_once(token_env):
    engine = TableEngine({9: 2, 8: 2})
    with graded(engine, token_env, capacity=64) as rollouts:
        rollouts.add(task(lease, last=8 + lease % 2, samples=4) for lease in range(16))
        rollouts.finish()
    assert engine.prefills == [[([1, 8], 4), ([1, 9], 4)] * 8]


def test_a_new_task_joins_while_a_long_one_is_still_decoding():
    with DrivenRollouts(TableEngine({9: 9, 8: 2}), ungraded({2}), capacity=4) as rollouts:
        rollouts.add([task(0, length=50), *(task(lease, last=8) for lease in (1, 2, 3))])
        assert leases(rollouts.finish()) == [1, 2, 3, 0]


def test_an_evaluation_task_does_not_delay_the_training_tasks_that_came_before_it():
    with DrivenRollouts(TableEngine({9: 9}), ungraded(), capacity=2) as rollouts:
        rollouts.add(map(task, range(3)))
        rollouts.advance_until(rollouts.started)
        rollouts.add([task(3, evaluation=True)])
        assert leases(rollouts.finish()) == [0, 1, 2, 3]


def test_an_allocation_error_shrinks_the_batch_and_loses_no_task(token_env):
    engine = TableEngine({9: 9}, max_rows=5)
    with graded(engine, token_env, capacity=16) as rollouts:
        rollouts.add(map(task, range(8)))
        done = rollouts.finish()
    assert sorted((rollout.task.lease, len(rollout.rows), rollout.error) for rollout in done) == [
        (lease, 2, None) for lease in range(8)
    ]
    assert rollouts.capacity == engine.peak_rows == 4


def test_a_group_that_never_fits_is_reported_and_not_made_smaller(token_env):
    with graded(TableEngine({9: 9}, max_rows=1), token_env, capacity=16) as rollouts:
        rollouts.add([task(0)])
        (rollout,) = rollouts.finish()
    record, _ = make_record(rollout, "spec")
    assert (record.failure, record.samples, rollouts.capacity) == ("too_long", [], 16)


def test_withdrawn_leases_stop_decoding(token_env):
    engine = TableEngine({9: 9})
    with graded(engine, token_env, capacity=4) as rollouts:
        rollouts.add(map(task, range(3)))
        rollouts.advance_until(rollouts.started, version=7)
        assert rollouts.started() == {0: 7, 1: 7}
        rollouts.cancel({0, 2})
        rollouts.advance(7)
        assert engine.rows == 2
        assert leases(rollouts.finish()) == [1]
    assert len(engine.prefills) == 1


def test_a_withdrawn_lease_cancels_its_episode_and_frees_its_parked_cache():
    waiting = threading.Event()
    cancelled = threading.Event()

    async def play(task, samplers, thread):
        await samplers[0].sample(task.tokens, ends_at_2, 4, keep_cache=True)
        if task.lease == 0:
            waiting.set()
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.set()
        return []

    with DrivenRollouts(TableEngine({9: 2}), play, capacity=1) as rollouts:
        rollouts.add([task(0, samples=1), task(1, samples=1)])
        rollouts.advance_until(lambda: waiting.is_set() and rollouts.blocked)
        assert rollouts.started() == {0: 0}
        rollouts.cancel({0})
        assert leases(rollouts.finish()) == [1]
        assert cancelled.wait(20)


@pytest.mark.parametrize(
    ("context", "resumed_with", "prefills"), [([1, 9, 5, 2, 7, 9], [[2, 7, 9]], 1), ([1, 8, 5, 2, 7, 9], [], 2)]
)
def test_a_parked_cache_is_used_only_by_a_turn_that_extends_it(context, resumed_with, prefills):
    turns = []

    async def play(task, samplers, thread):
        turns.append(await samplers[0].sample(task.tokens, ends_at_2, 4, keep_cache=True))
        turns.append(await samplers[0].sample(context, ends_at_2, 4))
        return []

    engine = TableEngine({9: 5, 5: 2})
    with DrivenRollouts(engine, play) as rollouts:
        rollouts.add([task(0, samples=1)])
        rollouts.finish()
    assert [turn.tokens for turn in turns] == [[5, 2], [5, 2]]
    assert (engine.resumed_with, len(engine.prefills)) == (resumed_with, prefills)


def test_200_episodes_can_wait_at_once():
    barrier = asyncio.Barrier(200)

    async def play(task, samplers, thread):
        await samplers[0].sample(task.tokens, ends_at_2, 4)
        await barrier.wait()
        return []

    with DrivenRollouts(TableEngine({9: 2}), play) as rollouts:
        rollouts.add(task(lease, samples=1) for lease in range(200))
        assert [rollout.error for rollout in rollouts.finish()] == [None] * 200


# asyncio's futures refuse to hold a StopIteration, and an episode that awaited one would never end.
@pytest.mark.parametrize("error", [ValueError("no judge"), StopIteration()])
def test_a_grader_that_raises_fails_its_group(token_env, monkeypatch, error):
    def step(*_):
        raise error

    monkeypatch.setattr(token_env, "step", step)
    with graded(TableEngine({9: 2}), token_env) as rollouts:
        rollouts.add([task(0)])
        (rollout,) = rollouts.finish()
    record, _ = make_record(rollout, "spec")
    assert record.failure == "env_error"
    assert type(error).__name__ in record.detail


def test_an_environment_call_that_hangs_does_not_hold_up_the_exit():
    script = """
import asyncio, threading
from russet.consumers.text.episode_thread import EpisodeThread

thread = EpisodeThread(lambda: None)
began = threading.Event()
hanging = thread.run_blocking(lambda: (began.set(), threading.Event().wait()))
thread.to_episodes(lambda: asyncio.create_task(hanging))
thread.flush()
began.wait()
thread.close()
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (finished.returncode, finished.stderr) == (0, "")


def test_samples_with_broken_calls_each_get_their_penalty_and_the_group_stays_whole(tmp_path):
    call = '<tool_call>{"name": "math_submit", "arguments": %s}</tool_call>'
    texts = [call % '{"answer": "1"}'] * 6 + [call[:40], call % '["1"]']
    real = byte_tokenizer(tmp_path, "qwen3")
    scripts = [real.encode(text + "<|im_end|>") for text in texts]

    class Scripted:
        def admit(self, prompts, copies, params):
            self.rows = [iter(script) for script in scripts]
            return self.step(None, params)

        def step(self, tokens, params):
            return SampledTokens([next(row) for row in self.rows], [-1.0] * len(self.rows))

        def keep(self, rows):
            self.rows = [self.rows[row] for row in rows]

    token_env = TokenEnv(
        Maths(EnvSection(name="math")), Tokenizer(tmp_path), TokenLimits(300, 999, {real.eos_token_id})
    )
    with graded(Scripted(), token_env) as rollouts:
        rollouts.add([TextTask(lease=0, tokens=[1], prompt={"answer": "1"}, samples=8, max_new_tokens=99, seed=0)])
        (rollout,) = rollouts.finish()
    assert [sample.reward for sample in unpack_samples(*make_record(rollout, "spec"))] == [1] * 6 + [-1, -0.5]
