"""Checking a worker's claims against the trainer's own grader and forward pass."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from russet.environments.token_env import ForgedTranscript, TokenEnv, Transcript
from russet.errors import brief
from russet.queues.messages import Reference
from russet.queues.text import PROBE_TOP_K, PROBED_POSITIONS, TextGroup, TextSpec
from russet.queues.verdicts import Rejected, Verdict
from russet.trainer.text.policy import Policy

TOLERANCE = {"bf16": 0.15, "int8g64": 0.15}
"""By plane: the mean distance, in nats a token, that an honest engine's rounding can explain at temperature 1.

Quantising adds nothing to it, since the trainer computes with the same quantised values.
"""
DRIFT_MARGIN = 4.0
CONCLUSIVE = 0.5
"""With more slack than this, a pass says little."""
CLIP = 2.0
"""No single token counts for more."""
DRIFT_GROUPS = 2


class Auditor:
    """Not for use while the weights are being changed."""

    def __init__(self, learner: Policy, spec: TextSpec, token_env: TokenEnv, regrade: bool = True) -> None:
        self._learner, self._spec, self._token_env, self._regrade = learner, spec, token_env, regrade
        self.version = -1
        """Of the network's weights."""
        self._drift: dict[int, float] = {}
        """How far the step that made each version moved the log-probabilities."""
        self._before: list[tuple[TextGroup, NDArray[np.float32]]] = []

    def check(self, group: TextGroup) -> bool:
        """Raises Rejected if a claim is false. Returns whether the log-probabilities could be judged."""
        if not self._token_env.multi_turn and not all(sample.mask.all() for sample in group.experience.samples):
            raise Rejected(Verdict.MALFORMED, "it masks tokens, and this task has none but the model's")
        for sample, true in zip(group.experience.samples, self.regraded(group).experience.samples, strict=True):
            if math.isclose(true.reward, sample.reward, abs_tol=1e-6):
                continue
            if true.outcome == "timeout" or (sample.outcome == "timeout" and sample.reward < true.reward):
                raise Rejected(Verdict.ENV_ERROR, "grading met its time limit on only one of two machines")
            raise Rejected(Verdict.BAD_REWARD, f"a sample claims {sample.reward:g}, and earns {true.reward:g}")
        drift = sum(self._drift.get(each, math.inf) for each in range(group.first_version + 1, self.version + 1))
        rounding = TOLERANCE[self._spec.plane] / min(1.0, self._spec.temperature)
        allowed = rounding + DRIFT_MARGIN * drift
        if allowed >= CLIP:
            return False
        claimed = np.concatenate([sample.logprobs[sample.mask] for sample in group.experience.samples])
        if (distance := _distance(self._learner.score(group), claimed)) > allowed:
            raise Rejected(
                Verdict.BAD_LOGPROBS,
                f"its log-probabilities are {distance:.2f} nats a token off, and {allowed:.2f} is allowed",
            )
        return allowed <= max(CONCLUSIVE, rounding)

    def regraded(self, group: TextGroup) -> TextGroup:
        """The group with the trainer's own grades, where the environment allows it. Raises Rejected."""
        if not self._regrade:
            return group
        transcripts = [Transcript(sample.tokens.tolist(), sample.mask.tolist()) for sample in group.experience.samples]
        try:
            grades = self._token_env.replay(
                group.prompt, transcripts, self._spec.sample_limit(group.experience.prompt_tokens)
            )
        except ForgedTranscript as error:
            raise Rejected(Verdict.MALFORMED, str(error)) from error
        except Exception as error:
            raise Rejected(Verdict.ENV_ERROR, f"the trainer could not grade it: {brief(error)}") from error
        pairs = zip(group.experience.samples, grades, strict=True)
        samples = [replace(each, reward=by.reward, outcome=by.outcome) for each, by in pairs]
        return replace(group, experience=replace(group.experience, samples=samples))

    def before_update(self, groups: Sequence[TextGroup]) -> None:
        self._before = [(group, self._learner.score(group)) for group in groups[:DRIFT_GROUPS]]

    def after_update(self, version: int) -> None:
        """The drift is measured by the trainer alone, and on samples just trained on, which move the most."""
        if self._before:
            self._drift[version] = max(_distance(self._learner.score(group), before) for group, before in self._before)
        self._drift.pop(version - 2000, None)
        self.version, self._before = version, []

    def reference(self) -> Reference:
        """The likeliest tokens at the end of the spec's probe, for workers to check their engines against."""
        values, tokens = self._learner.likeliest(self._spec.probe, PROBED_POSITIONS, PROBE_TOP_K)
        if not values.isfinite().all():
            return []
        return [dict(zip(*row, strict=True)) for row in zip(tokens.tolist(), values.tolist(), strict=True)]


def _distance(first: NDArray[np.float32], second: NDArray[np.float32]) -> float:
    return float(np.minimum(np.abs(first - second), CLIP).mean())
