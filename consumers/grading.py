"""A finished rollout to its record."""

import logging

import numpy as np

from russet.consumers.rollouts import Rollout, Row
from russet.environments.chat import Tokenizer
from russet.environments.protocol import BadReward, Environment, checked_grade
from russet.errors import brief
from russet.queues.records import Record, Sample, pack, prompt_digest
from russet.queues.verdicts import Verdict

log = logging.getLogger(__name__)


def make_record(rollout: Rollout, spec: str, environment: Environment, tokenizer: Tokenizer) -> tuple[Record, bytes]:
    task = rollout.task

    def graded(row: Row) -> Sample:
        assert row.stop is not None
        grade = checked_grade(
            environment, task.prompt, tokenizer.decode(row.tokens[:-1] if row.stop == "stop" else row.tokens)
        )
        tokens, logprobs = np.array(row.tokens, np.int32), np.array(row.logprobs, np.float32)
        return Sample(tokens, logprobs, np.ones(len(tokens), np.bool_), grade.reward, grade.outcome, row.stop)

    def record(**outcome: object) -> Record:
        versions = {"first_version": rollout.first_version, "last_version": rollout.last_version}
        return Record.model_validate(
            {"lease": task.lease, "spec": spec, "prompt": prompt_digest(task.tokens), **versions, **outcome}
        )

    if not rollout.fitted:
        return record(failure=Verdict.TOO_LONG, detail="the group does not fit in this worker's memory"), b""
    try:
        headers, arrays = pack([graded(row) for row in rollout.rows])
    except BadReward as error:
        return record(failure=Verdict.BAD_REWARD, detail=str(error)), b""
    except Exception as error:
        log.exception("The environment failed")
        return record(failure=Verdict.ENV_ERROR, detail=f"{type(error).__name__}: {brief(error)}"), b""
    return record(samples=headers), arrays
