"""TRL's GRPOTrainer on a recipe's work, in russet's precision."""

import contextlib
import sys
import tempfile
import time
from collections.abc import Callable

import datasets
import torch
import transformers
import trl

from russet.models.devices import best_device, compute_dtype
from russet.recipe.schema import Recipe


def train(recipe: Recipe, rows: list[dict], reward: Callable, done: Callable[[object, object], bool]) -> float:
    """Train with TRL until `done(model, tokenizer)` is true after a step. Returns the seconds spent in steps alone."""
    device = best_device()
    seconds = []

    class Clock(transformers.TrainerCallback):
        """Times each step, and then asks `done` whether to stop."""

        def on_step_begin(self, args, state, control, **_):
            seconds.append(-time.perf_counter())

        def on_step_end(self, args, state, control, model, processing_class, **_):
            seconds[-1] += time.perf_counter()
            control.should_training_stop |= done(model, processing_class)

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        config = trl.GRPOConfig(
            folder,
            seed=recipe.seed,
            num_generations=recipe.rollout.group_size,
            # A group at a time has no padding in its prompts.
            per_device_train_batch_size=recipe.rollout.group_size,
            gradient_accumulation_steps=recipe.train.groups_per_step,
            max_completion_length=recipe.rollout.max_new_tokens,
            learning_rate=recipe.train.learning_rate,
            lr_scheduler_type="constant",
            max_steps=recipe.train.steps,
            gradient_checkpointing=False,
            bf16=compute_dtype(device) == torch.bfloat16,
            use_cpu=device.type == "cpu",
            model_init_kwargs={"dtype": torch.float32},
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = datasets.Dataset.from_list(rows)
        trl.GRPOTrainer(recipe.model.name, reward, config, data, callbacks=[Clock()]).train()
    return sum(seconds)
