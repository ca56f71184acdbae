"""Trained tokens to a held-out score of 0.9: with samples that are 8 steps old, against fresh ones.

`ratio` is the old samples' tokens over the fresh ones', summed over the seeds, on the task where that is higher. Then,
at a learning rate that is too high for old samples, it compares the adaptive bound with one that is fixed at 16.
"""

import json

from benchmarks.trials import TASKS, Outcome, Outcomes, parser_for_trials
from russet.producers.dispatch.staleness import FIRST_BOUND

AGE = 8
HIGH_RATE = 1e-4
MOST_STEPS_AT_HIGH_RATE = 32


def cost_of_age(outcomes: Outcomes, task: str, seeds: int, age: int) -> float | None:
    """Print each seed's trials. Returns the task's ratio, or None if any of them missed the target."""
    fresh = [outcomes.of(task, {"seed": seed}) for seed in range(seeds)]
    old = [outcomes.of(task, {"seed": seed}, age) for seed in range(seeds)]
    for seed in range(seeds):
        print(f"{task}, seed {seed}, fresh: {fresh[seed]}\n{task}, seed {seed}, age {age}: {old[seed]}")
    if not all(each.reached for each in fresh + old):
        return None
    return round(sum(each.trained_tokens for each in old) / sum(each.trained_tokens for each in fresh), 2)


def at_high_rate(outcomes: Outcomes, task: str, max_staleness: int | None) -> Outcome:
    """Print and return the trial of a fleet that is slow enough to use the whole of the first bound."""
    settings = {"train.learning_rate": HIGH_RATE, "train.max_staleness": max_staleness}
    outcome = outcomes.of(task, settings, FIRST_BOUND, MOST_STEPS_AT_HIGH_RATE)
    print(f"{task} at {HIGH_RATE:g}, with the bound by step {outcome.bounds}: {outcome}")
    return outcome


if __name__ == "__main__":
    parser = parser_for_trials(__doc__)
    parser.add_argument("--age", type=int, default=AGE, help="of the old samples, in steps")
    options = parser.parse_args()
    outcomes = Outcomes(options.model, options.outcomes)
    ratios = {task: cost_of_age(outcomes, task, options.rounds, options.age) for task in TASKS}
    figures = {"benchmark": "staleness", "ratio": None if None in ratios.values() else max(ratios.values())} | ratios
    for name, bound in {"adaptive": None, "fixed": FIRST_BOUND}.items():
        figures[f"lowest_{name}_score"] = round(min(at_high_rate(outcomes, task, bound).score for task in TASKS), 2)
    print(json.dumps(figures) if options.json else "\n".join(f"{name}: {value}" for name, value in figures.items()))
