"""Working out from a run's summary why it is not learning, or is slower than it could be. Every view shares this."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from russet.queues.summary import REWARD_REACHED, Summary
from russet.queues.verdicts import MEANINGS, Verdict

Kind = Literal[
    "no_workers", "worker_trouble", "run_at_fault", "drops", "cut_off", "too_hard", "too_easy", "mismatch",
    "too_few_workers", "narrow_window", "too_many_workers",
]  # fmt: skip
KINDS: tuple[Kind, ...] = get_args(Kind)

MIN_GROUPS = 16
MIN_SECONDS = 60.0
"""The least evidence, in recent groups and in recent time, on which a finding is made."""
FLAT_SHARE = 0.9
DROP_SHARE = 0.25
"""The shares of recent groups, flat and dropped, from which each is a finding."""
MAX_MISMATCH = 0.15
"""How far workers may differ from the trainer, in nats a token at equal weights. bfloat16 gives a few hundredths."""


@dataclass(frozen=True)
class Finding:
    """One thing that is holding a run back: its cause as a clause, and its cure as a sentence with no full stop."""

    kind: Kind
    cause: str
    cure: str

    def __str__(self) -> str:
        return f"{self.cause[0].upper()}{self.cause[1:]}. {self.cure}."


def diagnose(summary: Summary) -> list[Finding]:
    """Return what is holding the run back, with the most pressing finding first. A healthy run has none."""
    return [*_worker_findings(summary), *_group_findings(summary), *_balance_findings(summary)]


def explain_stall(summary: Summary) -> str:
    """Return why the trainer is getting no usable groups, and the cure, as text to go inside a longer message."""
    findings = list(_worker_findings(summary))
    if not findings:
        findings = [finding for finding in _group_findings(summary) if finding.kind != "mismatch"]
    if findings:
        return ". Also, ".join(f"{finding.cause}. {finding.cure}" for finding in findings)
    return "the workers have finished too few groups. Raise train.max_idle, or lower rollout.max_new_tokens"


def _worker_findings(summary: Summary) -> Iterator[Finding]:
    """Yield a finding if the trainer is waiting on workers, and there are none or all of them have a problem."""
    if summary.state != "running" or summary.activity not in ("waiting for groups", "evaluating"):
        return
    present = [worker for worker in summary.workers if worker.present]
    troubled = [worker for worker in present or summary.workers if worker.problem]
    if troubled and len(troubled) >= len(present):
        cause = f"worker {troubled[0].id} cannot work: {(troubled[0].problem or '').rstrip('.')}"
        yield Finding("worker_trouble", cause, "Its log has more")
    elif not present and summary.prompts.waiting:
        yield Finding("no_workers", "there are no workers", "Start `rq worker` with the variables in worker.env")


def _group_findings(summary: Summary) -> Iterator[Finding]:
    """Yield findings about recent groups: failed verification, drops, flat rewards, truncation and mismatch."""
    recent = summary.recent
    prompts = summary.prompts
    drops = sum(recent.dropped.values())
    returned = drops + recent.groups
    # A run that used up its prompts and trained on none needs explaining, however few groups it had.
    enough = MIN_GROUPS if prompts.trained or prompts.waiting or prompts.in_flight else 1
    if recent.blamed:
        cause = f"most workers fail verification, so the run may be at fault and nobody is quarantined: {recent.blamed}"
        yield Finding("run_at_fault", cause, "Run `russet doctor` on the trainer's machine, or revoke their invites")
    if returned >= enough and drops >= DROP_SHARE * returned:
        reason = max(recent.dropped, key=recent.dropped.__getitem__)
        cause = f"{drops} of the last {returned} groups were dropped, most as {reason}"
        yield Finding("drops", cause, MEANINGS[Verdict(reason)].rstrip("."))
    # Flat groups are expected of a run that has finished by reaching its target.
    solved = (summary.reason or "").startswith(REWARD_REACHED)
    if not solved and recent.groups >= enough and recent.flat >= FLAT_SHARE * recent.groups:
        seen = f"{recent.flat} of the last {recent.groups} groups were flat, at a reward of {recent.flat_reward:.2f}"
        if recent.flat_reward >= 0.5:
            cure = "Point data.path at harder prompts, or use train.target_reward to stop sooner"
            yield Finding("too_easy", f"the task is solved or too easy: {seen}", cure)
        else:
            cure = "Point data.path at easier prompts, raise rollout.group_size, or set env.shaping"
            yield Finding("too_hard", f"the task is too hard: {seen}", cure)
    if recent.groups >= enough and recent.cut_off > 0.5:
        cause = f"{recent.cut_off:.0%} of recent samples were cut at the length limit and earned nothing"
        yield Finding("cut_off", cause, "If they need more room, raise rollout.max_new_tokens")
    if recent.mismatch is not None and recent.mismatch > MAX_MISMATCH:
        cause = f"the engines disagree with the trainer by {recent.mismatch:.2f} nats a token at the same weights"
        yield Finding(
            "mismatch", cause, "Match the workers' library versions to the trainer's, or change RUSSET_ENGINE"
        )


def _balance_findings(summary: Summary) -> Iterator[Finding]:
    """Yield a finding if the trainer mostly waits for the workers, or they are mostly idle, or both."""
    recent = summary.recent
    if recent.seconds < MIN_SECONDS:
        return
    waits = f"the trainer waits {recent.trainer_waiting:.0%} of the time"
    idle = f"workers are idle {recent.workers_idle:.0%} of the time"
    if recent.trainer_waiting > 0.5 and recent.workers_idle > 0.5:
        yield Finding("narrow_window", f"{waits} and {idle}", "Raise train.max_staleness or train.groups_per_step")
    elif recent.trainer_waiting > 0.5:
        yield Finding("too_few_workers", f"there are too few workers: {waits}", "Start more, or raise RUSSET_GROUPS")
    elif recent.workers_idle > 0.5 and sum(worker.groups > 0 for worker in summary.workers) > 1:
        cure = "Raise train.groups_per_step or train.max_staleness, or let some go"
        yield Finding("too_many_workers", f"there are too many workers: {idle}", cure)
