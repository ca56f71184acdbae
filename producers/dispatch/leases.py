"""The ways in which a lease ends, and what each costs its prompt."""

from collections import OrderedDict

from russet.producers.config import QueueSection
from russet.producers.dispatch.evaluation import EvaluationLedger
from russet.producers.dispatch.fleet import Fleet, Lease, WorkerState
from russet.producers.dispatch.ledger import Ledger
from russet.producers.dispatch.prompt_queue import CRASHES_BEFORE_SOLO, PendingPrompt
from russet.queues.connection import TIMEOUT
from russet.queues.messages import TERM_SPAN, Heartbeat
from russet.queues.summary import Fate
from russet.queues.verdicts import Verdict

REMEMBERED_LEASES = 10_000
MAX_BACKOFF = 300.0
HEAD_DELAY = 10.0
"""Seconds after which a worker's heartbeats are taken to answer a new head."""
CERTAIN_SILENCE = TIMEOUT + 5
"""Seconds. The trainer notices an outage of its own within this time, so a longer silence is the worker's."""


class Leases:
    """Ends leases, returns their prompts to the right ledger, and remembers why, for records that arrive late."""

    def __init__(self, term: int, config: QueueSection, ledger: Ledger, fleet: Fleet) -> None:
        self._term = term
        self._config = config
        self._ledger = ledger
        self._fleet = fleet
        self.evaluations: dict[int, EvaluationLedger] = {}
        """The evaluations in progress, by version, oldest first."""
        self._closed: OrderedDict[int, tuple[int, Verdict, str]] = OrderedDict()

    def ledger_for(self, prompt: PendingPrompt) -> Ledger | EvaluationLedger:
        """Return the ledger that tracks a prompt: the run's or, for a held-out prompt, the evaluation's."""
        return self._ledger if prompt.evaluated_at is None else self.evaluations[prompt.evaluated_at]

    def close(self, worker: WorkerState, lease: Lease, verdict: Verdict, detail: str) -> None:
        """End a lease, leaving its prompt to the caller. A record that still comes for it gets this verdict."""
        del worker.leases[lease.id]
        self._closed[lease.id] = (lease.prompt.id, verdict, detail)
        if len(self._closed) > REMEMBERED_LEASES:
            self._closed.popitem(last=False)

    def why_closed(self, lease: int) -> tuple[int | None, Verdict, str]:
        """For a lease that is not open, return its prompt's id if known, and the verdict and detail for its record."""
        if lease in self._closed:
            return self._closed[lease]
        restarted = lease // TERM_SPAN < self._term
        return None, Verdict.SUPERSEDED, "the trainer restarted" if restarted else "this worker holds no such lease"

    def release(self, worker: WorkerState, lease: Lease, reason: str) -> None:
        """End a lease that its worker does not hold, and queue its prompt again without costing it an attempt."""
        self.close(worker, lease, Verdict.SUPERSEDED, reason)
        if lease.prompt.evaluation:  # A worker that lost it again and again would keep the fleet at its version.
            lease.prompt.avoid.add(worker.id)
        self.ledger_for(lease.prompt).give_back(lease.prompt)
        self.count_unfinished(worker, lease, "dropped")

    def withdraw(self, worker: WorkerState, lease: Lease, reason: str, verdict: Verdict = Verdict.SUPERSEDED) -> None:
        """End a lease that its worker is still at work on, queue its prompt again, and tell the worker to stop."""
        self._recall(worker, lease, reason, verdict)
        self.ledger_for(lease.prompt).give_back(lease.prompt)

    def time_out(self, worker: WorkerState, lease: Lease, reason: str, now: float) -> None:
        """Withdraw a lease that has hung. It costs an attempt, or a prompt that always hangs would never fail."""
        self._recall(worker, lease, reason, Verdict.SUPERSEDED)
        self.charge_attempt(lease.prompt, reason, now)

    def _recall(self, worker: WorkerState, lease: Lease, reason: str, verdict: Verdict) -> None:
        """End a lease and tell its worker to stop, leaving its prompt to the caller."""
        self.close(worker, lease, verdict, reason)
        self.count_unfinished(worker, lease, "withdrawn")
        worker.withdrawn[lease.id] = reason
        worker.totals.withdrawn += 1
        worker.totals.details["withdrawn"] = reason
        self._fleet.work.withdrawn += 1

    def count_unfinished(self, worker: WorkerState, lease: Lease, fate: Fate) -> None:
        """Count the tokens of a training lease that gave no group, as far as its worker had reported them."""
        if not lease.prompt.evaluation:
            self._fleet.count_tokens(worker.id, fate, lease.steps, lease.task.samples)

    def pinned_version(self, head: int | None) -> int | None:
        """Return the newest version that workers may be shown, or None if no evaluation needs them kept back.

        An evaluation lets go once a newer version than its own is published, and its prompts are all with workers that
        will keep their weights by themselves, or no worker can load its version.
        """
        for evaluation in self.evaluations.values():
            if evaluation.pinning and head is not None and head > evaluation.version:
                evaluation.pinning = not (self._is_handed_out(evaluation) or self._is_out_of_reach(evaluation))
            if evaluation.pinning:
                return evaluation.version
        return None

    def _is_handed_out(self, evaluation: EvaluationLedger) -> bool:
        """Whether all of an evaluation's open prompts are with workers that keep their weights."""
        return not evaluation.queue and all(
            worker.can_pin and worker.heartbeat and lease.id in worker.heartbeat.holding
            for worker, lease in self._leases_of(evaluation)
        )

    def _is_out_of_reach(self, evaluation: EvaluationLedger) -> bool:
        """Whether every worker that is not paused lacks a version, and has asked for an anchor.

        Only the newest version can get one.
        """
        workers = (each for each in self._fleet.present() if not each.missing_features)
        heard = [(each.heartbeat, each.heard_at) for each in workers if each.heartbeat]
        if not heard or any(beat.version == evaluation.version and not _is_paused(beat) for beat, _ in heard):
            return False
        if evaluation.shown_at is None:
            evaluation.shown_at = max(at for _, at in heard)
        since = evaluation.shown_at + HEAD_DELAY
        evaluation.stranded |= {beat.worker for beat, at in heard if beat.needs_anchor and at > since}
        others = [beat for beat, _ in heard if beat.worker not in evaluation.stranded]
        return len(others) < len(heard) and all(map(_is_paused, others))

    def unpin_before(self, version: int) -> None:
        """Stop keeping workers back at any version older than this one, since the store no longer has it."""
        for evaluation in self.evaluations.values():
            if evaluation.version < version:
                evaluation.pinning = False

    def end_evaluation(self, evaluation: EvaluationLedger) -> None:
        """Withdraw the held-out prompts that are still leased, and forget the evaluation."""
        for worker, lease in self._leases_of(evaluation):
            self.withdraw(worker, lease, "the evaluation ended")
        del self.evaluations[evaluation.version]

    def _leases_of(self, evaluation: EvaluationLedger) -> list[tuple[WorkerState, Lease]]:
        """List an evaluation's open leases, each with its worker."""
        return [
            (worker, lease)
            for worker in self._fleet.present()
            for lease in worker.leases.values()
            if lease.prompt.evaluated_at == evaluation.version
        ]

    def silence_allowed(self, worker: WorkerState) -> float:
        """Return the seconds of silence after which a worker is lost.

        A failed prompt gets no refund. So if one is on its last attempt, the silence must be too long for an outage.
        """
        config = self._config
        at_stake = config.worker_timeout < CERTAIN_SILENCE and any(
            lease.prompt.attempts + 1 >= config.max_attempts for lease in worker.leases.values()
        )
        return CERTAIN_SILENCE if at_stake else config.worker_timeout

    def lose_all(self, worker: WorkerState, reason: str, now: float) -> None:
        """End every lease of a worker that died or hung. Each costs its prompt an attempt, since it may be to blame."""
        leases = list(worker.leases.values())
        worker.charged_for_silence = []
        for lease in leases:
            self.close(worker, lease, Verdict.SUPERSEDED, reason)
            self.count_unfinished(worker, lease, "dropped")
            prompt = lease.prompt
            prompt.avoid.add(worker.id)
            if len(leases) > 1 and not prompt.solo and prompt.attempts + 1 >= self._config.max_attempts:
                # Another prompt may be to blame, so this one has its last attempt again, alone.
                prompt.crashes = CRASHES_BEFORE_SOLO
                self.ledger_for(prompt).give_back(prompt)
            else:
                prompt.crashes += 1
                self.charge_attempt(prompt, reason, now, back_off=False)
                if not worker.present:
                    worker.charged_for_silence.append(prompt)

    def refund_silence(self, worker: WorkerState) -> None:
        """Return the attempts that a worker's silence cost, now that the same process is back: no prompt killed it.

        A prompt that freezes each machine for a while must still fail, so it gets only `queue.max_attempts` refunds.
        """
        for prompt in worker.charged_for_silence:
            if prompt.refunds < self._config.max_attempts:
                prompt.refunds += 1
                prompt.attempts -= 1
                prompt.crashes -= 1
        worker.charged_for_silence = []

    def charge_attempt(self, prompt: PendingPrompt, reason: str, now: float, back_off: bool = True) -> None:
        """Count a failed attempt, then queue the prompt again or, if that was its last, set it aside as failed."""
        if back_off:
            prompt.not_before = now + min(self._config.backoff * 2 ** min(prompt.attempts, 16), MAX_BACKOFF)
        prompt.attempts += 1
        self.ledger_for(prompt).give_back(prompt, reason if prompt.attempts >= self._config.max_attempts else None)


def _is_paused(beat: Heartbeat) -> bool:
    return bool(beat.problem and not beat.slots)
