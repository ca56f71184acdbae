"""Driving an engine in tests, and scoring what it sampled with the trainer's network."""

import numpy as np
import torch

from russet.consumers.text.engines.protocol import SamplingParams
from russet.models.scoring import Continuation, score
from russet.queues.text import TextTask
from russet.weights.updates import Patch
from tests.support.rollouts import DrivenRollouts, ungraded

SHORT = [1, 9, 3]
LONG = [1, 4, 5, 6, 7, 8, 9, 10, 11, 12, 3, 4]
PROMPT = [1, 9, 3, 4, 5]


def task(lease, tokens=SHORT, samples=4, length=8, **fields):
    return TextTask(lease=lease, tokens=tokens, prompt={}, samples=samples, max_new_tokens=length, seed=lease, **fields)


def write_weights(engine, tensors):
    """Write each of these named tensors to the engine whole."""
    for name, bits in tensors:
        engine.write(Patch(name, None, bits.reshape(-1)))


def decode(engine, tasks, temperature=0.6, rows=8, stop_ids=(2,)):
    """Run tasks to their end in a batch of at most `rows`, and return each one's rows by its lease."""
    with DrivenRollouts(engine, ungraded(stop_ids), temperature, rows) as rollouts:
        rollouts.add(tasks)
        done = {rollout.task.lease: rollout.rows for rollout in rollouts.finish()}
    assert {lease: len(rows) for lease, rows in done.items()} == {each.lease: each.samples for each in tasks}
    return done


def sample_one_row(engine):
    """Sample 12 tokens after PROMPT at temperature 1, and return them and their log-probabilities."""
    rng = np.random.default_rng(0)
    tokens, logprobs = [], []
    for _ in range(12):
        sampling = SamplingParams(np.ones(1, np.float32), rng.random(1, np.float32))
        sampled = engine.step(tokens[-1:], sampling) if tokens else engine.admit([PROMPT], [1], sampling)
        tokens += sampled.tokens
        logprobs += sampled.logprobs
    engine.keep([])
    return tokens, logprobs


def trainer_logprobs(network, prompt, row, temperature=0.6):
    """Return the log-probabilities that the trainer's network gives a row's tokens."""
    continuation = Continuation(prompt, np.array(row.tokens, np.int32), np.ones(len(row.tokens), bool))
    with torch.no_grad():
        return score(network, [continuation], temperature).cpu().numpy()


def decode_a_changing_batch(engine, network):
    """Decode tasks that join and leave the batch at different times.

    Returns how far each token's log-probability is from the one that the trainer's network gives it.
    """
    tasks = [task(lease, [SHORT, LONG, [1]][lease % 3], length=3 + 5 * lease) for lease in range(7)]
    done = decode(engine, tasks, rows=10)
    assert len({len(row.tokens) for rows in done.values() for row in rows}) > 5
    errors = [row.logprobs - trainer_logprobs(network, each.tokens, row) for each in tasks for row in done[each.lease]]
    return np.abs(np.concatenate(errors))


def resume_beside_other_rows(engine, network):
    """Park a row, drop it, resume it with more tokens while another row decodes, and then step both.

    Returns how far each log-probability after the resume is from the one that the trainer's network gives it.
    """

    def sampling(rows):
        return SamplingParams(np.ones(rows, np.float32), np.full(rows, 0.5, np.float32))

    engine.admit([SHORT, LONG], [1, 1], sampling(2))
    engine.step([5, 6], sampling(2))
    parked = engine.copy_row(0)
    engine.keep([1])
    engine.step([7], sampling(1))
    resumed = engine.resume(parked, [8, 9, 10], sampling(1))
    stepped = engine.step([4, 11], sampling(2))
    engine.keep([])
    prompts = [[*SHORT, 5, 8, 9, 10], [*LONG, 6, 7, 4], [*SHORT, 5, 8, 9, 10, 11]]
    continuations = [
        Continuation(prompt, np.array([token], np.int32), np.ones(1, bool))
        for prompt, token in zip(prompts, resumed.tokens + stepped.tokens, strict=True)
    ]
    with torch.no_grad():
        expected = score(network, continuations, 1.0).cpu().numpy()
    return np.abs(expected - (resumed.logprobs + stepped.logprobs))
