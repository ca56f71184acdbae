"""What is on each Grafana board.

Queries take the maximum over scrape targets, so scraping both the trainer and `russet metrics` counts nothing twice.
"""

from dataclasses import dataclass

DROPPED = 'receipt!~"trained|flat"'


@dataclass(frozen=True)
class Panel:
    title: str
    unit: str
    advice: str
    """What to do when it looks wrong."""
    queries: dict[str, str]
    """Legend to PromQL."""
    stacked: bool = False


@dataclass(frozen=True)
class Board:
    name: str
    title: str
    panels: list[Panel]

    @property
    def uid(self) -> str:
        return f"russet-{self.name}"


def _series(metric: str, match: str) -> str:
    return f'russet_{metric}{{run="$run"{match and ","}{match}}}'


def level(metric: str, by: str = "run", match: str = "") -> str:
    return f"max by ({by}) ({_series(metric, match)})"


def rate(metric: str, by: str = "run", match: str = "") -> str:
    return f"sum by ({by}) (max without (instance, job) (rate({_series(metric, match)}[$__rate_interval])))"


def share(metric: str, match: str, by: str = "run", of: str = "run") -> str:
    """The matching groups' rate, over all groups'."""
    whole = f"clamp_min({rate(metric, of)}, 1e-9)"
    return f"{rate(metric, by, match)} / on ({of}) group_left () {whole}"


THROUGHPUT = Board(
    "throughput",
    "Throughput",
    [
        Panel(
            "Tokens a second, by worker",
            "cps",
            "For a worker far below its peers, read its log for memory trouble, or raise RUSSET_GROUPS there.",
            {"{{worker}}": rate("worker_tokens_total", "worker")},
            stacked=True,
        ),
        Panel(
            "Groups a second, by worker",
            "cps",
            "If this falls while tokens hold steady, samples are growing: see Length on the Learning board.",
            {"{{worker}}": rate("worker_groups_total", "worker")},
            stacked=True,
        ),
        Panel(
            "Queue depth",
            "short",
            "With nothing waiting, enqueue more prompts; with prompts waiting and none in flight, start workers.",
            {"{{state}}": level("prompts", "state", 'state=~"waiting|in_flight"')},
        ),
        Panel(
            "Trainer's time",
            "percentunit",
            "Mostly waiting: add workers. Evaluating or checkpointing: raise eval.every or train.checkpoint_every.",
            {"{{phase}}": rate("trainer_seconds_total", "phase")},
            stacked=True,
        ),
        Panel(
            "Step time, by phase",
            "s",
            "A long wait needs more workers; a long backward pass, a higher train.micro_batch_tokens or a faster GPU.",
            {"{{phase}}": level("step_duration_seconds", "phase")},
            stacked=True,
        ),
        Panel(
            "Steps",
            "short",
            "If this stands still, `russet status` names the cause. It steps back when a run resumes.",
            {"taken": level("step"), "target": level("target_steps")},
        ),
    ],
)

DROPPED_GROUPS = Board(
    "dropped",
    "Dropped groups",
    [
        Panel(
            "Drops a second, by reason",
            "cps",
            "`russet status` gives each reason's cure. For stale groups, raise train.max_staleness.",
            {"{{receipt}}": rate("groups_total", "receipt", DROPPED)},
            stacked=True,
        ),
        Panel(
            "Share dropped, by reason",
            "percentunit",
            "A few percent is normal. Above a tenth, find the worker in the panels below and read its log.",
            {"{{receipt}}": share("groups_total", DROPPED, "run, receipt")},
            stacked=True,
        ),
        Panel(
            "Drops a second, by worker",
            "cps",
            "If one worker has most of them, upgrade or restart it; if all do, the recipe or the grader is at fault.",
            {"{{worker}}": rate("worker_groups_total", "worker", 'result="dropped"')},
            stacked=True,
        ),
        Panel(
            "Share dropped, by worker",
            "percentunit",
            "A worker near 100% adds nothing: its log gives the reason for every drop.",
            {"{{worker}}": share("worker_groups_total", 'result="dropped"', "worker", "worker")},
        ),
        Panel(
            "Drops so far, by worker and reason",
            "short",
            "Follow the line that is climbing: that worker's log has the detail and the cure.",
            {"{{worker}}: {{receipt}}": level("worker_dropped_groups_total", "worker, receipt")},
        ),
        Panel(
            "Share flat (not dropped)",
            "percentunit",
            "Near 100%, the task is too hard or solved: change the prompts, or raise rollout.group_size.",
            {"flat": share("groups_total", 'receipt="flat"')},
        ),
        Panel(
            "Staleness",
            "suffix: steps",
            "At train.max_staleness the trainer is the bottleneck. If learning suffers, lower that setting.",
            {"mean": level("staleness_steps")},
        ),
        Panel(
            "Groups so far, by receipt",
            "short",
            "These never roll back. If trained stands still while another grows, that one is the cause to cure.",
            {"{{receipt}}": level("groups_total", "receipt")},
        ),
        Panel(
            "Prompts withdrawn a second",
            "cps",
            "Steady withdrawals mean that some workers are too slow for the window: raise train.max_staleness.",
            {"withdrawn": rate("withdrawn_prompts_total")},
        ),
    ],
)

