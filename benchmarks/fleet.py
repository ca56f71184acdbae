"""How much of what a slow, uneven fleet could sample is trained on, by the real dispatch logic on a virtual clock.

The 14 workers take 1 to 10 minutes for a group of the mean length, and decode 1 to 8 groups at once. Three leave on
the way. The recipe is the default one, and the policy drifts as drift.json says that a real model did.

`ratio` is the tokens that were trained on or flat, over those that the fleet could have sampled if it were never idle.
It is for a run with no held-out prompts. Each round is then repeated with them, which gives `with_evaluations`.
"""

import functools
import itertools
import json
import math
import random
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.compare import parser_for, report
from benchmarks.virtual_fleet import FleetRun, Machine
from russet.trainer.config import TrainSection

WORKERS = 14
LEAVERS = 3
FASTEST = 60.0
BATCH_SIZES = (8, 16, 48)


def measured_drift(learning_rate: float, reuse: int) -> Callable[[int], float]:
    """Return drift as a function of age, from `benchmarks.drift`'s figures for the nearest learning rate.

    It is interpolated between the measured ages. The least figure is rounding, which does not grow. Past the last age,
    the rest grows with the square of age, as it does when every step moves the policy the same way.
    """
    table = json.loads(Path(__file__).with_name("drift.json").read_text())
    by_age = table[min(table, key=lambda rate: abs(math.log(float(rate) / learning_rate)))]
    ages = [int(age) for age in by_age]
    drifts = list(by_age.values())
    rounding = min(drifts)

    @functools.cache
    def drift(age: int) -> float:
        updates = age * reuse  # The table is for one update a step.
        if updates <= ages[-1]:
            return float(np.interp(updates, ages, drifts))
        return rounding + (drifts[-1] - rounding) * (updates / ages[-1]) ** 2

    return drift


def uneven_fleet(seed: int, seconds: float) -> list[Machine]:
    """Return the benchmark's fleet. Of those that leave within `seconds`, all but the first vanish without a word."""
    rng = random.Random(seed)
    groups = rng.sample([1 + number * 8 // WORKERS for number in range(WORKERS)], WORKERS)
    leavers = rng.sample(range(WORKERS), LEAVERS)
    leaves_at = {number: seconds * (rank + 1) / (LEAVERS + 1) for rank, number in enumerate(leavers)}
    return [
        Machine(FASTEST * 10 ** (n / (WORKERS - 1)), groups[n], leaves_at.get(n, math.inf), n == leavers[0])
        for n in range(WORKERS)
    ]


def figures(run: FleetRun) -> dict[str, float]:
    """Return what became of the fleet's time, up to the run's horizon."""
    possible = {
        name: worker.capacity * worker.tokens_per_second * min(run.horizon, worker.machine.leaves_at)
        for name, worker in run.workers.items()
    }
    staying = {name for name, worker in run.workers.items() if not worker.gone}
    counted: Counter[str] = Counter()
    held_out: Counter[str] = Counter()
    issued_to = defaultdict(list)
    for lease, attempt in run.attempts_by_lease.items():
        if attempt.task.evaluation:
            held_out[attempt.worker] += attempt.tokens_in_time * (lease in run.counted)
        else:
            counted[attempt.worker] += attempt.tokens_in_time * (lease in run.counted)
            issued_to[attempt.task.prompt["id"]].append(attempt.worker)

    # Of the prompts begun in time, the longest tenth should be a tenth of those that were trained on or flat.
    begun = [each for each in run.attempts_by_lease.values() if each.tokens_in_time and not each.task.evaluation]
    prompts = sorted({each.task.prompt["id"] for each in begun}, key=run.lengths.get)
    longest = set(prompts[-len(prompts) // 10 :])
    settled = {each.task.prompt["id"] for each in begun if each.task.lease in run.counted}
    return {
        "counted": counted.total() / run.horizon,
        "possible": sum(possible.values()) / run.horizon,
        "ratio": counted.total() / sum(possible.values()),
        "least_worker": min((counted[name] + held_out[name]) / possible[name] for name in staying),
        "longest_tenth": len(longest & settled) / len(settled) / (len(longest) / len(prompts)),
        "most_issues": max(len(workers) for workers in issued_to.values() if staying.issuperset(workers)),
        "held_out": held_out.total() / sum(possible.values()),
        "lost": run.fleet.dropped.total() + run.fleet.work.withdrawn,
        "groups": len(settled),
        "mean_age": statistics.fmean(run.ages.elements()),
        "oldest": max(run.ages),
        "bound": run.window.bound.steps,
    }


def main() -> None:
    defaults = TrainSection()
    parser = parser_for(__doc__, model=False)
    parser.add_argument("--seconds", type=float, default=6 * 3600, help="of virtual time")
    parser.add_argument("--groups-per-step", type=int, nargs="+", default=BATCH_SIZES)
    parser.add_argument("--learning-rate", type=float, default=defaults.learning_rate)
    parser.add_argument("--reuse", type=int, default=defaults.reuse)
    parser.add_argument("--max-staleness", type=int, default=defaults.max_staleness)
    options = parser.parse_args()
    drift = measured_drift(options.learning_rate, options.reuse)

    def simulate(size: int, seed: int, evaluate: bool) -> dict[str, float]:
        run = FleetRun(uneven_fleet(seed, options.seconds), size, drift, seed, options.max_staleness, evaluate)
        run.run(options.seconds)
        result = figures(run) | {"size": size}
        print(", ".join(f"{name} {value:.4g}" for name, value in reversed(result.items())), flush=True)
        return result

    def worst(results: list[dict[str, float]], *names: str) -> dict[int, dict[str, float]]:
        """Return the lowest of each of these figures over the rounds, for each batch size."""
        return {
            size: {name: round(min(each[name] for each in results if each["size"] == size), 3) for name in names}
            for size in options.groups_per_step
        }

    cases = list(itertools.product(options.groups_per_step, range(options.rounds)))
    rounds = [simulate(size, seed, evaluate=False) for size, seed in cases]
    evaluated = [simulate(size, seed, evaluate=True) for size, seed in cases]
    report(
        "fleet",
        "tokens a second",
        [(each["counted"], each["possible"]) for each in rounds],
        options.json,
        by_groups_per_step=worst(rounds, "ratio", "least_worker"),
        with_evaluations=worst(evaluated, "ratio", "held_out", "least_worker"),
        least_worker=round(min(each["least_worker"] for each in rounds), 3),
        longest_tenth=round(min(each["longest_tenth"] for each in rounds), 3),
        most_issues=max(each["most_issues"] for each in rounds),
        dropped_or_withdrawn=round(max(each["lost"] / (each["lost"] + each["groups"]) for each in rounds), 4),
    )


if __name__ == "__main__":
    main()
