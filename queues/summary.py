"""The schema of a run's summary, as kept in summary.json and in Redis, and of a line of metrics.jsonl."""

import math
from collections import defaultdict
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field

from russet.queues.keys import OPERATOR, credential_of
from russet.queues.messages import Message, State
from russet.queues.verdicts import DROPS
from russet.queues.words import CONTROL, Words, words_for

Activity = Literal["starting", "waiting for groups", "training", "evaluating", "checkpointing", "exporting", "ended"]
HIGHEST_MAX_STALENESS = 1000
"""The most that `train.max_staleness` accepts."""
PHASES = ("training", "waiting", "idle", "evaluating", "checkpointing", "other")
"""What the trainer's time is counted under. Without a batch it is `waiting` if there are prompts, and else `idle`."""
REWARD_REACHED = "its reward reached train.target_reward"
"""How `Summary.reason` begins for a run that has learnt its task."""
SUSPENDED = "it is paused by `rq suspend`, until `rq resume`"
"""The `problem` of each worker while rq's workers are suspended."""
Figure = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]
"""A measurement that can overflow. JSON has null for NaN and infinity, which must not make a summary unreadable."""
Fate = Literal["trained", "flat", "stale", "withdrawn", "dropped"]
"""What became of sampled tokens. `dropped` covers faulty and superseded groups, and those of lost workers."""
TaskState = Literal["training", "flat", "out of prompts", "untrained"]
"""Batches wait only for a task that is `training`. An `untrained` one has no weight."""
FLAT_STREAK = 128
"""A task in a mix is `flat` once this many of its groups in a row have been."""


class PromptCounts(BaseModel):
    """How many prompts were enqueued, and how many of them are in each state. The states add up to `enqueued`."""

    enqueued: int = 0
    waiting: int = 0
    in_flight: int = 0
    trained: int = 0
    flat: int = 0
    failed: int = 0


class TaskSummary(BaseModel):
    """Where one of a mixed run's tasks stands."""

    weight: float
    state: TaskState
    prompts: PromptCounts


class WorkerSummary(BaseModel):
    """One worker's totals over the run, and its state at its last heartbeat."""

    id: str
    name: str
    engine: str = ""
    groups: int = 0
    """Groups returned for training prompts, whatever their receipts."""
    tokens: int = 0
    """Tokens sampled, evaluation included."""
    receipts: dict[str, int] = Field(default_factory=dict)
    """How many of its groups got each verdict."""
    withdrawn: int = 0
    """Leases that the trainer took back from it."""
    details: dict[str, str] = Field(default_factory=dict)
    """The last reason given for each kind of drop, and for a withdrawal."""
    present: bool = False
    leases: int = 0
    version: int | None = None
    problem: str | None = None
    host: str = ""
    pid: int = 0
    memory: int | None = None
    update_delay: float | None = None
    """Seconds between its version being published and the worker reporting that it had loaded it."""
    seen_at: float = 0.0
    """When it was last present, in Unix time."""
    tokens_by_fate: dict[Fate, int] = Field(default_factory=dict)
    """The tokens that it sampled for training prompts, by what became of them."""
    seconds_per_group: float | None = None
    """Its recent time from a lease to its record, for a group of average length."""
    needs_staleness: int | None = None
    """While it is too slow to be given prompts, the `train.max_staleness` that would admit it."""


class Standing(BaseModel):
    """The audit record of one invite, or of one of the operator's workers."""

    name: str
    verified: int = 0
    """Audits passed."""
    conclusive: int = 0
    """Those of the passed audits that could judge the log-probabilities."""
    failed: int = 0
    streak: int = 0
    """Conclusive passes since the last failure."""
    strikes: int = 0
    """Failures that count towards a quarantine. A long enough streak clears them."""
    last_failure: str | None = None
    quarantined: bool = False


class Account(Message):
    """The part of a run's summary that one credential may read: its own workers, and their audit records."""

    workers: list[WorkerSummary] = Field(default_factory=list)
    standings: list[Standing] = Field(default_factory=list)
    workload: str = "text"


class TaskScore(BaseModel):
    """One task's part of an evaluation."""

    score: Figure
    prompts: int


