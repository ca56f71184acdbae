"""The text workload's `Verifier`: checking a worker's claims against the trainer's own grader and forward pass."""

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

ROUNDING_TOLERANCE = 0.15
"""The mean distance, in nats a token, that an honest engine's rounding can explain at temperature 1.

Quantising adds nothing to it, since the trainer computes with the same quantised values.
"""
DRIFT_MARGIN = 4.0
"""A stale group is allowed this many times the drift that was measured since its version."""
CONCLUSIVE_TOLERANCE = 0.5
"""With a wider tolerance than this, a pass says little."""
MAX_TOKEN_DISTANCE = 2.0
"""No single token counts for more."""
DRIFT_GROUPS = 2
"""How many of a step's groups the drift is measured on."""
KEPT_DRIFTS = 2000


class Auditor:
    """Grades a group again, and recomputes its log-probabilities with the policy's present weights.

    Those may be newer than the worker's, so it also measures how far each step moves the policy, and allows for that
    drift. The training thread calls it, between updates.
    """

    def __init__(self, policy: Policy, spec: TextSpec, token_env: TokenEnv, regrade: bool = True) -> None:
        self._policy = policy
        self._spec = spec
        self._token_env = token_env
        self._regrade = regrade
        self._version = -1
        self._audited: list[TextGroup] = []
        self._drift: dict[int, float] = {}
        """How far the step that made each version moved the log-probabilities."""
        self._scored_before_update: list[tuple[TextGroup, NDArray[np.float32]]] = []

    def check(self, groups: Sequence[TextGroup]) -> list[Rejected | bool]:
        """Return, for each group, why it is rejected or else whether its log-probabilities could be judged."""
        results: list[Rejected | bool] = []
        for group in groups:
            try:
                results.append(self._check(group))
            except Rejected as rejected:
                results.append(rejected)
        self._audited = list(groups[:DRIFT_GROUPS])
        return results

    def _check(self, group: TextGroup) -> bool:
        """Raise Rejected if a mask, reward or log-probability is false. Returns whether the last could be judged."""
        if not self._token_env.multi_turn and not all(sample.mask.all() for sample in group.experience.samples):
            raise Rejected(Verdict.MALFORMED, "it masks tokens, and this task has none but the model's")
        self._check_rewards(group)
        return self._check_logprobs(group)

    def regraded(self, group: TextGroup) -> TextGroup:
        """Return the group with the trainer's own grades, or as it is if `env.regrade` is off. Raises Rejected."""
        if not self._regrade:
            return group
        completions = group.experience
        transcripts = [Transcript(sample.tokens.tolist(), sample.mask.tolist()) for sample in completions.samples]
        limit = self._spec.sample_limit(completions.prompt_tokens)
        try:
            grades = self._token_env.replay(group.prompt, transcripts, limit)
        except ForgedTranscript as error:
            raise Rejected(Verdict.MALFORMED, str(error)) from error
        except Exception as error:
            raise Rejected(Verdict.ENV_ERROR, f"the trainer could not grade it: {brief(error)}") from error
        samples = [
            replace(sample, reward=grade.reward, outcome=grade.outcome)
            for sample, grade in zip(completions.samples, grades, strict=True)
        ]
        return replace(group, experience=replace(completions, samples=samples))

    def before_update(self) -> None:
        """Score a few audited groups, which `after_update` scores again to measure the step's drift."""
        self._scored_before_update = [(group, self._policy.score(group)) for group in self._audited]

    def after_update(self, version: int) -> None:
        """Note that the weights are now `version`, and measure how far the step moved them.

        The drift rests on the trainer's own figures alone, and on samples just trained on, which move the most.
        """
        distances = [_distance(self._policy.score(group), before) for group, before in self._scored_before_update]
        if distances:
            self._drift[version] = max(distances)
        self._drift.pop(version - KEPT_DRIFTS, None)
        self._version = version
        self._scored_before_update = []

    def reference(self) -> Reference:
        """Return the likeliest tokens at the end of the spec's probe, for workers to check their engines against."""
        values, tokens = self._policy.top_logprobs(self._spec.probe, PROBED_POSITIONS, PROBE_TOP_K)
        if not values.isfinite().all():
            return []
        return [dict(zip(*row, strict=True)) for row in zip(tokens.tolist(), values.tolist(), strict=True)]

    def _check_rewards(self, group: TextGroup) -> None:
        """Raise Rejected if the trainer's grader gives any sample another reward than the worker claims."""
        for claimed, true in zip(group.experience.samples, self.regraded(group).experience.samples, strict=True):
            if math.isclose(true.reward, claimed.reward, abs_tol=1e-6):
                continue
            if true.outcome == "timeout" or (claimed.outcome == "timeout" and claimed.reward < true.reward):
                raise Rejected(Verdict.ENV_ERROR, "grading met its time limit on only one of two machines")
            raise Rejected(Verdict.BAD_REWARD, f"a sample claims {claimed.reward:g}, and earns {true.reward:g}")

    def _check_logprobs(self, group: TextGroup) -> bool:
        """Raise Rejected if they are further off than rounding and drift explain. False if the drift is too wide."""
        drift = sum(self._drift.get(each, math.inf) for each in range(group.first_version + 1, self._version + 1))
        rounding = ROUNDING_TOLERANCE / min(1.0, self._spec.temperature)
        allowed = rounding + DRIFT_MARGIN * drift
        if allowed >= MAX_TOKEN_DISTANCE:
            return False
        claimed = np.concatenate([sample.logprobs[sample.mask] for sample in group.experience.samples])
        distance = _distance(self._policy.score(group), claimed)
        if distance > allowed:
            detail = f"its log-probabilities are {distance:.2f} nats a token off, and {allowed:.2f} is allowed"
            raise Rejected(Verdict.BAD_LOGPROBS, detail)
        return allowed <= max(CONCLUSIVE_TOLERANCE, rounding)


def _distance(first: NDArray[np.float32], second: NDArray[np.float32]) -> float:
    """Return the mean absolute difference of two sets of log-probabilities, with each token's capped."""
    return float(np.minimum(np.abs(first - second), MAX_TOKEN_DISTANCE).mean())
