"""The training loop."""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from russet.models.cpu.cores import cores
from russet.models.devices import one_thread_only
from russet.queues.batches import Batch, Ending
from russet.queues.messages import Reference
from russet.queues.records import Group
from russet.queues.summary import Score, StepMetrics
from russet.queues.verdicts import Rejected, Verdict
from russet.trainer.checkpoints import Checkpoint, CheckpointFailed, Checkpoints, Manifest
from russet.trainer.config import EvalSection, TrainSection
from russet.trainer.history import History
from russet.trainer.schedules import learning_rate
from russet.trainer.text.audit import Auditor
from russet.trainer.text.policy import DoesNotFit, Gradient, Policy, Update
from russet.weights.publisher import Publisher

log = logging.getLogger(__name__)

MOST_DISCARDED = 3
"""Batches in a row. Going on would use up every prompt's attempts."""


class Groups(Protocol):
    """The ledger, as the trainer sees it."""

    ending: Ending | None
    held_out: int

    @property
    def verifying(self) -> bool: ...

    def audit(self, check: Callable[[Group], bool]) -> None: ...

    def take(self, check: Callable[[Group], bool]) -> Batch | None: ...

    def settle(self, batch: Batch) -> None: ...

    def discard(self, batch: Batch, rejected: Rejected, culprit: Group | None = None) -> None: ...

    def evaluate(self, version: int) -> list[Group]: ...

    def end(self, ending: Ending) -> None: ...

    def cut(self) -> dict[str, Any]: ...

    def note(self, **fields: Any) -> None: ...


