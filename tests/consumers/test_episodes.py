"""Episodes of several turns with a search tool, on both engines."""

import threading
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest

from russet.consumers.text.episodes import play_group
from russet.consumers.text.records import make_record
from russet.environments.builtin.search import Search
from russet.environments.chat import Tokenizer
from russet.environments.config import EnvSection
from russet.environments.hosting.client import RemoteRetriever
from russet.environments.token_env import TokenEnv, TokenLimits
from russet.host.redis_server import free_port
from russet.queues.text import TextTask, unpack_samples
from russet.trainer.config import TrainSection
from russet.trainer.text.audit import Auditor
from russet.trainer.text.policy import Policy
from tests.support.messages import SPEC, group
from tests.support.rollouts import DrivenRollouts
from tests.support.tasks import searching_model, small_index
from tests.support.tiny import reference_logprobs

ROW = {"prompt": "fox ?", "answer": "fox"}


@pytest.fixture
def start(load, tmp_path):
    """Starts some search tasks on a tiny model. Returns the rollouts, the environment and the trainer's network."""

    def started(architecture, retriever, tasks):
        folder = searching_model(tmp_path / "model", architecture)
        engine, network = load(folder, vocabulary=20)
        search = Search(EnvSection(name="search", shaping=0.5), retriever)
        token_env = TokenEnv(search, Tokenizer(folder), TokenLimits(20, 2048, {2}))
        rollouts = stack.enter_context(DrivenRollouts(engine, partial(play_group, token_env), capacity=16))
        tokens = token_env.prompt_tokens(ROW)
        rollouts.add(
            TextTask(lease=n, tokens=tokens, prompt=ROW, samples=8, max_new_tokens=90, seed=n) for n in range(tasks)
        )
        return rollouts, token_env, network

    with ExitStack() as stack:
        yield started


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_tokens_masks_and_log_probabilities_are_exact_across_turns(start, tmp_path, architecture):
    rollouts, token_env, network = start(architecture, small_index(tmp_path / "index"), tasks=8)
    done = rollouts.finish()
    spec = SPEC.model_copy(update={"context": 2048, "max_new_tokens": 90})
    auditor = Auditor(Policy(network, TrainSection(), 1.0, 4), spec, token_env, tmp_path / "undo")
    auditor.after_update(0)
    turns = []
    for rollout in done:
        samples = unpack_samples(*make_record(rollout, "spec"))
        assert auditor.check([group(samples, rollout.task.tokens, ROW)]) == [True]
        for sample in (each for each in samples if not each.mask.all()):
            whole = reference_logprobs(tmp_path / "model", rollout.task.tokens, sample.tokens.tolist())
            np.testing.assert_allclose(sample.logprobs, whole * sample.mask, atol=1e-4)
            turns.append(1 + (np.diff(sample.mask.astype(int)) == 1).sum())
    assert (len(done), len(turns) > 5, max(turns) >= 3) == (8, True, True)


def test_the_others_keep_decoding_while_one_sample_waits_for_its_tool(start):
    class SlowOnce:
        digest = ""
        first = threading.Semaphore()
        released = threading.Event()

        def search(self, query, count):
            assert not self.first.acquire(blocking=False) or self.released.wait(100)
            return []

    rollouts, _, _ = start("llama", SlowOnce(), tasks=6)
    rollouts.advance_until(lambda: len(rollouts.done) == 5)
    assert rollouts.busy
    SlowOnce.released.set()
    assert [rollout.error for rollout in rollouts.finish()] == [None] * 6


def test_a_retriever_that_is_down_is_an_outage_and_never_a_reward(start):
    config = EnvSection(name="search", retriever_url=f"http://127.0.0.1:{free_port()}")
    rollouts, _, _ = start("llama", RemoteRetriever(config, None, "0" * 32), tasks=3)
    failed = [make_record(rollout, "spec")[0] for rollout in rollouts.finish() if rollout.error]
    assert {(record.failure, record.outage, len(record.samples)) for record in failed} == {("env_error", True, 0)}