LEARNING = Board(
    "learning",
    "Learning",
    [
        Panel(
            "Reward",
            "short",
            "If it stays level, look at Findings below; with none, raise train.learning_rate.",
            {"mean": level("reward")},
        ),
        Panel(
            "Held-out score",
            "short",
            "If reward rises and this does not, the model is fitting the training prompts: give it more of them.",
            {"score": level("held_out_score")},
        ),
        Panel(
            "Findings",
            "bool",
            "Whichever is raised, `russet status` says what was seen and which setting to change.",
            {"{{kind}}": level("finding", "kind")},
        ),
        Panel(
            "Outcomes",
            "percentunit",
            "Mostly no_answer means that the model misses the format: mend the prompt, or set env.shaping.",
            {"{{outcome}}": level("outcome_ratio", "outcome")},
            stacked=True,
        ),
        Panel(
            "Entropy",
            "suffix: nats",
            "A fall to zero ends exploration, and a sharp rise is divergence: for either, lower train.learning_rate.",
            {"entropy": level("entropy_nats")},
        ),
        Panel(
            "Length",
            "suffix: tokens",
            "If it nears rollout.max_new_tokens, raise that; if it collapses, read samples.jsonl for a shortcut.",
            {"mean": level("sample_length_tokens")},
        ),
        Panel(
            "Truncated samples",
            "percentunit",
            "If most are cut off before they answer, raise rollout.max_new_tokens.",
            {"truncated": level("truncated_ratio")},
        ),
        Panel(
            "Masked tokens",
            "percentunit",
            "Above a fifth, versions are too far apart: lower train.learning_rate or train.max_staleness.",
            {"masked": level("masked_ratio")},
        ),
        Panel(
            "Worker-trainer mismatch",
            "suffix: nats",
            "If high at the same weights, check the workers' engines; otherwise lower train.max_staleness.",
            {"{{weights}} weights": level("mismatch_nats", "weights")},
        ),
        Panel(
            "Gradient norm",
            "short",
            "Growing spikes come before divergence: lower train.learning_rate or train.max_grad_norm.",
            {"before clipping": level("gradient_norm")},
        ),
    ],
)

FLEET = Board(
    "fleet",
    "Fleet and weights",
    [
        Panel(
            "Workers",
            "short",
            "After a fall, `russet status` shows who has gone. Their prompts have already been reissued.",
            {"present": level("workers")},
        ),
        Panel(
            "Version lag",
            "suffix: versions",
            "A worker that stays behind cannot keep up with the store: check its network and its log.",
            {"{{worker}}": level("worker_lag_versions", "worker")},
        ),
        Panel(
            "Worker memory",
            "bytes",
            "If one nears its machine's memory, lower RUSSET_GROUPS there.",
            {"{{worker}}": level("worker_memory_bytes", "worker")},
        ),
        Panel(
            "Delta size",
            "bytes",
            "It grows with train.learning_rate. If deltas take longer to fetch than a step takes, lower that.",
            {"delta": level("object_size_bytes", match='kind="delta"')},
        ),
        Panel(
            "From publish to applied",
            "s",
            "Longer than a step, this wastes the worker: move the bucket nearer, or raise train.max_staleness.",
            {"{{worker}}": level("worker_update_delay_seconds", "worker")},
        ),
        Panel(
            "Redis memory",
            "percentunit",
            "It should stay level. Near 100%, raise maxmemory, or delete the keys of runs that have ended.",
            {"used": "max(russet_redis_memory_used_bytes / russet_redis_memory_limit_bytes)"},
        ),
    ],
)

BOARDS = [THROUGHPUT, DROPPED_GROUPS, LEARNING, FLEET]
