"""The workers of a run, as the trainer knows them: what each holds now, and what each has done."""

import math
from collections import Counter
from dataclasses import dataclass, field

from russet.producers.dispatch.prompt_queue import PendingPrompt
from russet.producers.dispatch.speeds import Pace, TaskCosts
from russet.queues.compatibility import PINNING, upgrade_notice
from russet.queues.keys import OPERATOR, credential_of
from russet.queues.messages import Heartbeat, Receipt, Task
from russet.queues.summary import Fate, Summary, WorkerSummary
from russet.queues.verdicts import Verdict

KEPT_DEPARTED = 1000
KEPT_VERSIONS = 1000
WORKERS_PER_INVITE = 32
INVITED_ALLOWANCE = 8.0
"""An invited worker's first allowance, so that a stranger cannot take the whole window before returning anything."""
ECHO_SECONDS = 10.0
MAX_REPORTED_STEPS = 1 << 24
"""A heartbeat's count of a lease's actions is a claim, and is believed only up to this."""


@dataclass
class Lease:
    """One worker's exclusive claim on one prompt."""

    prompt: PendingPrompt
    task: Task
    issued_at: float
    min_version: int
    """The version that its worker held when it was issued. Its record may not claim an older one."""
    progressed_at: float
    """When it last advanced or, until it begins, when the work ahead of it did."""
    job: int = 0
    """The number of the job that carried it."""
    version: int | None = None
    """The version that sampling began with, once a heartbeat has said."""
    steps: int = 0
    """The actions sampled for it so far, by its worker's last heartbeat."""
    held_since: float | None = None
    """When the trainer first held a step for it."""
    stuck: bool = False
    """Whether its environment has probably hung. See `StuckLeases`."""
    stuck_at: int = 0
    """Its `steps` when it was marked as stuck."""
    stuck_since: float = 0.0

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
    last_boot: str | None = None
    """The process that its present one replaced."""
    missing_features: frozenset[str] = frozenset()
    """What the run uses and this worker's release lacks."""
    leases: dict[int, Lease] = field(default_factory=dict)
    charged_for_silence: list[PendingPrompt] = field(default_factory=list)
    """The prompts that lost an attempt when it fell silent."""
    withdrawn: dict[int, str] = field(default_factory=dict)
    """Withdrawals that it has yet to be told of."""
    refusal: str | None = None
    """A refusal that it has yet to be told of."""
    allowance: float = math.inf
    """How many training leases it may hold. Like TCP's congestion window, it halves on waste and regrows slowly."""
    pace: Pace = field(default_factory=Pace)
    delivered_at: float = -math.inf
    longest_pause: float = 0.0
    """The most seconds that one of its leases has stood still before going on."""
    too_slow: str | None = None
    """Why it gets no training prompts, while it is too slow for the staleness bound."""
    failing: dict[str, str] = field(default_factory=dict)
    """For each task on which the `Breaker` has tripped it, why."""
    resting_until: dict[str, float] = field(default_factory=dict)
    """By task. Until then it gets none of that task's prompts, since its last one failed too."""
    notice: str | None = None
    """Something for its log that it has yet to be told."""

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
        return slots - sum(lease.task.samples for lease in self.leases.values() if not lease.stuck)

    @property
    def active_leases(self) -> int:
        """How many of its leases are not stuck."""
        return sum(not lease.stuck for lease in self.leases.values())

    @property
    def load(self) -> float:
        """The share of its slots that its leases cover."""
        slots = self.heartbeat.slots if self.heartbeat else 0
        return 1 - self.free_slots / slots if slots else 1.0

    @property
    def can_pin(self) -> bool:
        """Whether it keeps its weights while it holds a held-out prompt. A 0.1.0 worker does not."""
        return self.heartbeat is not None and PINNING in self.heartbeat.features

    @property
    def upgrade_notice(self) -> str | None:
        """Why its release cannot serve this run, and how to upgrade it. None if it can."""
        if not (self.heartbeat and self.missing_features):
            return None
        return upgrade_notice(self.missing_features, self.heartbeat.release, self.heartbeat.engine)

    def is_echo(self, beat: Heartbeat, now: float) -> bool:
        """Whether a heartbeat is from a process that has gone, and was overtaken by those of the next one.

        It is believed if the other process has fallen silent, since the two may have been heard in the wrong order.
        """
        if not self.heartbeat or beat.boot == self.heartbeat.boot or now - self.heard_at > ECHO_SECONDS:
            return False
        return beat.boot == self.last_boot or (beat.leaving and not beat.problem)

    def is_resting(self, now: float) -> bool:
        """Whether it is resting from any task."""
        return any(now < until for until in self.resting_until.values())

    def may_take(self, task: str, now: float) -> bool:
        """Whether it may have a prompt of this task: none while it rests, and one at a time while it is failing."""
        if now < self.resting_until.get(task, 0.0):
            return False
        return task not in self.failing or all(each.stuck or each.prompt.task != task for each in self.leases.values())

    def halve_allowance(self) -> None:
        """Let it hold half as many leases, after some of its work was wasted."""
        self.allowance = max(1.0, min(self.allowance, len(self.leases) + 1) / 2)

    def note_progress(self, lease: Lease, now: float) -> None:
        """Note that a lease has advanced, which also brings forward the leases that wait behind it."""
        self.longest_pause = max(self.longest_pause, now - lease.progressed_at)
        lease.progressed_at = now
        for waiting in self.leases.values():
            if waiting.version is None:
                waiting.progressed_at = now

    def note_heartbeat_for(self, lease: Lease, version: int | None, pulsed: bool, now: float) -> None:
        """Update a lease from the latest heartbeat, which says that it began at `version` or has not begun.

        A 0.1.0 worker reports no progress for each lease, so its pulse stands in: `pulsed` is whether that moved.
        """
        assert self.heartbeat
        progress = self.heartbeat.progress
        steps = min((progress or {}).get(lease.id, 0), MAX_REPORTED_STEPS)
        if pulsed if progress is None else steps != lease.steps:
            self.note_progress(lease, now)
        lease.version = version
        lease.steps = steps

    def note_delivery(self, lease: Lease, steps: float, now: float) -> None:
        """Update its pace and raise its allowance a little, after a valid record worth `steps` average actions."""
        self.note_progress(lease, now)
        self.allowance += 1 / self.allowance
        if not lease.prompt.evaluation:
            self.pace.add(now - lease.issued_at, steps)
            self.delivered_at = now

    def summary(self, unix_time: float) -> WorkerSummary:
        """Return its entry in the run's summary: a copy of its totals, with its present state."""
        if self.present:
            self.totals.seen_at = round(unix_time)
        live = {
            "present": self.present,
            "leases": len(self.leases),
            "receipts": dict(self.totals.receipts),
            "details": dict(self.totals.details),
            "tokens_by_fate": dict(self.totals.tokens_by_fate),
        }
        if beat := self.heartbeat:
            live |= beat.model_dump(include={"name", "engine", "version", "host", "pid", "memory"})
            stall = "its sampling has stalled" if self.stalled else None
            failing = next(iter(self.failing.values()), None)
            live["problem"] = self.upgrade_notice or stall or beat.problem or failing or self.too_slow
        return self.totals.model_copy(update=live)


