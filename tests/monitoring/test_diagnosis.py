"""Each finding is raised by its evidence, and names a cure."""

import pytest

from russet.monitoring.diagnosis import diagnose
from russet.monitoring.findings import KINDS
from russet.monitoring.report import render_report
from russet.monitoring.status import status_view
from russet.producers.dispatch.recent import RecentStats
from russet.queues.summary import REWARD_REACHED, PromptCounts, Recent, Summary, WorkerSummary
from russet.queues.verdicts import Verdict
from tests.support.fates import ADAPTIVE, fixed, fleet_summary, worker
from tests.support.messages import group, sample

HEALTHY = {"groups": 64, "flat": 30, "mismatch": 0.03, "seconds": 200, "trainer_waiting": 0.2, "workers_idle": 0.2}
WORKERS = [WorkerSummary(id=name, name=name, present=True, groups=1) for name in "ab"]


def summary(workers=WORKERS, **recent):
    """Return a healthy run's summary, with any of its recent statistics replaced."""
    counts = PromptCounts(enqueued=9, waiting=8, trained=1)
    return Summary(
        run="r", activity="waiting for groups", prompts=counts, workers=workers, recent=Recent(**HEALTHY | recent)
    )


CASES = {
    "no_workers": (summary(workers=[]), "rq worker"),
    "worker_trouble": (summary(workers=[WORKERS[0].model_copy(update={"problem": "no bucket"})]), "no bucket"),
    "run_at_fault": (summary(blamed="a sample claims 1"), "russet doctor"),
    "drops": (summary(dropped={"stale": 30, "env_error": 1}), "train.max_staleness"),
    "too_hard": (summary(flat=60), "data.path"),
    "too_easy": (summary(flat=60, flat_reward=0.98), "train.target_reward"),
    "cut_off": (summary(cut_off=0.7), "rollout.max_new_tokens"),
    "mismatch": (summary(mismatch=0.9), "RUSSET_ENGINE"),
    "too_few_workers": (summary(trainer_waiting=0.8), "RUSSET_GROUPS"),
    "narrow_window": (summary(trainer_waiting=0.8, workers_idle=0.8), "train.max_staleness"),
    "too_many_workers": (summary(workers_idle=0.8), "train.groups_per_step"),
    "too_slow": (fleet_summary([worker("a"), worker("b").model_copy(update={"needs_staleness": 40})]), "staleness=40"),
    "fast_drift": (
        fleet_summary(
            staleness=ADAPTIVE.model_copy(update={"bound": 2}), recent=Recent(seconds=99, trainer_holding=0.3)
        ),
        "train.learning_rate",
    ),
    "holding": (summary(trainer_waiting=0.9, trainer_holding=0.8), "train.max_staleness"),
    "worker_waste": (fleet_summary([worker("a", trained=9), worker("b", withdrawn=9)]), "queue.max_hold"),
    "long_waste": (fleet_summary(by_length={"8": {"trained": 9}, "64": {"withdrawn": 9}}), "queue.max_hold"),
    "waste": (fleet_summary([worker("a", trained=9, withdrawn=9)], staleness=fixed(2)), "train.max_staleness from 2"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_finding_names_its_setting_in_status_and_the_report(kind):
    troubled, setting = CASES[kind]
    (finding,) = diagnose(troubled)
    assert finding.kind == kind
    assert setting in str(finding)
    assert str(finding) in [getattr(part, "plain", None) for part in status_view(troubled).renderables]
    assert setting in render_report(troubled, [], [])


@pytest.mark.parametrize("calm", [summary(), summary(groups=3, flat=3), summary(seconds=5, trainer_waiting=1)])
def test_a_healthy_run_or_thin_evidence_has_no_finding(calm):
    assert diagnose(calm) == []


@pytest.mark.parametrize(
    ("reason", "kinds"), [(f"{REWARD_REACHED}=0.97", []), ("it reached train.steps=30", ["too_easy"])]
)
def test_a_run_that_reached_its_target_reward_is_not_told_to_stop_sooner(reason, kinds):
    finished = summary(flat=60, flat_reward=0.98).model_copy(update={"state": "finished", "reason": reason})
    assert [finding.kind for finding in diagnose(finished)] == kinds


def test_the_evidence_follows_what_happened_lately():
    stats = RecentStats({"training": 5.0})
    for _ in range(500):
        stats.note_accepted(group([sample(), sample()]).experience)
    for _ in range(60):
        stats.note_accepted(group([sample(reward=1.0, stop="length"), sample(stop="length")]).experience)
    stats.note_dropped(Verdict.STALE)
    for now, activity, has_prompts in [
        (0, "starting", True),
        (1000, "training", True),
        (3000, "waiting for groups", True),
    ]:
        stats.count_time(now, activity, has_prompts, 0.25, holding=False)
    stats.count_time(9000, "waiting for groups", False, 1.0, holding=False)
    recent = stats.summary()
    assert (recent.groups, recent.flat, recent.dropped) == (63, 3, {"stale": 1})
    assert (recent.cut_off, recent.trainer_waiting, recent.workers_idle) == pytest.approx((30 / 63, 1, 0.25), abs=0.01)
    assert [stats.seconds[phase] for phase in ("training", "waiting", "idle")] == [1005, 2000, 6000]
