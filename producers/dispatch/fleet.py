"""The workers of a run: what each holds now, and what each has done."""

import math
from collections import Counter
from dataclasses import dataclass, field

from russet.producers.dispatch.prompt_queue import PendingPrompt
from russet.queues.keys import OPERATOR, credential_of
from russet.queues.messages import Heartbeat, Receipt
from russet.queues.summary import Summary, WorkerSummary
from russet.queues.verdicts import Verdict

KEPT_DEPARTED = 1000
KEPT_VERSIONS = 1000
WORKERS_PER_INVITE = 32
INVITED_ALLOWANCE = 8.0
"""So that a stranger cannot take the whole window before returning anything."""


@dataclass
class Lease:
    id: int
    ticket: PendingPrompt
    samples: int
    issued: float
    floor: int
    """The version that its worker held then."""
    job: int = 0
    version: int | None = None
    """What decoding began with, once a heartbeat has said."""


@dataclass(eq=False)
class Member:
    totals: WorkerSummary
    heartbeat: Heartbeat | None = None
    present: bool = False
    stalled: bool = False
    heard: float = -math.inf
    pulsed: float = -math.inf
    leases: dict[int, Lease] = field(default_factory=dict)
    withdrawn: dict[int, str] = field(default_factory=dict)
    """Withdrawals that it has yet to be told of."""
    refusal: str | None = None
    """A refusal that it has yet to be told of."""
    allowance: float = math.inf
    """Training leases that it may hold: halved when its work is wasted, and regained slowly."""
    pace: float | None = None
    """Recent seconds from a lease to its record."""
    in_time: int | None = None
    """The version that began its last group to come before it was too old."""

    def __post_init__(self) -> None:
        if credential_of(self.id) != OPERATOR:
            self.allowance = INVITED_ALLOWANCE

    @property
    def id(self) -> str:
        return self.totals.id

    @property
    def version(self) -> int | None:
        return self.heartbeat.version if self.heartbeat else None

    @property
    def free(self) -> int:
        slots = self.heartbeat.slots if self.heartbeat else 0
        return slots - sum(lease.samples for lease in self.leases.values())

    def slow_down(self) -> None:
        self.allowance = max(1.0, min(self.allowance, len(self.leases) + 1) / 2)

    def delivered(self, seconds: float) -> None:
        self.allowance += 1 / self.allowance
        self.pace = seconds if self.pace is None else 0.8 * self.pace + 0.2 * seconds

    def summary(self, time_of_day: float) -> WorkerSummary:
        if self.present:
            self.totals.seen_at = round(time_of_day)
        live = {"present": self.present, "leases": len(self.leases), "receipts": dict(self.totals.receipts)}
        live["details"] = dict(self.totals.details)
        if beat := self.heartbeat:
            live |= beat.model_dump(include={"name", "engine", "version", "problem", "host", "pid", "memory"})
            live |= {"problem": "its decoding has stalled"} if self.stalled else {}
        return self.totals.model_copy(update=live)


class Fleet:
    """Its counters carry on from the last summary: they count work done, and never roll back."""

    def __init__(self, earlier: Summary) -> None:
        self.members = {worker.id: Member(worker.model_copy(deep=True)) for worker in earlier.workers}
        self.dropped: Counter[str] = Counter(earlier.dropped)
        self.work = earlier.work.model_copy()
        self.receipts: list[tuple[str, Receipt]] = []
        """Not yet sent."""
        self.published: dict[int, float] = {}
        """When each recent version became the head."""

    def note_version(self, version: int, now: float) -> None:
        self.published.setdefault(version, now)
        self.published.pop(version - KEPT_VERSIONS, None)

    def idle_share(self) -> float | None:
        """Of the workers that hold weights. None if there are none."""
        idle = [not member.leases for member in self.present() if member.version is not None]
        return sum(idle) / len(idle) if idle else None

    def present(self) -> list[Member]:
        return [member for member in self.members.values() if member.present]

    def member(self, heartbeat: Heartbeat) -> Member | None:
        """None for one worker too many under an invite."""
        if heartbeat.worker not in self.members:
            if (credential := credential_of(heartbeat.worker)) != OPERATOR:
                siblings = [each for each in self.members.values() if credential_of(each.id) == credential]
                if len(siblings) >= WORKERS_PER_INVITE:
                    if (oldest := min(siblings, key=lambda each: (each.present, each.heard))).present:
                        return None
                    del self.members[oldest.id]
            departed = sorted((each for each in self.members.values() if not each.present), key=lambda each: each.heard)
            for forgotten in departed[:-KEPT_DEPARTED]:
                del self.members[forgotten.id]
            self.members[heartbeat.worker] = Member(WorkerSummary(id=heartbeat.worker, name=heartbeat.name))
        return self.members[heartbeat.worker]

    def issue(self, worker: str, receipt: Receipt) -> None:
        self.receipts.append((worker, receipt))
        if receipt.verdict == Verdict.TRAINED:
            self.work.trained += 1
        elif receipt.verdict == Verdict.FLAT:
            self.work.flat += 1
        else:
            self.dropped[receipt.verdict.value] += 1
        if member := self.members.get(worker):
            member.totals.groups += 1
            if receipt.detail:
                member.totals.details[receipt.verdict.value] = receipt.detail[:300]
            member.totals.receipts[receipt.verdict.value] = member.totals.receipts.get(receipt.verdict, 0) + 1
