"""The verdicts that a group can get. This one enum feeds receipts, counters and the manual."""

from enum import StrEnum


class Verdict(StrEnum):
    """What became of a group, as its receipt tells the worker. A new one also needs an entry in MEANINGS."""

    TRAINED = "trained"
    FLAT = "flat"
    STALE = "stale"
    SUPERSEDED = "superseded"
    DUPLICATE = "duplicate"
    WRONG_SIZE = "wrong_size"
    WRONG_SPEC = "wrong_spec"
    MALFORMED = "malformed"
    TOO_LONG = "too_long"
    ENV_ERROR = "env_error"
    BAD_REWARD = "bad_reward"
    BAD_LOGPROBS = "bad_logprobs"


DROPS = tuple(verdict for verdict in Verdict if verdict not in (Verdict.TRAINED, Verdict.FLAT))
"""The verdicts of groups that were discarded."""

MEANINGS = {
    Verdict.TRAINED: "The group was part of a step.",
    Verdict.FLAT: "Its rewards were all equal: honest work, but nothing to learn from.",
    Verdict.STALE: "By the time a batch could take it, its weights were older than the staleness bound allows.",
    Verdict.SUPERSEDED: "The run was not waiting for it any more. Its prompt is not lost.",
    Verdict.DUPLICATE: "It had already arrived, and the first copy counted.",
    Verdict.WRONG_SIZE: "It has the wrong number of samples. Install the trainer's russet on the worker.",
    Verdict.WRONG_SPEC: "It was made with another prompt, settings or weights than the run's. Restart the worker.",
    Verdict.MALFORMED: "Its record cannot be read. Install the trainer's russet on the worker.",
    Verdict.TOO_LONG: "It is past the length limit, or did not fit the worker's memory. Lower rollout.max_new_tokens.",
    Verdict.ENV_ERROR: "The environment raised an error. The worker's log has it.",
    Verdict.BAD_REWARD: "Its reward is not a finite number, or not what the trainer's grader gives. Fix the grader.",
    Verdict.BAD_LOGPROBS: "Its log-probabilities are not the model's, or gave no finite gradient. Run `russet doctor`.",
}


class Rejected(Exception):
    """Raised to drop a group. It carries the verdict and the detail for the worker's receipt."""

    def __init__(self, verdict: Verdict, detail: str) -> None:
        super().__init__(f"{verdict}: {detail}")
        self.verdict = verdict
        self.detail = detail