class Score(BaseModel):
    """The result of one evaluation on the held-out prompts."""

    step: int
    version: int
    score: Figure
    prompts: int
    partial: bool = False
    """Fewer prompts came back than were asked for."""
    tasks: dict[str, TaskScore] = {}
    """In a run that mixes tasks, each one's own. `score` is then their mean, by the tasks' weights."""


class StoredVersion(BaseModel):
    """One anchor or delta that the store holds, and its size."""

    version: int
    kind: Literal["anchor", "delta"]
    bytes: int


class Work(BaseModel):
    """Totals of the work done over all terms. Unlike `PromptCounts`, a resume does not roll them back."""

    trained: int = 0
    flat: int = 0
    withdrawn: int = 0
    skipped_steps: int = 0
    tokens: int = 0
    seconds: dict[str, float] = Field(default_factory=dict)
    tokens_by_length: dict[str, dict[Fate, int]] = Field(default_factory=dict)
    """Tokens sampled for training prompts, by fate. The key is their group's mean sample length, rounded up to a
    power of two. An unfinished group counts at the length that it had reached."""


class Staleness(BaseModel):
    """The most steps old that a group may be when it is trained on, and why."""

    bound: int
    adaptive: bool
    """Whether it follows the measured drift, as it does when `train.max_staleness` is unset."""
    reason: str
    drift: float | None = None
    """The mean squared log importance weight of the oldest recent samples."""


class Trend(BaseModel):
    """A straight line fitted to the reward of this term's steps, and the size of those steps."""

    steps: int
    reward: float
    """The mean."""
    rise: float
    """Of the line, from the first step to the last."""
    rise_error: float
    kl: float | None = None
    """The mean KL by which an update moved the policy, if that was measured."""
    learning_rate: float
    """The highest."""


class RecipeFacts(BaseModel):
    """What the diagnosis must know of the recipe, to give only advice that applies to it."""

    has_target_reward: bool = False
    can_add_shaping: bool = False
    """Whether its environment takes `env.shaping`, and that is not set."""
    max_learning_rate: float | None = None
    epochs_keys: list[str] = Field(default_factory=lambda: ["data.epochs"])
    """The keys that give it more passes over its own prompts. Empty if all its prompts are enqueued."""


class Recent(BaseModel):
    """Statistics of the last few dozen groups and the last few minutes, from which `russet status` diagnoses a run."""

    groups: int = 0
    """Groups accepted, whether flat or not."""
    flat: int = 0
    flat_reward: float = 0.0
    """The mean reward of the flat groups."""
    cut_off: float = 0.0
    """Share of samples that were cut at the limit and earned nothing."""
    dropped: dict[str, int] = Field(default_factory=dict)
    mismatch: float | None = None
    """The latest step's `fresh_mismatch`, among the steps that had one."""
    blamed: str | None = None
    """The reason for the last failed audit. Set only while most workers fail, which points at the run itself."""
    seconds: float = 0.0
    """The length of time over which `trainer_waiting` and `workers_idle` were measured."""
    trainer_waiting: float = 0.0
    """The share of that time in which the trainer waited for groups."""
    workers_idle: float = 0.0
    """The mean share of the workers that had no work."""
    trainer_holding: float = 0.0
    """The share of that time in which the trainer had a full batch, and held it for slower groups."""
    tool_calls: float = 0.0
    tool_errors: float = 0.0
    """Those of the calls whose result was an error."""
    trend: Trend | None = None
    quiet_seconds: float = 0.0
    """This term's total of the stretches, each of some seconds or more, in which no worker made progress."""


class TaskMetrics(BaseModel):
    """One task's part of a step. Each field is as in `StepMetrics`."""

    groups: int
    reward: float
    flat_share: float
    outcomes: dict[str, float]
    rewards: dict[str, float]
    length: float
    truncated: float


