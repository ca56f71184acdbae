"""The workers of a run, as the trainer knows them: what each holds now, and what each has done."""

import math
from collections import Counter
from dataclasses import dataclass, field

from russet.producers.dispatch.prompt_queue import PendingPrompt
from russet.queues.compatibility import upgrade_notice
from russet.queues.keys import OPERATOR, credential_of
from russet.queues.messages import Heartbeat, Receipt, Task
from russet.queues.summary import Summary, WorkerSummary
from russet.queues.verdicts import Verdict

KEPT_DEPARTED = 1000
KEPT_VERSIONS = 1000
WORKERS_PER_INVITE = 32
INVITED_ALLOWANCE = 8.0
"""An invited worker's first allowance, so that a stranger cannot take the whole window before returning anything."""


@dataclass
class Lease:
    """One worker's exclusive claim on one prompt."""

    prompt: PendingPrompt
    task: Task
    issued_at: float
    min_version: int
    """The version that its worker held when it was issued. Its record may not claim an older one."""
    job: int = 0
    """The number of the job that carried it."""
    version: int | None = None
    """The version that sampling began with, once a heartbeat has said."""

    @property
    def id(self) -> int:
        return self.task.lease


@dataclass(eq=False)
class WorkerState:
    """All that dispatch knows of one worker. `totals` outlasts the term, and the rest comes from its heartbeats."""

    totals: WorkerSummary
    heartbeat: Heartbeat | None = None
    present: bool = False
    stalled: bool = False
    heard_at: float = -math.inf
    progressed_at: float = -math.inf
    """When its heartbeat's pulse last changed."""
    missing_features: frozenset[str] = frozenset()
    """What the run uses and this worker's release lacks."""
    leases: dict[int, Lease] = field(default_factory=dict)
    withdrawn: dict[int, str] = field(default_factory=dict)
    """Withdrawals that it has yet to be told of."""
    refusal: str | None = None
    """A refusal that it has yet to be told of."""
    allowance: float = math.inf
    """How many training leases it may hold. Like TCP's congestion window, it halves on waste and regrows slowly."""
    latency: float | None = None
    """A moving average of the seconds from a lease to its record."""
    last_timely_version: int | None = None
    """The version that began its last group to arrive before it was too old."""

    def __post_init__(self) -> None:
        if credential_of(self.id) != OPERATOR:
            self.allowance = INVITED_ALLOWANCE

    @property
    def id(self) -> str:
        return self.totals.id

    @property
    def version(self) -> int | None:
        """The version of the weights that it last reported holding."""
        return self.heartbeat.version if self.heartbeat else None

    @property
    def free_slots(self) -> int:
        """How many more samples it has asked for than its leases cover."""
        slots = self.heartbeat.slots if self.heartbeat else 0
        return slots - sum(lease.task.samples for lease in self.leases.values())

    @property
    def upgrade_notice(self) -> str | None:
        """Why its release cannot serve this run, and how to upgrade it. None if it can."""
        if not (self.heartbeat and self.missing_features):
            return None
        return upgrade_notice(self.missing_features, self.heartbeat.release, self.heartbeat.engine)

    def halve_allowance(self) -> None:
        """Let it hold half as many leases, after some of its work was wasted."""
        self.allowance = max(1.0, min(self.allowance, len(self.leases) + 1) / 2)

    def note_delivery(self, seconds: float) -> None:
        """Raise its allowance a little and update its latency, after a valid record that took this long."""
        self.allowance += 1 / self.allowance
        self.latency = seconds if self.latency is None else 0.8 * self.latency + 0.2 * seconds

    def summary(self, unix_time: float) -> WorkerSummary:
        """Return its entry in the run's summary: a copy of its totals, with its present state."""
        if self.present:
            self.totals.seen_at = round(unix_time)
        live = {
            "present": self.present,
            "leases": len(self.leases),
            "receipts": dict(self.totals.receipts),
            "details": dict(self.totals.details),
        }
        if beat := self.heartbeat:
            live |= beat.model_dump(include={"name", "engine", "version", "host", "pid", "memory"})
            live["problem"] = self.upgrade_notice or ("its decoding has stalled" if self.stalled else beat.problem)
        return self.totals.model_copy(update=live)


class Fleet:
    """Every worker that the run has had, the totals of their work, and the receipts still to be sent to them.

    The totals carry on from the last term's summary. They count work done, so a resume does not roll them back.
    """

    def __init__(self, earlier: Summary) -> None:
        self.workers = {worker.id: WorkerState(worker.model_copy(deep=True)) for worker in earlier.workers}
        self.dropped: Counter[str] = Counter(earlier.dropped)
        self.work = earlier.work.model_copy()
        self.unsent_receipts: list[tuple[str, Receipt]] = []
        self.published_at: dict[int, float] = {}
        """When each recent version became the head."""

    def note_version(self, version: int, now: float) -> None:
        """Remember when a version was published, to measure how long workers take to load it."""
        self.published_at.setdefault(version, now)
        self.published_at.pop(version - KEPT_VERSIONS, None)

    def idle_share(self) -> float | None:
        """Return the share of the workers with weights loaded that hold no lease. None if no worker has weights."""
        idle = [not worker.leases for worker in self.present() if worker.version is not None]
        return sum(idle) / len(idle) if idle else None

    def present(self) -> list[WorkerState]:
        """List the workers that have neither left nor timed out."""
        return [worker for worker in self.workers.values() if worker.present]

    def register(self, heartbeat: Heartbeat) -> WorkerState | None:
        """Return the state of a heartbeat's sender, adding it if it is new. None if its invite has too many workers."""
        if heartbeat.worker not in self.workers:
            if not self._make_room(credential_of(heartbeat.worker)):
                return None
            self.workers[heartbeat.worker] = WorkerState(WorkerSummary(id=heartbeat.worker, name=heartbeat.name))
        return self.workers[heartbeat.worker]

    def add_receipt(self, worker_id: str, receipt: Receipt) -> None:
        """Count a receipt in the run's and the worker's totals, and queue it in a form that the worker can read."""
        verdict = receipt.verdict.value
        if verdict == Verdict.TRAINED:
            self.work.trained += 1
        elif verdict == Verdict.FLAT:
            self.work.flat += 1
        else:
            self.dropped[verdict] += 1
        if worker := self.workers.get(worker_id):
            worker.totals.groups += 1
            worker.totals.receipts[verdict] = worker.totals.receipts.get(verdict, 0) + 1
            if receipt.detail:
                worker.totals.details[verdict] = receipt.detail[:300]
        features = worker.heartbeat.features if worker and worker.heartbeat else []
        self.unsent_receipts.append((worker_id, receipt.readable_with(features)))

    def _make_room(self, credential: str) -> bool:
        """Forget long-departed workers so that one more fits. False if all of this invite's places are in use."""
        if credential != OPERATOR:
            siblings = [each for each in self.workers.values() if credential_of(each.id) == credential]
            if len(siblings) >= WORKERS_PER_INVITE:
                oldest = min(siblings, key=lambda each: (each.present, each.heard_at))
                if oldest.present:
                    return False
                del self.workers[oldest.id]
        departed = sorted((each for each in self.workers.values() if not each.present), key=lambda each: each.heard_at)
        for forgotten in departed[:-KEPT_DEPARTED]:
            del self.workers[forgotten.id]
        return True