@dataclass
class Trainer:
    learner: Policy
    auditor: Auditor
    groups: Groups
    publisher: Publisher
    checkpoints: Checkpoints
    history: History
    config: TrainSection
    evaluation: EvalSection
    saved: Manifest
    """The checkpoint that this term starts from, and later the newest."""
    on_progress: Callable[[StepMetrics | Score], None]
    on_reference: Callable[[int, Reference], None]
    on_checkpoint: Callable[[Checkpoint], None] = lambda _: None
    step: int = field(init=False)
    scores: list[Score] = field(init=False)
    consistent: bool = True
    """False while the weights hold a step that the ledger does not, when a checkpoint would not be one cut."""

    def __post_init__(self) -> None:
        self.step, self.scores = self.saved.step, list(self.saved.scores)
        self._began, self._discarded = 0.0, 0

    def run(self) -> None:
        self._publish()
        self._evaluate_if_due()
        while batch := self._take():
            if self._learn(batch):
                self._evaluate_if_due()
                if self._due(self.config.checkpoint_every):
                    self._checkpoint_and_carry_on()
        if self.groups.ending and self.groups.ending.evaluate:
            self._evaluate()

    def checkpoint(self) -> None:
        manifest = Manifest(
            step=self.step, version=self.publisher.version, ledger=self.groups.cut(), scores=self.scores
        )
        if self.consistent and not self.learner.ranks.broken and manifest != self.saved:
            self.groups.note(activity="checkpointing")
            self.history.sync()
            self.publisher.wait_until_read()
            self.on_checkpoint(self.checkpoints.save(manifest, self.learner.save))
            self.saved = manifest

    def _publish(self) -> int:
        self.auditor.after_update(self.publisher.version + 1)
        self.on_reference(self.auditor.version, self.auditor.reference())
        version = self.publisher.publish(self.learner.plane)
        # Ranks gather each tensor for the publisher, and can do only one thing at a time.
        if self.learner.ranks.size > 1 or one_thread_only(self.learner.ranks.device):
            self.publisher.wait_until_read()
        return version

    def _take(self) -> Batch | None:
        self.groups.note(activity="waiting for groups")
        self._began = time.monotonic()
        cores().rest()
        return self.groups.take(self._check_while_waiting)

    def _check_while_waiting(self, group: Group) -> bool:
        try:
            return self.auditor.check(group)
        finally:
            cores().rest()

    def _learn(self, batch: Batch) -> bool:
        """Returns whether the batch made a step."""
        self.groups.note(activity="training")
        taken = time.monotonic()
        try:
            gradient = self.learner.backward(batch.groups, self.publisher.version)
        except DoesNotFit as error:
            if (discarded := self._discarded + 1) == MOST_DISCARDED:
                raise
            log.warning("%s", error)
            longest = max(
                batch.groups,
                key=lambda each: (
                    len(each.experience.prompt_tokens) + max(len(s.tokens) for s in each.experience.samples)
                ),
            )
            self.groups.discard(batch, Rejected(Verdict.TOO_LONG, "it does not fit in the trainer's memory"), longest)
            self._discarded = discarded
            return False
        computed = time.monotonic()
        if not gradient.finite:
            log.warning("The gradient is not finite, so the weights stay as they are. Its prompts go out again.")
            self.groups.discard(batch, Rejected(Verdict.BAD_LOGPROBS, "the gradient of its batch was not finite"))
            self._discarded += 1
            if self._discarded == MOST_DISCARDED:
                reason = f"the gradient was not finite {MOST_DISCARDED} times in a row. Lower train.learning_rate"
                self.groups.end(Ending("failed", reason, evaluate=False))
            return False
        self._discarded = 0
        if self.groups.verifying:
            # What arrived during the backward pass can still be checked against the very weights that made it.
            self.groups.audit(self.auditor.check)
            self.auditor.before_update(batch.groups)
        # The last version was being encoded beside the backward pass, which only reads the weights.
        self.publisher.wait_until_read()
        self.consistent = False
        # With no gradient at all, Adam's momentum would still move the weights.
        update = self.learner.update(learning_rate(self.config, self.step) if gradient.grad_norm else None)
        if update.step_share < 1:
            log.warning(
                "Step %d went past train.kl_budget=%g, so only %.3g of it is kept. If that goes on, lower "
                "train.learning_rate.",
                self.step + 1,
                self.config.kl_budget,
                update.step_share,
            )
        self.groups.settle(batch)
        self.step += 1
        version = self._publish()
        seconds = {"wait": taken - self._began, "backward": computed - taken, "update": time.monotonic() - computed}
        metrics = _metrics(self.step, version, batch, gradient, update, seconds)
        self.history.record_step(metrics, batch.groups)
        self.consistent = True
        self.groups.note(steps=self.step, last_step=metrics)
        self.on_progress(metrics)
        if (target := self.config.target_reward) is not None and metrics.reward >= target:
            self.groups.end(Ending("finished", f"its reward reached train.target_reward={target:g}"))
        return True

    def _evaluate_if_due(self) -> None:
        if self.step == 0 or self._due(self.evaluation.every):
            self._evaluate()

    def _evaluate(self) -> None:
        if not self.groups.held_out or any(score.step == self.step and not score.partial for score in self.scores):
            return
        self.groups.note(activity="evaluating")
        cores().rest()
        if groups := list(self._believed(self.groups.evaluate(self.publisher.version))):
            score = Score(
                step=self.step,
                version=self.publisher.version,
                score=sum(group.experience.samples[0].reward for group in groups) / len(groups),
                prompts=len(groups),
                partial=len(groups) < self.groups.held_out,
            )
            self.scores = [*(each for each in self.scores if each.step != self.step), score]
            self.history.record_evaluation(self.step, groups)
            self.groups.note(eval=self.scores)
            self.on_progress(score)

    def _believed(self, answers: list[Group]) -> Iterator[Group]:
        for group in answers:
            try:
                yield self.auditor.regraded(group) if self.groups.verifying else group
            except Rejected as rejected:
                log.warning("A held-out answer from %s is left out: %s.", group.worker, rejected.detail)

    def _checkpoint_and_carry_on(self) -> None:
        try:
            self.checkpoint()
        except CheckpointFailed as error:
            log.warning("%s", error)

    def _due(self, interval: int) -> bool:
        """Never after the last step: its turn comes once the prompts in flight have been taken back."""
        return interval > 0 and self.step % interval == 0 and self.step < self.config.steps and not self.groups.ending


def _metrics(
    step: int, version: int, batch: Batch, gradient: Gradient, update: Update, seconds: dict[str, float]
) -> StepMetrics:
    tally = batch.tally
    return StepMetrics(
        step=step,
        version=version,
        reward=tally.reward / tally.samples,
        flat_share=1 - len(batch.groups) / tally.groups,
        outcomes={outcome: count / tally.samples for outcome, count in tally.outcomes.most_common(20)},
        groups=len(batch.groups),
        length=tally.tokens / tally.samples,
        truncated=tally.truncated / tally.samples,
        staleness=batch.staleness,
        tokens_per_second=round(tally.tokens / sum(seconds.values()), 1),
        seconds={phase: round(value, 4) for phase, value in seconds.items()},
        prompt_ids=[group.prompt_id for group in batch.groups],
        **asdict(gradient),
        **asdict(update),
    )
