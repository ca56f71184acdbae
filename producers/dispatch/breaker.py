"""A circuit breaker for environment failures, which decides whether a prompt, a worker or the environment is to blame.

A prompt whose group failed in the environment is held, and loses an attempt only once something shows that other
prompts work: its worker's next good group, or a *dry run*, in which the trainer plays the environment itself.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from russet.producers.config import QueueSection
from russet.producers.dispatch.fleet import Fleet, Lease, WorkerState
from russet.producers.dispatch.leases import Leases
from russet.producers.dispatch.ledger import Ledger
from russet.producers.dispatch.prompt_queue import PendingPrompt
from russet.queues.keys import OPERATOR, credential_of
from russet.queues.messages import Task
from russet.queues.records import Group
from russet.queues.tasks import ONLY_TASK

LONG_STREAK = 8
"""Failures in a row, of prompts that had never failed, that are too many to be chance."""
MIN_PROMPTS = 3
"""The fewest prompts on which the environment must fail for the run to end."""
MAX_PROMPTS = 32
"""The most prompts that one dry run tries, in search of one that works."""
GRACE_SECONDS = 3.0
"""How long a streak lasts before its first dry run, so that a good group that is on its way can end it."""
IDLE_SECONDS = 1.0
"""A worker that has had no lease for this long after a failure will bring no more evidence."""
MAX_REST = 30.0
"""A tripped worker gets one prompt at a time, and rests between them for a quarter of its streak's age, up to this."""
MAX_LOGGED_KINDS = 20
ALWAYS_BUGS = ("NameError", "UnboundLocalError", "ImportError", "ModuleNotFoundError", "SyntaxError")
"""Errors that waiting cannot cure, even in code that has worked before."""
MACHINES_OWN = re.compile(
    r"(Import|ModuleNotFound|FileNotFound|Permission|OS)Error: |KeyError: '[A-Z][A-Z\d_]{3,}'|API_KEY"
)
"""Errors for a package, file or variable that one machine lacks. The trainer may lack it too, where workers do not."""

BROKEN = "the environment fails every time, on the trainer too: {error}. Correct it, and run the same command to resume"
DOWN = "the environment fails every time, on the trainer too, so the run is waiting for it: {error}"
WORKER_AT_FAULT = "the environment fails every time there, but not in that way on the trainer: {error}"


@dataclass(frozen=True)
class Failure:
    """How the environment failed in a dry run."""

    error: str
    """In the words that a worker's record would have."""
    outage: bool = False
    """Whether it looks like a server's outage."""
    on_any_reply: bool = True
    """False if some of the replies that were tried did get a reward."""
    conclusive: bool = True
    """False if made-up replies may be the cause, as they are of a parser's error."""


@dataclass(frozen=True)
class DryRun:
    """Asks the trainer to play the environment on two lists of tasks. Each list fails only if all of its tasks do."""

    key: tuple[str, str]
    controls: list[Task]
    """Tasks that ought to work."""
    good: Group | None
    """If the environment has worked, a group that it graded. The one control is then its task."""
    suspects: list[Task]
    """Tasks that the worker failed."""
    leftovers: bool = False
    """Whether the controls are the last few prompts of a task that has worked, so that all of them may be bad."""


@dataclass(eq=False)
class _Streak:
    """One worker's failures in one of the run's tasks, since its last good group."""

    worker: WorkerState
    task: str
    began_at: float
    allowance: float
    """The worker's, before its first failure."""
    error: str = ""
    failed_at: float = 0.0
    held: list[tuple[Lease, str]] = field(default_factory=list)
    """The failed leases whose prompts await a verdict, each with its reason."""
    latest: list[Task] = field(default_factory=list)
    """The tasks of the last few failures."""
    first_failures: int = 0
    tripped: str | None = None
    """Why its failures cost no attempts, once they do not."""
    tried_at: float | None = None
    """When its last dry run began."""

    @property
    def is_long(self) -> bool:
        return self.first_failures >= LONG_STREAK


def error_kind(error: str) -> str:
    """Return what two reports of the same fault have in common: the exception's class, or else their first words."""
    named = re.search(r"\b([A-Z]\w+): ", error)
    return named[1] if named else " ".join(error.split()[:2])


