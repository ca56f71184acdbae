"""What a record must satisfy before any of it reaches the optimiser."""

import numpy as np

from russet.queues.text import Sample, TextRecord, TextSpec, prompt_digest, unpack_samples
from russet.queues.verdicts import Rejected, Verdict

LOGPROB_SLACK = 1e-3
"""Rounding can put a near-certain token's log-probability a little above 0."""
LARGEST_REWARD = 1e6
LOWEST_LOGPROB = -1e4
"""With these two, no record can overflow a loss or a metric."""


def check_record(
    record: TextRecord, arrays: bytes, spec: TextSpec, prompt: list[int], count: int, longest: int
) -> list[Sample]:
    """The record's samples, of which there must be `count`, each of at most `longest` tokens."""
    if record.spec != spec.digest:
        raise Rejected(Verdict.WRONG_SPEC, f"it was made under spec {record.spec[:40]}, and the run's is {spec.digest}")
    if record.prompt != prompt_digest(prompt):
        raise Rejected(Verdict.WRONG_SPEC, "it follows other tokens than the prompt that was issued")
    if record.failure:
        raise Rejected(record.failure, record.detail)
    if len(record.samples) != count:
        raise Rejected(Verdict.WRONG_SIZE, f"it has {len(record.samples)} samples, not {count}")
    if (length := max(sample.length for sample in record.samples)) > longest:
        raise Rejected(Verdict.TOO_LONG, f"a sample has {length} tokens, and the limit is {longest}")
    if len(arrays) > 9 * count * longest + 4096:
        raise Rejected(Verdict.TOO_LONG, f"its arrays have {len(arrays)} bytes, more than {count} samples can fill")
    samples = unpack_samples(record, arrays)
    for sample in samples:
        if sample.tokens.min() < 0 or sample.tokens.max() >= spec.vocabulary:
            raise Rejected(Verdict.MALFORMED, f"a token is outside the vocabulary of {spec.vocabulary}")
        if not sample.mask.any():
            raise Rejected(Verdict.MALFORMED, "a sample has no token of the model's own")
        if not abs(sample.reward) <= LARGEST_REWARD:
            raise Rejected(
                Verdict.BAD_REWARD if np.isfinite(sample.reward) else Verdict.MALFORMED, f"a reward is {sample.reward}"
            )
        logprobs = sample.logprobs[sample.mask]
        if len(bad := logprobs[~((logprobs >= LOWEST_LOGPROB) & (logprobs <= LOGPROB_SLACK))]):
            raise Rejected(
                Verdict.BAD_LOGPROBS if np.isfinite(bad[0]) else Verdict.MALFORMED,
                f"a token's log-probability is {bad[0]}",
            )
    return samples
