"""Rollouts to graded samples. The environment is called on other threads, so decoding never waits for it."""

import logging
from collections import deque
from collections.abc import Callable
from multiprocessing.pool import ThreadPool

import numpy as np

from russet.consumers.text.rollouts import Rollout, Rollouts, Row
from russet.environments.protocol import BadReward, Unavailable
from russet.environments.token_env import Result, TokenEnv, Transcript
from russet.errors import UserError, brief
from russet.queues.text import Sample, TextRecord, pack_samples, prompt_digest
from russet.queues.verdicts import Verdict

log = logging.getLogger(__name__)

THREADS = 32


class Episodes:
    def __init__(self, rollouts: Rollouts, token_env: TokenEnv, wake: Callable[[], None] = lambda: None) -> None:
        self._rollouts, self._token_env, self._wake = rollouts, token_env, wake
        self._pool = ThreadPool(THREADS)  # Unlike an executor's, its threads do not hold up an exit.
        self._answers: deque[tuple[list[Row], list[Result | list[int]] | Exception]] = deque()

    def advance(self, version: int) -> list[Rollout]:
        """One step of decoding, if any row is ready for it. Returns the rollouts that are graded, or have failed."""
        rollouts = self._rollouts
        for rows in rollouts.advance(version):
            self._pool.apply_async(self._ask, [rows])
        while self._answers:
            rows, rulings = self._answers.popleft()
            if isinstance(rulings, Exception):
                rollouts.fail(rows[0].rollout, rulings)
                continue
            for row, ruling in zip(rows, rulings, strict=True):
                rollouts.answer(row, ruling)
        return rollouts.take_finished()

    def close(self) -> None:
        self._pool.terminate()

    def _ask(self, rows: list[Row]) -> None:
        task = rows[0].rollout.task
        try:
            transcripts = [Transcript(row.tokens, row.mask) for row in rows]
            self._answers.append((rows, self._token_env.step(task.prompt, transcripts, task.max_new_tokens)))
        except Exception as error:
            if not isinstance(error, UserError | BadReward):
                log.exception("The environment failed")
            self._answers.append((rows, error))
        self._wake()


def make_record(rollout: Rollout, spec: str) -> tuple[TextRecord, bytes]:
    def record(**outcome: object) -> TextRecord:
        task, versions = rollout.task, {"first_version": rollout.first_version, "last_version": rollout.last_version}
        return TextRecord.model_validate(
            {"lease": task.lease, "spec": spec, "prompt": prompt_digest(task.tokens), **versions, **outcome}
        )

    match error := rollout.error:
        case None:
            headers, arrays = pack_samples([_sample(row) for row in rollout.rows])
            return record(samples=headers), arrays
        case MemoryError():
            return record(failure=Verdict.TOO_LONG, detail="the group does not fit in this worker's memory"), b""
        case BadReward():
            return record(failure=Verdict.BAD_REWARD, detail=brief(error)), b""
    detail = brief(error) if isinstance(error, UserError) else f"{type(error).__name__}: {brief(error)}"
    return record(failure=Verdict.ENV_ERROR, detail=detail, outage=isinstance(error, Unavailable)), b""


def _sample(row: Row) -> Sample:
    assert row.result
    arrays = np.array(row.tokens, np.int32), np.array(row.logprobs, np.float32), np.array(row.mask, np.bool_)
    return Sample(*arrays, row.result.grade.reward, row.result.grade.outcome, row.result.stop)
