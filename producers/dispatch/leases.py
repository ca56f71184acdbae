"""The ways in which a lease ends, and what each costs its prompt."""

from collections import OrderedDict

from russet.producers.config import QueueSection
from russet.producers.dispatch.evaluation import EvaluationLedger
from russet.producers.dispatch.fleet import Fleet, Lease, WorkerState
from russet.producers.dispatch.ledger import Ledger
from russet.producers.dispatch.prompt_queue import CRASHES_BEFORE_SOLO, PendingPrompt
from russet.queues.messages import TERM_SPAN
from russet.queues.verdicts import Verdict

REMEMBERED_LEASES = 10_000
MAX_BACKOFF = 300.0


class Leases:
    """Ends leases, returns their prompts to the right ledger, and remembers why, for records that arrive late."""

    def __init__(self, term: int, config: QueueSection, ledger: Ledger, fleet: Fleet) -> None:
        self._term = term
        self._config = config
        self._ledger = ledger
        self._fleet = fleet
        self.evaluation: EvaluationLedger | None = None
        """The evaluation in progress."""
        self._closed: OrderedDict[int, tuple[int, Verdict, str]] = OrderedDict()

    def ledger_for(self, prompt: PendingPrompt) -> Ledger | EvaluationLedger:
        """Return the ledger that tracks a prompt: the run's or, for a held-out prompt, the evaluation's."""
        if not prompt.evaluation:
            return self._ledger
        assert self.evaluation
        return self.evaluation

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

    def release(self, worker: WorkerState, lease: Lease, reason: str, verdict: Verdict = Verdict.SUPERSEDED) -> None:
        """End a lease and queue its prompt again, without costing the prompt an attempt."""
        self.close(worker, lease, verdict, reason)
        self.ledger_for(lease.prompt).give_back(lease.prompt)

    def withdraw(self, worker: WorkerState, lease: Lease, reason: str, verdict: Verdict = Verdict.SUPERSEDED) -> None:
        """Release a lease that its worker is still at work on, and have the next job tell it to stop."""
        self.release(worker, lease, reason, verdict)
        worker.withdrawn[lease.id] = reason
        worker.totals.withdrawn += 1
        worker.totals.details["withdrawn"] = reason
        self._fleet.work.withdrawn += 1

    def lose_all(self, worker: WorkerState, reason: str, now: float) -> None:
        """End every lease of a worker that died or hung. Each costs its prompt an attempt, since it may be to blame."""
        leases = list(worker.leases.values())
        for lease in leases:
            self.close(worker, lease, Verdict.SUPERSEDED, reason)
            prompt = lease.prompt
            prompt.avoid.add(worker.id)
            if len(leases) > 1 and not prompt.solo and prompt.attempts + 1 >= self._config.max_attempts:
                # Another prompt may be to blame, so this one has its last attempt again, alone.
                prompt.crashes = CRASHES_BEFORE_SOLO
                self.ledger_for(prompt).give_back(prompt)
            else:
                prompt.crashes += 1
                self.charge_attempt(prompt, reason, now, back_off=False)

    def charge_attempt(self, prompt: PendingPrompt, reason: str, now: float, back_off: bool = True) -> None:
        """Count a failed attempt, then queue the prompt again or, if that was its last, set it aside as failed."""
        if back_off:
            prompt.not_before = now + min(self._config.backoff * 2 ** min(prompt.attempts, 16), MAX_BACKOFF)
        prompt.attempts += 1
        self.ledger_for(prompt).give_back(prompt, reason if prompt.attempts >= self._config.max_attempts else None)
