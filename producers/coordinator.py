"""The dispatcher as the trainer sees it: blocking calls, and the decision that a run has ended."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from russet.environments.protocol import Prompt
from russet.files.journal import Journal
from russet.producers.dispatch.dispatcher import Dispatcher
from russet.producers.dispatch.evaluation import Evaluation
from russet.queues.batches import Batch, Ending
from russet.queues.records import Group
from russet.queues.summary import Summary
from russet.queues.verdicts import Rejected

POLL = 0.2


@dataclass(frozen=True)
class Patience:
    max_idle: float
    evaluation: float


class Coordinator:
    """Every thread that touches the dispatcher holds `changed`."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        summary: Summary,
        held_out: Sequence[tuple[Prompt, list[int]]],
        patience: Patience,
        failures: Journal,
        open_ended: bool,
        explain: Callable[[Summary], str],
    ) -> None:
        self.dispatcher = dispatcher
        self.changed = threading.Condition()
        self.changes = 0
        self.ending: Ending | None = None
        self.starved = self.draining = False
        self.obstacle: str | None = None
        """What keeps the run from its workers, if anything does."""
        self.unread_cause: str | None = None
        """What keeps it from its backlog."""
        self.held_out = len(held_out)
        self._summary, self._held_out, self._patience, self._failures = summary, held_out, patience, failures
        self._open_ended, self._explain = open_ended, explain
        failed = dispatcher.ledger.counts().failed
        failures.rewind(lambda index, _: index < failed)

    def touch(self) -> None:
        """Wake the other threads. One that was busy finds out from `changes`."""
        self.changes += 1
        self.changed.notify_all()

    def end(self, ending: Ending) -> None:
        """Safe in a signal handler. The first reason stands, unless a later one is a failure or cannot wait."""
        if self.ending is None or (ending.state == "failed" and self.ending.state != "failed"):
            self.ending = ending
        elif not ending.evaluate:
            self.ending = Ending(self.ending.state, self.ending.reason, evaluate=False)

    @property
    def verifying(self) -> bool:
        return self.dispatcher.trust.active

    def audit(self, check: Callable[[Group], bool]) -> None:
        """Verify the groups that are held for it. `check` raises Rejected, or says if its pass is conclusive."""
        with self.changed:
            held = [group for _, group in self.dispatcher.ledger.auditing.values()]
        for group in held:
            if self.ending:
                return
            try:
                result: Rejected | bool = check(group)
            except Rejected as rejected:
                result = rejected
            with self.changed:
                self.dispatcher.on_audit(group, result, time.monotonic())
                self.touch()

    def take(self, check: Callable[[Group], bool]) -> Batch | None:
        """The next batch, or None once the run is ending."""
        dispatcher, ledger = self.dispatcher, self.dispatcher.ledger
        with self.changed:
            since, usable = time.monotonic(), dispatcher.usable
            while not self._ended():
                if batch := dispatcher.take():
                    self.starved = False
                    self.touch()
                    return batch
                now = time.monotonic()
                if dispatcher.usable != usable or not (ledger.waiting or ledger.out) or dispatcher.window.head is None:
                    since, usable = now, dispatcher.usable
                elif now - since > self._patience.max_idle:
                    self.end(self._idle_ending())
                if not self.starved:
                    self.starved = True
                    self.touch()
                if not ledger.auditing:
                    self.changed.wait(POLL)
                    continue
                self.changed.release()
                try:
                    self.audit(check)
                finally:
                    self.changed.acquire()
            self.starved = False
            self.close()
            return None

    def settle(self, batch: Batch) -> None:
        with self.changed:
            self.dispatcher.settle(batch)
            self.touch()

    def discard(self, batch: Batch, rejected: Rejected, culprit: Group | None = None) -> None:
        with self.changed:
            self.dispatcher.discard(batch, rejected, time.monotonic(), culprit)
            self.touch()

    def close(self) -> None:
        """Issue no more training prompts, and take back those in flight."""
        with self.changed:
            self.dispatcher.end_training()
            self.touch()

    def evaluate(self, version: int) -> list[Group]:
        """Have the workers answer the held-out prompts. The caller publishes nothing until this returns."""
        dispatcher = self.dispatcher
        with self.changed:
            evaluation = dispatcher.evaluation = Evaluation(version, self._held_out)
            self.touch()
            began: float | None = None
            since, usable = time.monotonic(), dispatcher.usable
            while not evaluation.done and self._may_evaluate():
                now = time.monotonic()
                began = began or (now if evaluation.leased or evaluation.groups else None)
                # Before the first worker comes, a run with nothing to train on waits for as long as it takes.
                unhurried = not (began or dispatcher.ledger.waiting or self.ending)
                if dispatcher.usable != usable or unhurried or not dispatcher.window.published(version):
                    since, usable = now, dispatcher.usable
                elif now - since > self._patience.max_idle:
                    self.end(self._idle_ending())
                    break
                if began and now - began > self._patience.evaluation:
                    break
                self.changed.wait(POLL)
            dispatcher.end_evaluation()
            self.touch()
        return sorted(evaluation.groups, key=lambda group: group.prompt_id)

    def cut(self) -> dict[str, Any]:
        with self.changed:
            self.write_failures()
            cut = self.dispatcher.ledger.cut()
        self._failures.sync()
        return cut.model_dump(mode="json")

    def note(self, **fields: Any) -> None:
        """Set fields of the summary."""
        with self.changed:
            self._count_time()
            self._summary = self._summary.model_copy(update=fields)
            if (step := self._summary.last_step) and step.fresh_mismatch is not None:
                self.dispatcher.lately.mismatch = step.fresh_mismatch

    def summary(self) -> Summary:
        with self.changed:
            self._count_time()
            fleet, lately, now = self.dispatcher.fleet, self.dispatcher.lately, datetime.now(UTC)
            trust = self.dispatcher.trust
            seconds = {phase: round(spent, 3) for phase, spent in lately.seconds.items()}
            live = {
                "updated_at": now.strftime("%Y-%m-%dT%H:%M:%SZ"),
                "prompts": self.dispatcher.ledger.counts(),
                "dropped": dict(fleet.dropped),
                "workers": [member.summary(now.timestamp()) for member in fleet.members.values()],
                "work": fleet.work.model_copy(update={"seconds": seconds}),
                "recent": lately.summary().model_copy(update={"blamed": trust.blamed}),
                "invites": sorted(trust.invited),
                "standings": [standing.model_copy() for standing in trust.standings.values()],
            }
            return self._summary.model_copy(update=live)

    def write_failures(self) -> None:
        failures = self.dispatcher.ledger.failures
        while failures:
            self._failures.append(failures[0])
            del failures[0]

    def _count_time(self) -> None:
        ledger, idle = self.dispatcher.ledger, self.dispatcher.fleet.idle_share()
        self.dispatcher.lately.passed(
            time.monotonic(), self._summary.activity, bool(ledger.waiting or ledger.out), idle
        )

    def _ended(self) -> bool:
        window, counts = self.dispatcher.window, self.dispatcher.ledger.counts()
        if window.taken >= window.last_step:
            self.end(Ending("finished", f"it reached train.steps={window.last_step}"))
        elif not counts.waiting and not counts.in_flight and (self.draining or not self._open_ended):
            reason = "all that was enqueued is settled" if self.draining else "its prompts are used up"
            if counts.flat and not counts.trained:
                reason += f", and none taught it anything: {self._cause()}"
            elif counts.failed and not counts.trained:
                reason += ", and none could be used. failed.jsonl says why"
            self.end(Ending("stopped" if self.draining else "finished", reason))
        return self.ending is not None

    def _may_evaluate(self) -> bool:
        if self.draining and not self.dispatcher.fleet.present():
            self._ended()
        return self.ending is None or (self.ending.evaluate and bool(self.dispatcher.fleet.present()))

    def _cause(self) -> str:
        return self.obstacle or self.unread_cause or self._explain(self.summary())

    def _idle_ending(self) -> Ending:
        reason = f"no usable group came for train.max_idle={self._patience.max_idle:g} s, because {self._cause()}"
        # Only flat groups show that the workers would answer an evaluation.
        flat = self.dispatcher.lately.summary().flat and self._summary.activity != "evaluating"
        return Ending("stopped", reason, evaluate=bool(flat) and not self.obstacle)
