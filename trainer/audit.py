"""Checking a worker's claims against the trainer's own grader and forward pass."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from russet.environments.protocol import Grade, Prompt
from russet.errors import brief
from russet.models.layouts import TreeLayout
from russet.models.network import Network
from russet.models.scoring import Continuation, score
from russet.models.tree import Tree
from russet.queues.messages import PROBED, TOP, Reference, Spec
from russet.queues.records import Group, Sample
from russet.queues.verdicts import Rejected, Verdict

TOLERANCE = {"bf16": 0.15}
"""By plane: the mean distance, in nats a token, that an honest engine's rounding can explain at temperature 1."""
DRIFT_MARGIN = 4.0
CONCLUSIVE = 0.5
"""With more slack than this, a pass says little."""
CLIP = 2.0
"""No single token counts for more."""
DRIFT_GROUPS = 2


class Auditor:
    """Not for use while the weights are being changed."""

    def __init__(self, network: Network, spec: Spec, grade: Callable[[Prompt, list[int]], Grade]) -> None:
        self._network, self._spec, self._grade = network, spec, grade
        self.version = -1
        """Of the network's weights."""
        self._drift: dict[int, float] = {}
        """How far the step that made each version moved the log-probabilities."""
        self._before: list[tuple[Group, NDArray[np.float32]]] = []

    def check(self, group: Group) -> bool:
        """Raises Rejected if a claim is false. Returns whether the log-probabilities could be judged."""
        for sample in group.samples:
            if not sample.mask.all():
                raise Rejected(Verdict.MALFORMED, "it masks tokens, and this task has none but the model's")
            if not math.isclose(reward := self.regraded(group, sample).reward, sample.reward, abs_tol=1e-6):
                raise Rejected(Verdict.BAD_REWARD, f"a sample claims {sample.reward:g}, and earns {reward:g}")
        drift = sum(self._drift.get(each, math.inf) for each in range(group.first_version + 1, self.version + 1))
        rounding = TOLERANCE[self._spec.plane] / min(1.0, self._spec.temperature)
        allowed = rounding + DRIFT_MARGIN * drift
        if allowed >= CLIP:
            return False
        claimed = np.concatenate([sample.logprobs for sample in group.samples])
        if (distance := _distance(self._score(group), claimed)) > allowed:
            raise Rejected(
                Verdict.BAD_LOGPROBS,
                f"its log-probabilities are {distance:.2f} nats a token off, and {allowed:.2f} is allowed",
            )
        return allowed <= max(CONCLUSIVE, rounding)

    def regraded(self, group: Group, sample: Sample) -> Sample:
        try:
            grade = self._grade(group.prompt, sample.tokens.tolist())
        except Exception as error:
            raise Rejected(Verdict.ENV_ERROR, f"the trainer could not grade it: {brief(error)}") from error
        return replace(sample, reward=grade.reward, outcome=grade.outcome)

    def before_update(self, groups: Sequence[Group]) -> None:
        self._before = [(group, self._score(group)) for group in groups[:DRIFT_GROUPS]]

    def after_update(self, version: int) -> None:
        """The drift is measured by the trainer alone, and on samples just trained on, which move the most."""
        if self._before:
            self._drift[version] = max(_distance(self._score(group), before) for group, before in self._before)
        self._drift.pop(version - 2000, None)
        self.version, self._before = version, []

    def reference(self) -> Reference:
        """The likeliest tokens at the end of the spec's probe, for workers to check their engines against."""
        with torch.no_grad():
            hidden = self._network.hidden(TreeLayout(Tree([self._spec.probe]), self._network.device))[-PROBED:]
            values, tokens = self._network.log_softmax(hidden, 1.0).topk(min(TOP, self._spec.vocabulary))
        if not values.isfinite().all():
            return []
        return [dict(zip(*row, strict=True)) for row in zip(tokens.tolist(), values.tolist(), strict=True)]

    def _score(self, group: Group) -> NDArray[np.float32]:
        continuations = [Continuation(group.prompt_tokens, sample.tokens, sample.mask) for sample in group.samples]
        with torch.no_grad():
            return score(self._network, continuations, self._spec.temperature).cpu().numpy()


def _distance(first: NDArray[np.float32], second: NDArray[np.float32]) -> float:
    return float(np.minimum(np.abs(first - second), CLIP).mean())
