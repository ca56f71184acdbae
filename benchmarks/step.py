"""Trained tokens a second for the whole system, at 4 prompts x 8 samples x 128 tokens, against TRL.

russet's time runs from its loaded model, and so includes the first rollouts, which overlap nothing.
"""

import argparse

from benchmarks import peer_trl
from benchmarks.compare import alternate, gsm8k, parser_for, real_run, report, timed_steps
from benchmarks.rewards import alternating
from russet.environments.builtin.gsm8k import Gsm8k
from russet.recipe.schema import build_recipe, read_recipe
from tests.support.runs import ROOT

PROMPTS = 4


def work(options: argparse.Namespace, number: int) -> tuple[dict, list[dict]]:
    rows = gsm8k(options.data, PROMPTS * options.steps * (number + 1))[-PROMPTS * options.steps :]
    settings = {"model.name": str(options.model), "seed": number, "rollout.max_new_tokens": 128}
    settings |= {"train.groups_per_step": PROMPTS, "train.steps": options.steps, "train.reuse": 1}
    return settings, [{"prompt": Gsm8k().chat(row)} for row in rows]


def by_russet(settings: dict, rows: list[dict]) -> float:
    with real_run(settings["model.name"], "gsm8k") as run:
        task = {"env.name": "benchmarks.rewards:alternating", "env.path": ROOT}
        run.env["RUSSET_GROUPS"] = str(PROMPTS)  # As many rows at once as the peer decodes.
        steps = timed_steps(run, rows, **settings, **task)
    return sum(step["tokens"] for step in steps) / steps[-1]["elapsed"]


def by_trl(settings: dict, rows: list[dict]) -> float:
    lengths = []

    def reward(completions, completion_ids, **_):
        lengths.extend(map(len, completion_ids))
        return alternating(completions)

    seconds = peer_trl.train(build_recipe(read_recipe("gsm8k") | settings), rows, reward, lambda *_: False)
    return sum(lengths) / seconds


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--steps", type=int, default=2)
    given = parser.parse_args()
    pairs = alternate(given.rounds, lambda n: by_russet(*work(given, n)), lambda n: by_trl(*work(given, n)))
    report("step", "tokens a second", pairs, given.json)
