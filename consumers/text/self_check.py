"""Proof that an engine computes what a reference does, before it is trusted with work."""

from collections.abc import Sequence

import numpy as np

from russet.consumers.text.engines.protocol import Engine, SamplingParams
from russet.errors import UserError
from russet.queues.messages import Reference

TOLERANCE = 0.25
"""Mean nats. Rounding to bfloat16 gives a few hundredths."""
_MISSING = 2.0


def check_engine(engine: Engine, probe: Sequence[int], reference: Reference) -> float:
    """Decode along the end of `probe`, and compare each likeliest token's log-probability. Returns the distance."""
    greedy, start = SamplingParams(np.zeros(1, np.float32), np.zeros(1, np.float32)), len(probe) - len(reference) + 1
    draws = [engine.admit([probe[:start]], [1], greedy), *(engine.step([token], greedy) for token in probe[start:])]
    engine.keep([])
    gaps = [
        abs(top[draw.tokens[0]] - draw.logprobs[0]) if draw.tokens[0] in top else _MISSING
        for draw, top in zip(draws, reference, strict=True)
    ]
    if not (distance := float(np.mean(gaps))) <= TOLERANCE:
        raise UserError(
            f"This engine's log-probabilities are {distance:.2f} nats from the reference, and {TOLERANCE} is allowed. "
            "Upgrade russet with its extra, or try the other engine (RUSSET_ENGINE)."
        )
    return distance