class Breaker:
    """Holds the prompts that failed in the environment until it knows whom to blame. It does no I/O.

    If the environment or a worker is at fault, that worker is *tripped*: its failures cost no attempts, and it gets
    one prompt of that task now and then until one succeeds. `broken` is set if waiting cannot help.
    """

    def __init__(
        self,
        config: QueueSection,
        group_size: int,
        ledger: Ledger,
        fleet: Fleet,
        leases: Leases,
        warn: Callable[[str], None],
    ) -> None:
        self.enabled = False
        """Set by whoever serves its dry runs. Without them, every failure costs an attempt at once."""
        self.broken: str | None = None
        """Why the run must end."""
        self._warn = warn
        self._config = config
        self._group_size = group_size
        self._ledger = ledger
        tasks = list(ledger.task_summaries()) or [ONLY_TASK]
        self._enqueued_before = {task: ledger.task_counts(task).enqueued for task in tasks}
        self._fleet = fleet
        self._leases = leases
        self._streaks: dict[tuple[str, str], _Streak] = {}
        """By worker and task."""
        self._good: dict[str, tuple[Task, Group]] = {}
        """For each task, its latest good training group."""
        self._proven: set[tuple[str, str]] = set()
        """The workers and tasks that have had one."""
        self._answered: set[str] = set()
        """The tasks of which a held-out answer has been graded."""
        self._logged_kinds: set[str] = set()
        self._trying: _Streak | None = None

    def on_failure(self, worker: WorkerState, lease: Lease, verdict: str, error: str, now: float) -> None:
        """Take the prompt of a lease that failed in the environment. Call it before the worker's allowance is cut."""
        prompt = lease.prompt
        key = (worker.id, prompt.task)
        streak = self._streaks.setdefault(key, _Streak(worker, prompt.task, now, worker.allowance))
        if streak.tripped and error_kind(error) != error_kind(streak.error):
            streak.tried_at = streak.began_at  # The end of an outage may have bared a bug.
        streak.error = "".join(each if each.isprintable() else " " for each in error)
        streak.failed_at = now
        streak.latest = [*streak.latest[1 - MIN_PROMPTS :], lease.task]
        streak.first_failures += not prompt.attempts
        streak.held.append((lease, f"{verdict}: {error}"))
        if not prompt.evaluation:
            self._ledger.excuse(prompt)
        if (kind := error_kind(streak.error)) not in self._logged_kinds and len(self._logged_kinds) < MAX_LOGGED_KINDS:
            self._logged_kinds.add(kind)
            self._warn(f"The environment failed on worker {worker.id}: {streak.error}.")
        if streak.tripped:
            self._trip(streak, streak.tripped, now)
        elif streak.is_long:
            worker.resting_until[prompt.task] = now + IDLE_SECONDS

    def on_success(self, worker: WorkerState, lease: Lease, group: Group, now: float) -> None:
        """End a worker's streak, since it has returned a valid group. The prompts of a short one are to blame."""
        key = (worker.id, task := lease.prompt.task)
        if lease.prompt.evaluation:
            self._answered.add(task)
        else:
            self._good[task] = (lease.task, group)
            self._proven.add(key)
        worker.resting_until.pop(task, None)
        if not (streak := self._streaks.get(key)):
            return
        training = [each.prompt for each, _ in streak.held if not each.prompt.evaluation]
        if training and task not in self._good:  # Held-out rows may have columns that the training rows lack.
            streak.first_failures = sum(not prompt.attempts for prompt in training)
            return
        if streak.tripped:
            self._warn(f"The environment works again on worker {worker.id}.")
        if streak.is_long:
            self._release(streak, now)
        self._blame_prompts(key, now)

    def release_all(self) -> None:
        """Return every held training prompt to the queue at no cost, since training has ended."""
        for streak in self._streaks.values():
            for lease, _ in streak.held:
                if not lease.prompt.evaluation:
                    self._ledger.give_back(lease.prompt)
            streak.held = [each for each in streak.held if each[0].prompt.evaluation]

    def next_dry_run(self, now: float) -> DryRun | None:
        """Return a dry run that is due, if any. Pass its outcome to `on_dry_run` before asking for another."""
        due = [(key, streak) for key, streak in self._streaks.items() if self._is_due(key, streak, now)]
        if not due:
            return None
        key, streak = min(due, key=lambda each: each[1].tried_at or 0.0)
        streak.tried_at = now
        self._trying = streak
        suspects = streak.latest if self._may_be_at_fault(key, streak) else []
        if key[1] not in self._good:
            return DryRun(key, self._likely_tasks(key[1], streak), None, suspects, self._are_leftovers(streak))
        task, group = self._good[key[1]]
        # At the present step, which a reward may depend on.
        return DryRun(key, [task.model_copy(update={"step": streak.latest[-1].step})], group, suspects)

    def on_dry_run(self, asked: DryRun, controls: Failure | None, suspects: Failure | None, now: float) -> None:
        """Blame the environment, the worker or the prompts, from how a dry run's two lists failed."""
        streak = self._streaks.get(asked.key)
        is_outdated = not asked.good and asked.key[1] in self._good
        if streak is None or streak is not self._trying or is_outdated:
            return
        is_ripe = streak.is_long or streak.tripped or _is_idle(streak, now)
        kind = error_kind(streak.error)
        controls, suspects = (
            each if each and error_kind(each.error) == kind else None for each in (controls, suspects)
        )
        if controls and controls.outage:
            self._trip(streak, DOWN, now)
        elif controls and controls.on_any_reply and asked.good and (controls.conclusive or is_ripe):
            self._trip(streak, DOWN, now)
            if controls.conclusive and kind in ALWAYS_BUGS and credential_of(asked.good.worker) == OPERATOR:
                self._end_run(asked.key[1], streak, controls)
        elif controls and self._has_never_worked(asked, streak) and _is_enough(controls, streak, now):
            self._trip(streak, DOWN, now)
            # A lender could claim the error that a fragile grader gives for the trainer's made-up replies.
            if controls.on_any_reply or credential_of(streak.worker.id) == OPERATOR:
                self._end_run(asked.key[1], streak, controls)
        elif not is_ripe:
            return
        elif asked.suspects and not suspects and streak.tripped != DOWN:
            self._trip(streak, WORKER_AT_FAULT, now)
        else:
            self._blame_prompts(asked.key, now)

    def _has_never_worked(self, asked: DryRun, streak: _Streak) -> bool:
        """Whether no prompt like a streak's has been graded, and its dry run tried enough others."""
        is_answered = asked.key[1] in self._answered and all(task.evaluation for task in streak.latest)
        return not (asked.good or is_answered or asked.leftovers) and len(asked.controls) >= MIN_PROMPTS

    def _are_leftovers(self, streak: _Streak) -> bool:
        """Whether a task has worked in an earlier term, which left so few prompts that all of them may be bad."""
        is_no_prompts_fault = error_kind(streak.error) in ALWAYS_BUGS or MACHINES_OWN.search(streak.error)
        counts = self._ledger.task_counts(streak.task)
        if is_no_prompts_fault or counts.enqueued != self._enqueued_before[streak.task]:
            return False
        return counts.trained + counts.flat > 0 and counts.waiting + counts.in_flight <= MAX_PROMPTS

    def _end_run(self, task: str, streak: _Streak, failure: Failure) -> None:
        """Call the environment broken, unless that is in doubt and a worker that has not failed may yet disprove it."""
        in_doubt = MACHINES_OWN.search(failure.error) or not (failure.conclusive or streak.is_long)
        untried = (worker for worker in self._fleet.present() if (worker.id, task) not in self._streaks)
        if not (in_doubt and any(self._may_yet_deliver(worker, task) for worker in untried)):
            self.broken = BROKEN.format(error=failure.error)

    def _may_yet_deliver(self, worker: WorkerState, task: str) -> bool:
        """Whether a worker has a prompt of this task in hand, or has returned a good group of it."""
        return (worker.id, task) in self._proven or any(each.prompt.task == task for each in worker.leases.values())

    def _is_due(self, key: tuple[str, str], streak: _Streak, now: float) -> bool:
        """Whether a streak needs a dry run now."""
        age = now - streak.began_at
        if streak.tripped:
            assert streak.tried_at is not None
            return streak.failed_at > streak.tried_at and now - streak.tried_at > age / 2
        has_worked = key[1] in self._good
        if not streak.held or (age < GRACE_SECONDS and not has_worked):
            return False
        # Where groups take minutes, an outage is over before any worker's streak is long.
        is_first = streak.tried_at is None and age >= GRACE_SECONDS
        return is_first or streak.is_long or _is_idle(streak, now)

    def _may_be_at_fault(self, key: tuple[str, str], streak: _Streak) -> bool:
        """Whether a worker has failed enough, or shown so little, that it may be what is broken."""
        return streak.is_long or (streak.first_failures > 0 and key not in self._proven)

    def _likely_tasks(self, name: str, streak: _Streak) -> list[Task]:
        """List tasks from all over the prompts at hand: training prompts if there are any, and else held-out ones."""
        at_hand = [*self._ledger.leased.values(), *self._ledger.queue]
        prompts: list[PendingPrompt] = [prompt for prompt in at_hand if prompt.task == name]
        prompts = prompts or [lease.prompt for lease, _ in streak.held]
        # Every few in a row span the whole list, since a dry run may have time for only those.
        order = sorted(range(len(prompts)), key=lambda index: index * 0.618 % 1)[:MAX_PROMPTS]
        like = streak.latest[-1]
        fields = {"lease": like.lease, "samples": self._group_size, "seed": like.seed, "step": like.step}
        return [Task(prompt=prompts[index].row, **fields, **prompts[index].payload) for index in order] or streak.latest

    def _trip(self, streak: _Streak, reason: str, now: float) -> None:
        """Release a streak's prompts, and have its worker rest from that task. It goes on with any others."""
        worker = streak.worker
        failing = worker.failing[streak.task] = reason.format(error=streak.error)
        if reason != streak.tripped:
            streak.tripped = reason
            worker.notice = failing
            worker.allowance = max(worker.allowance, streak.allowance)
            self._warn(f"Worker {worker.id}: {failing}. That costs no prompt an attempt.")
        worker.resting_until[streak.task] = now + min(MAX_REST, max(1.0, (now - streak.began_at) / 4))
        self._release(streak, now)

    def _release(self, streak: _Streak, now: float) -> None:
        """Return a streak's prompts to the queue, at no cost but a wait."""
        for lease, _ in self._take_held(streak):
            lease.prompt.not_before = now + self._config.backoff
            self._leases.ledger_for(lease.prompt).give_back(lease.prompt)

    def _blame_prompts(self, key: tuple[str, str], now: float) -> None:
        """End a streak, give its worker all its work back, and cost each of its prompts an attempt."""
        streak = self._streaks.pop(key)
        worker = streak.worker
        worker.allowance = max(worker.allowance, streak.allowance)
        if streak.tripped:
            del worker.failing[streak.task]
            worker.resting_until.pop(streak.task, None)
        for lease, reason in self._take_held(streak):
            if lease.stuck and lease.prompt.evaluation:  # The run's end would wait for each further timeout.
                lease.prompt.attempts = self._config.max_attempts
            self._leases.charge_attempt(lease.prompt, reason, now)

    def _take_held(self, streak: _Streak) -> list[tuple[Lease, str]]:
        """Remove and return a streak's held leases, but for those of evaluations that are over."""
        held, streak.held = streak.held, []
        evaluations = self._leases.evaluations
        return [
            (lease, reason)
            for lease, reason in held
            if (version := lease.prompt.evaluated_at) is None
            or (version in evaluations and evaluations[version].leased.get(lease.prompt.id) is lease.prompt)
        ]


def _is_enough(failure: Failure, streak: _Streak, now: float) -> bool:
    """Whether a dry run's failure and a worker's streak together show that the environment never works."""
    return streak.is_long or (failure.on_any_reply and (failure.conclusive or _is_idle(streak, now)))


def _is_idle(streak: _Streak, now: float) -> bool:
    """Whether a streak's worker has nothing in hand whose outcome could settle it."""
    return not streak.worker.active_leases and now - streak.failed_at >= IDLE_SECONDS
