"""How far the policy drifts from a group's weights, by learning rate and by the group's age in steps.

The result is the mean of the two bundled CPU tasks. --write replaces drift.json, which `benchmarks.fleet` reads.
"""

import json
import statistics
from pathlib import Path

import numpy as np
import torch

from benchmarks.compare import parser_for
from benchmarks.trials import TASKS, Trial
from russet.queues.text import TextGroup
from russet.trainer.text.drift import drift_terms

AGES = (1, 2, 4, 8, 16, 32)
OLDEST_AGE = {1e-6: 32, 1e-5: 16, 1e-4: 4}
"""Higher rates stop sooner, since they learn the task and then have only flat groups."""
PROBE_GROUPS = 8


def drift_by_age(trial: Trial, oldest: int) -> dict[int, float]:
    """Set aside groups from the starting weights, train on fresh ones, and return the former's drift at each age."""
    probes = [group for group, _ in trial.useful_groups(PROBE_GROUPS)]
    drifts = {}
    while trial.version < oldest:
        trial.step()
        if trial.version in AGES:
            drifts[trial.version] = statistics.fmean(_drift(trial, group) for group in probes)
    return drifts


def _drift(trial: Trial, group: TextGroup) -> float:
    sampled = np.concatenate([sample.logprobs[sample.mask] for sample in group.experience.samples])
    return float(drift_terms(torch.from_numpy(trial.learner.policy.score(group) - sampled)).mean())


def mean_of(tasks: list[dict[int, float]]) -> dict[int, float]:
    """Return the tasks' mean drift at each age, to three digits."""
    return {age: float(f"{statistics.fmean(task[age] for task in tasks):.3g}") for age in tasks[0]}


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--write", action="store_true", help="replace drift.json")
    options = parser.parse_args()
    table = {}
    for rate, oldest in OLDEST_AGE.items():
        settings = {"train.learning_rate": rate, "train.reuse": 1}
        measured = {task: drift_by_age(Trial(options.model, task, settings), oldest) for task in TASKS}
        for task, drifts in measured.items():
            print(f"{task} at {rate:g}:", ", ".join(f"{drift:.2g} at age {age}" for age, drift in drifts.items()))
        table[f"{rate:g}"] = mean_of(list(measured.values()))
    if options.write:
        Path(__file__).with_suffix(".json").write_text(json.dumps(table, indent=2) + "\n")
    if options.json:
        print(json.dumps(table))