class Fleet:
    """Every worker that the run has had, the totals of their work, and the receipts still to be sent to them.

    The totals carry on from the last term's summary. They count work done, so a resume does not roll them back.
    """

    def __init__(self, earlier: Summary) -> None:
        self.workers = {worker.id: WorkerState(worker.model_copy(deep=True)) for worker in earlier.workers}
        self.dropped: Counter[str] = Counter(earlier.dropped)
        self.work = earlier.work.model_copy(deep=True)
        self.unsent_receipts: list[tuple[str, Receipt]] = []
        self.published_at: dict[int, float] = {}
        """When each recent version became the head."""
        self._costs = TaskCosts()
        self._groups_delivered = 0
        self._steps_per_group = 0.0

    def note_delivery(self, worker: WorkerState, lease: Lease, steps: int, now: float) -> None:
        """Count a valid record of `steps` actions towards its worker's speed and the run's totals."""
        cost = 1.0 if lease.prompt.evaluation else self._costs.add(lease.prompt.task, now - lease.issued_at, steps)
        worker.note_delivery(lease, steps * cost, now)
        worker.totals.tokens += steps
        self.work.tokens += steps
        if not lease.prompt.evaluation:
            self._groups_delivered += 1
            self._steps_per_group += (steps - self._steps_per_group) / min(self._groups_delivered, 200)

    def latency(self, worker: WorkerState) -> float | None:
        """Return a worker's seconds from a lease to its record, for a group of average length. None if unmeasured."""
        return worker.pace.seconds_for(self._steps_per_group)

    def count_tokens(self, worker_id: str, fate: Fate, steps: int, samples: int) -> None:
        """Count what became of a group's actions, by its worker and by the mean length of its samples."""
        if not steps:
            return
        length = 1 << (math.ceil(steps / samples) - 1).bit_length()
        counts = [self.work.tokens_by_length.setdefault(str(length), {})]
        if worker := self.workers.get(worker_id):
            counts.append(worker.totals.tokens_by_fate)
        for by_fate in counts:
            by_fate[fate] = by_fate.get(fate, 0) + steps

    def note_version(self, version: int, now: float) -> None:
        """Remember when a version was published, to measure how long workers take to load it."""
        self.published_at.setdefault(version, now)
        self.published_at.pop(version - KEPT_VERSIONS, None)

    def idle_share(self) -> float | None:
        """Return the share that hold no lease, of the workers that have weights and are not failing. None if none."""
        idle = [not worker.leases for worker in self.present() if worker.version is not None and not worker.failing]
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