class StepMetrics(BaseModel):
    """One line of metrics.jsonl."""

    step: int
    version: int
    reward: float
    """Mean over every group accepted since the step before, flat ones included."""
    flat_share: float
    outcomes: dict[str, float]
    rewards: dict[str, float] = {}
    """The mean of each part of the reward, by name and before any weights."""
    groups: int
    tokens: int
    length: float
    truncated: float
    staleness: float
    """The mean age, in steps, of the weights that the groups were sampled from."""
    loss: Figure
    grad_norm: Figure
    entropy: Figure
    """Minus the workers' mean log-probability of the sampled tokens."""
    masked_share: Figure
    """The share of tokens that the loss masked."""
    mismatch: Figure
    """The mean distance between the workers' log-probabilities and the trainer's."""
    fresh_mismatch: float | None = None
    """The mismatch over groups that were sampled from the very weights that the step began with."""
    learning_rate: float = 0.0
    kl: float | None = None
    """The KL by which the whole update moved the policy, before the KL budget scaled it down."""
    step_share: float = 1.0
    """The share of the update that the KL budget kept."""
    kl_to_start: float | None = None
    """With a KL penalty, the mean KL to the starting model."""
    tokens_per_second: float = 0.0
    seconds: dict[str, float]
    prompt_ids: list[int]
    tasks: dict[str, TaskMetrics] = {}
    """In a run that mixes tasks, each one that had a group since the step before, flat or not."""


def admitting_settings(needs_staleness: int) -> str:
    """Word the recipe settings that admit a worker which needs this staleness bound."""
    if needs_staleness <= HIGHEST_MAX_STALENESS:
        return f"train.max_staleness={needs_staleness}"
    times = -(-needs_staleness // HIGHEST_MAX_STALENESS)
    return f"train.max_staleness={HIGHEST_MAX_STALENESS} with a train.groups_per_step {times} times as large"


class Summary(Message):
    """A run's whole public state: its progress, workers and scores. The status, report and metrics come from it."""

    run: str
    term: int = 0
    updated_at: str = ""
    steps: int = 0
    version: int = 0
    state: State = "running"
    reason: str | None = None
    prompts: PromptCounts = Field(default_factory=PromptCounts)
    dropped: dict[str, int] = Field(default_factory=lambda: {verdict.value: 0 for verdict in DROPS})
    workers: list[WorkerSummary] = Field(default_factory=list)
    eval: list[Score] = Field(default_factory=list)
    best: Score | None = None
    """The best held-out score, whose version the store keeps. It may be of steps that a resume has since undone."""
    versions: list[StoredVersion] = Field(default_factory=list)
    target_steps: int = 0
    activity: Activity = "starting"
    work: Work = Field(default_factory=Work)
    recent: Recent = Field(default_factory=Recent)
    last_step: StepMetrics | None = None
    invites: list[str] = Field(default_factory=list)
    standings: list[Standing] = Field(default_factory=list)
    metrics_url: str | None = None
    staleness: Staleness | None = None
    awaited: list[str] = Field(default_factory=list)
    """The workers for whose groups the trainer is holding a full batch."""
    evaluations_running: int = 0
    recipe: RecipeFacts = Field(default_factory=RecipeFacts)
    workload: str = "text"
    tasks: dict[str, TaskSummary] = Field(default_factory=dict)
    """Empty unless the run mixes tasks."""

    @property
    def is_control(self) -> bool:
        """Whether the run trains on a Gymnasium task. Its groups are then segments, and none is ever flat."""
        return self.workload == CONTROL

    @property
    def words(self) -> Words:
        """What this run's workload calls the things that are counted here."""
        return words_for(self.workload)

    def without_trainer(self) -> "Summary":
        """Return the summary to show when no trainer is alive: a running run is interrupted, and its workers absent."""
        if self.state != "running":
            return self
        return self.model_copy(
            update={
                "state": "interrupted",
                "reason": "the trainer died. Run the same `russet train` command to resume",
                "workers": [worker.model_copy(update={"present": False}) for worker in self.workers],
            }
        )


def accounts_by_credential(summary: Summary) -> dict[str, Account]:
    """Split a summary's workers and audit records into one `Account` for each credential that has had a worker."""
    found: dict[str, Account] = defaultdict(lambda: Account(workload=summary.workload))
    for worker in summary.workers:
        found[credential_of(worker.id)].workers.append(worker)
    for standing in summary.standings:
        found[standing.name if standing.name in found else OPERATOR].standings.append(standing)
    return dict(found)
