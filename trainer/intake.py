"""What a record must satisfy before any of it reaches the optimiser."""

import numpy as np

from russet.queues.messages import Spec
from russet.queues.records import Record, Sample, unpack
from russet.queues.verdicts import Rejected, Verdict

LOGPROB_SLACK = 1e-3
"""Rounding can put a near-certain token's log-probability a little above 0."""
LARGEST_REWARD = 1e30
"""Float32 must hold the difference between any two."""


def check_record(record: Record, arrays: bytes, spec: Spec, count: int, longest: int) -> list[Sample]:
    """The record's samples, of which there must be `count`, each of at most `longest` tokens."""
    if record.spec != spec.digest:
        raise Rejected(Verdict.WRONG_SPEC, f"it was made under spec {record.spec[:40]}, and the run's is {spec.digest}")
    if record.failure:
        raise Rejected(record.failure, record.detail)
    if len(record.samples) != count:
        raise Rejected(Verdict.WRONG_SIZE, f"it has {len(record.samples)} samples, not {count}")
    if (length := max(sample.length for sample in record.samples)) > longest:
        raise Rejected(Verdict.TOO_LONG, f"a sample has {length} tokens, and the limit is {longest}")
    samples = unpack(record, arrays)
    for sample in samples:
        if sample.tokens.min() < 0 or sample.tokens.max() >= spec.vocabulary:
            raise Rejected(Verdict.MALFORMED, f"a token is outside the vocabulary of {spec.vocabulary}")
        if not sample.mask.any():
            raise Rejected(Verdict.MALFORMED, "a sample has no token of the model's own")
        if not abs(sample.reward) <= LARGEST_REWARD:
            raise Rejected(Verdict.BAD_REWARD, f"a reward is {sample.reward}")
        logprobs = sample.logprobs[sample.mask]
        if len(bad := logprobs[~np.isfinite(logprobs) | (logprobs > LOGPROB_SLACK)]):
            raise Rejected(Verdict.BAD_LOGPROBS, f"a token's log-probability is {bad[0]}")
    return samples
