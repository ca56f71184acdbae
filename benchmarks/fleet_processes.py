"""`benchmarks.fleet` with real processes: a trainer and five `rq worker`s that are up to 30 times apart in speed.

The model is tiny and the recipe is the default one. Decoding itself is slow, so a slow worker's group spans several
versions. Lengths are heavy-tailed, and one worker is killed half way. The workers keep their own account of what they
sample. `ratio` is the tokens that were trained on or flat, over those that the workers could have sampled.
"""

import math
import random
import statistics
import time
from collections import Counter

from benchmarks.compare import parser_for, report
from benchmarks.rig import tiny_run
from benchmarks.virtual_fleet import FLAT_SHARE, LENGTH_SIGMA, ROLLOUT
from russet.queues.summary import Summary
from tests.support.runs import ROOT, Run, until
from tests.support.tiny import prompts, write_rows

RATES = {"fastest": 900, "fast": 290, "killed": 160, "slow": 93, "slowest": 30}
"""Each worker's tokens a second."""
GROUPS_AT_ONCE = 4
MEAN_LENGTH = 16


def write_prompts(run: Run, seconds: float, seed: int) -> list[dict]:
    """Write enough prompts to keep the fleet busy for `seconds` and somewhat longer, and return them."""
    rng = random.Random(seed)
    count = int(1.15 * seconds * sum(RATES.values()) / (MEAN_LENGTH * ROLLOUT.group_size))
    rows = []
    for number, row in enumerate(prompts(count, seed)):
        drawn = rng.lognormvariate(math.log(MEAN_LENGTH) - LENGTH_SIGMA**2 / 2, LENGTH_SIGMA)
        length = min(math.ceil(drawn), 8 * MEAN_LENGTH)
        rows.append(row | {"number": number, "length": length, "flat": rng.random() < FLAT_SHARE})
    write_rows(run.root / "prompts.jsonl", rows)
    return rows


def one_round(seed: int, seconds: float) -> dict[str, float]:
    """Measure `seconds` from the first lease, and then let every prompt settle."""
    with tiny_run() as run:
        run.recipe.write_text(f'[model]\nname = "{run.model}"\n[env]\nname = "quickstart"\n')
        run.env["OMP_NUM_THREADS"] = "1"
        rows = write_prompts(run, seconds, seed)
        run.train("--workers", 0, data__epochs=0, eval__prompts=0, train__steps=10**6)
        shared = {"RQ_WORKER_CLASS": "benchmarks.slowed.Worker", "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
        shared["RUSSET_GROUPS"] = str(GROUPS_AT_ONCE)
        workers = {
            name: run.worker(name, TOKENS_PER_SECOND=str(rate), WORK_LOG=str(run.root / f"{name}.jsonl"), **shared)
            for name, rate in RATES.items()
        }
        run.wait_for(lambda summary: sum(each.version is not None for each in summary.workers) == len(RATES))
        run.command("enqueue", run.root / "prompts.jsonl")
        until(lambda: any((run.root / f"{name}.jsonl").exists() for name in RATES))
        began = time.time()
        time.sleep(seconds / 2)
        workers["killed"].kill()
        time.sleep(began + seconds - time.time())
        run.command("stop", "--drain")
        summary = run.finish()
        logs = {name: run.rows(f"../{name}.jsonl") for name in RATES}
    return figures(summary, logs, rows, began + seconds, seconds)


def figures(summary: Summary, logs: dict[str, list], rows: list[dict], ended: float, seconds: float) -> dict:
    """Compare the workers' own logs with what the trainer counted."""
    possible = {name: rate * seconds / (2 if name == "killed" else 1) for name, rate in RATES.items()}
    counted = {}
    for worker in summary.workers:
        steps = [row for row in logs[worker.name] if "tokens" in row]
        useful = worker.tokens_by_fate.get("trained", 0) + worker.tokens_by_fate.get("flat", 0)
        # All that was lost is put down to the measured time, though some may have been sampled after it.
        lost = sum(row["tokens"] for row in steps) - useful
        counted[worker.name] = sum(row["tokens"] for row in steps if row["at"] <= ended) - lost

    issues = Counter(row["issued"] for log in logs.values() for row in log if "issued" in row)
    on_killed = {row["issued"] for row in logs["killed"] if "issued" in row}
    longest = {row["number"] for row in sorted(rows, key=lambda row: row["length"])[-len(rows) // 10 :]}
    first_time = {number for number, count in issues.items() if count == 1}
    return {
        "counted": sum(counted.values()) / seconds,
        "possible": sum(possible.values()) / seconds,
        "least_worker": min(counted[name] / possible[name] for name in RATES if name != "killed"),
        "longest_tenth": len(longest & first_time) / len(first_time) / (len(longest) / len(rows)),
        "most_issues": max(count for number, count in issues.items() if number not in on_killed),
        "slowest_versions": statistics.median(row["versions"] for row in logs["slowest"] if "versions" in row),
        "most_versions": max(row["versions"] for log in logs.values() for row in log if "versions" in row),
        "dropped_or_withdrawn": sum(summary.dropped.values()) + summary.work.withdrawn,
    }


def main() -> None:
    parser = parser_for(__doc__, model=False)
    parser.add_argument("--seconds", type=float, default=120)
    options = parser.parse_args()
    rounds = [one_round(seed, options.seconds) for seed in range(options.rounds)]
    worst = {name: round(min(each[name] for each in rounds), 3) for name in ("least_worker", "longest_tenth")}
    worst["slowest_versions"] = min(each["slowest_versions"] for each in rounds)
    for name in ("most_issues", "most_versions", "dropped_or_withdrawn"):
        worst[name] = max(each[name] for each in rounds)
    pairs = [(each["counted"], each["possible"]) for each in rounds]
    report("fleet_processes", "tokens a second", pairs, options.json, **worst)


if __name__ == "__main__":
    main()
