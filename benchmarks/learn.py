"""Seconds from a loaded model to a held-out 0.9 on the quickstart task, against TRL. Evaluation is left out."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import peer_trl
from benchmarks.compare import alternate, parser_for, real_run, report, timed_steps
from russet.consumers.text.standalone import Model, Standalone
from russet.environments.builtin.quickstart import Quickstart
from russet.environments.protocol import Prompt
from russet.recipe.schema import build_recipe, read_recipe
from russet.run.client import FolderClient

TARGET = 0.9
EVAL_BATCH = 40
MAX_STEPS = 60
TASK = Quickstart()
STEPS = {"russet": [], "peer": []}
"""The steps that each side needed, in each round."""
PEER_SETTINGS = {"train.groups_per_step": 4, "train.learning_rate": 1e-4}
"""Of 2 to 4 groups and rates from 4e-5 to 1e-4, those at which TRL's algorithm needs the fewest groups."""


def reaches_target(rewards: Callable[[list[Prompt]], list[float]]) -> bool:
    """Return whether a model's mean held-out reward is at least TARGET. Stops scoring once it cannot be."""
    held_out = list(TASK.generate(True, 0))
    missed = 0.0
    for start in range(0, len(held_out), EVAL_BATCH):
        missed += sum(1 - reward for reward in rewards(held_out[start : start + EVAL_BATCH]))
        if len(held_out) - missed < TARGET * len(held_out):
            return False
    return True


def russet_seconds(model: Path, seed: int) -> float:
    """Train with russet, then score each version in turn. Returns the seconds to the first that reaches the target."""
    with real_run(model, "quickstart") as run:
        settings = {"model__name": model, "seed": seed, "train__steps": MAX_STEPS, "weights__keep_anchors": 99}
        steps = timed_steps(run, TASK.generate(False, seed), **settings)
        versions = FolderClient(run.dir).versions()
        for step in steps:
            with tempfile.TemporaryDirectory() as scratch:
                description = Path(scratch, "description")
                tensors = versions.fetch(step["version"], Path(scratch), description)
                loaded = Standalone(Model(description, tensors.items(), versions.weight_format), TASK, 6, tags=False)

            def rewards(rows: list[Prompt], loaded: Standalone = loaded) -> list[float]:
                tasks = [loaded.task(number, row, 1, 0) for number, row in enumerate(rows)]
                return [rollout.rows[0].result.grade.reward for rollout in loaded.play(tasks, 0.0)]

            if reaches_target(rewards):
                STEPS["russet"].append(step["step"])
                return step["elapsed"]
    raise SystemExit("russet did not reach the target.")


def trl_seconds(model: Path, seed: int) -> float:
    """Train with TRL, scoring after each step. Returns the seconds spent in steps until it reaches the target."""
    settings = {"model.name": str(model), "seed": seed, "train.steps": MAX_STEPS}
    recipe = build_recipe(read_recipe("quickstart") | settings | PEER_SETTINGS)
    rows = [{"prompt": TASK.chat(row), "answer": row["answer"]} for row in TASK.generate(False, seed)]
    reached = []

    def reward(prompts, completions, answer, **_):
        triples = zip(prompts, completions, answer, strict=True)
        return [
            TASK.grade({"prompt": chat, "answer": gold}, reply[0]["content"]).reward for chat, reply, gold in triples
        ]

    def done(network, tokenizer) -> bool:
        def rewards(rows: list[Prompt]) -> list[float]:
            padding = {"padding": True, "return_tensors": "pt", "tokenizer_kwargs": {"padding_side": "left"}}
            inputs = tokenizer.apply_chat_template(
                [TASK.chat(row) for row in rows], add_generation_prompt=True, **padding
            )
            with torch.no_grad():
                ids = network.generate(**inputs.to(network.device), do_sample=False, max_new_tokens=6, use_cache=True)
            texts = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
            return [TASK.grade(row, text).reward for row, text in zip(rows, texts, strict=True)]

        reached.append(reaches_target(rewards))
        return reached[-1]

    seconds = peer_trl.train(recipe, rows, reward, done)
    if not reached[-1]:
        raise SystemExit(f"TRL did not reach the target in {MAX_STEPS} steps.")
    STEPS["peer"].append(len(reached))
    return seconds


if __name__ == "__main__":
    options = parser_for(__doc__).parse_args()
    os.environ["RUSSET_ENGINE"] = "torch"
    pairs = alternate(
        options.rounds, lambda seed: russet_seconds(options.model, seed), lambda seed: trl_seconds(options.model, seed)
    )
    report("learn", "seconds", pairs, options.json, less=True, steps=STEPS)
