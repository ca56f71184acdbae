"""The Prometheus alerting rules that `russet boards` writes."""

import json
from dataclasses import dataclass

from russet.monitoring.panels import DROPPED

_RUNNING = 'max by (run) (russet_run_state{state="running"}) == 1'
_WAITING = 'max by (run) (russet_prompts{state="waiting"})'


def _group_rate(match: str) -> str:
    """Return PromQL for each run's groups a second over ten minutes, counting those whose labels fit `match`."""
    return f"sum by (run) (max without (instance, job) (rate(russet_groups_total{{{match}}}[10m])))"


@dataclass(frozen=True)
class Alert:
    """One Prometheus alerting rule."""

    name: str
    value: str
    """A query that has data whether or not anything is wrong, so that a test can tell if it is misspelt."""
    threshold: str
    """The comparison that `value` must meet, such as "> 0.9"."""
    duration: str
    """How long it must be met before the alert fires."""
    severity: str
    summary: str
    conditions: tuple[str, ...] = ()
    """Other queries that must also hold for the same run."""

    @property
    def expression(self) -> str:
        """The rule's whole PromQL: the value against its threshold, joined with the other conditions."""
        return " and on (run) ".join([f"({self.value}) {self.threshold}", *(f"({each})" for each in self.conditions)])


ALERTS = [
    Alert(
        "RussetNoWorkers",
        "max by (run) (russet_workers)",
        "== 0",
        "5m",
        "critical",
        "Run {{ $labels.run }} has prompts waiting and no workers. Start `rq worker`, or stop the run.",
        (_RUNNING, f"{_WAITING} > 0"),
    ),
    Alert(
        "RussetTrainerStarved",
        'max by (run) (rate(russet_trainer_seconds_total{phase="waiting"}[10m]))',
        "> 0.9",
        "10m",
        "warning",
        "The trainer of {{ $labels.run }} is nearly always waiting for groups. `russet status` says why.",
        (_RUNNING, "max by (run) (russet_workers) > 0"),
    ),
    Alert(
        "RussetTrainerGone",
        'max by (run) (russet_run_state{state="interrupted"})',
        "== 1",
        "2m",
        "critical",
        "The trainer of {{ $labels.run }} has died. Run the same `russet train` command to resume.",
    ),
    Alert(
        "RussetHighDropShare",
        f"{_group_rate(DROPPED)} / clamp_min({_group_rate('')}, 1e-9)",
        "> 0.2",
        "10m",
        "warning",
        "Over a fifth of the groups of {{ $labels.run }} are dropped. The Dropped groups board says by whom and why.",
        (_RUNNING,),
    ),
    Alert(
        "RussetWorkerBehind",
        "max by (run, worker) (russet_worker_lag_versions)",
        "> 2",
        "10m",
        "warning",
        "Worker {{ $labels.worker }} of {{ $labels.run }} is not keeping up with the weights. Check its network.",
    ),
    Alert(
        "RussetRedisNearlyFull",
        "max(russet_redis_memory_used_bytes / russet_redis_memory_limit_bytes)",
        "> 0.85",
        "5m",
        "critical",
        "Redis is nearly full, and will refuse writes. Raise its maxmemory.",
    ),
    Alert(
        "RussetRedisDown",
        "min(russet_redis_up)",
        "== 0",
        "2m",
        "critical",
        "Redis does not answer. Start it again: runs rebuild what it has lost.",
    ),
]


def rules_file() -> str:
    """Return the text of a Prometheus rules file with every alert. It is JSON, which Prometheus reads as YAML."""
    rules = [
        {
            "alert": alert.name,
            "expr": alert.expression,
            "for": alert.duration,
            "labels": {"severity": alert.severity},
            "annotations": {"summary": alert.summary},
        }
        for alert in ALERTS
    ]
    return json.dumps({"groups": [{"name": "russet", "rules": rules}]}, indent=2)
