"""A YAML file of TRL's GRPO settings, as a recipe."""

import logging
import math
import os
from typing import Any

import yaml

from russet.errors import UserError, brief

log = logging.getLogger(__name__)

OUTPUT_DIR = "output_dir"
_RENAMED = {
    "model_name_or_path": "model.name",
    "model_revision": "model.revision",
    "dataset_name": "data.path",
    "dataset_config": "data.subset",
    "seed": "seed",
    "num_generations": "rollout.group_size",
    "max_completion_length": "rollout.max_new_tokens",
    "max_prompt_length": "rollout.max_prompt_tokens",
    "temperature": "rollout.temperature",
    "learning_rate": "train.learning_rate",
    "max_grad_norm": "train.max_grad_norm",
    "beta": "train.kl_penalty",
    "epsilon": "train.clip_low",
    "epsilon_high": "train.clip_high",
    "gradient_checkpointing": "train.activation_checkpointing",
}
_LOSSES = {
    "dapo": ("grpo", "tokens"),
    "bnpo": ("grpo", "tokens"),
    "grpo": ("grpo", "sample"),
    "dr_grpo": ("grpo", "limit"),
    "cispo": ("cispo", "tokens"),
}
_SCHEDULES = {"constant": "constant", "constant_with_warmup": "constant", "linear": "linear", "cosine": "cosine"}
_SCALINGS = {"group": True, "true": True, "none": False, "false": False}


class _Keys:
    """Hands each key out once, so that what is left is what was ignored."""

    def __init__(self, name: str, keys: dict[str, Any]) -> None:
        self._name, self.left = name, {key: value for key, value in keys.items() if value is not None}

    def number(self, key: str, default: float) -> float:
        value = self.left.pop(key, default)
        try:
            # YAML reads 1e-6 as text.
            if not isinstance(value, bool) and math.isfinite(number := float(value)):
                return number
        except (TypeError, ValueError, OverflowError):
            pass
        raise UserError(f"{self._name}: {key} is not a number. Correct it.")

    def choice(self, key: str, default: str, options: dict[str, Any]) -> Any:
        if (value := str(self.left.pop(key, default)).lower()) not in options:
            raise UserError(f"{self._name}: russet has no {key} {value[:40]!r}. Use one of: {', '.join(options)}.")
        return options[value]

    def names(self, key: str) -> list[str]:
        value = self.left.pop(key, [])
        return [str(each) for each in (value if isinstance(value, list) else [value])]

    def steps(self, key: str, total: int) -> int:
        """TRL reads a number below 1 as a share of the run."""
        if 0 < (value := self.number(key, 0)) < 1 and total < 1:
            raise UserError(f"{self._name}: {key} is a share of the run, whose length is not known. Set max_steps.")
        return math.ceil(value * total if value < 1 else value)


def read_trl(name: str, text: str) -> dict[str, Any]:
    """Recipe keys, and perhaps OUTPUT_DIR. A key with a dot in it is russet's own, and passes through."""
    keys = _Keys(name, _parse(name, text))
    own = {key: keys.left.pop(key) for key in list(keys.left) if "." in key}
    settings = {ours: keys.left.pop(theirs) for theirs, ours in _RENAMED.items() if theirs in keys.left}
    settings |= _length(keys) | _loss(keys, settings)
    completions = keys.number("per_device_train_batch_size", 8) * keys.number("gradient_accumulation_steps", 1)
    completions = keys.number("generation_batch_size", completions * int(os.environ.get("WORLD_SIZE", 1)))
    group = _Keys(name, {"num_generations": settings.get("rollout.group_size")}).number("num_generations", 8)
    settings["train.groups_per_step"] = max(1, int(completions // max(1, group)))
    if keys.choice("use_peft", "false", {"true": True, "false": False}):
        settings |= {"train.lora_rank": keys.number("lora_r", 16), "train.lora_alpha": keys.number("lora_alpha", 32)}
    if functions := keys.names("reward_funcs"):
        paths = (each if "." in each else f"trl.rewards.{each}" for each in functions)
        settings["env.name"] = "+".join(":".join(path.rsplit(".", 1)) for path in paths)
    trackers = keys.names("report_to")
    settings |= {"log.tensorboard": True} if "tensorboard" in trackers else {}
    settings |= {"log.wandb": os.environ.get("WANDB_PROJECT", "russet")} if "wandb" in trackers else {}
    settings |= {OUTPUT_DIR: str(keys.left.pop(OUTPUT_DIR))} if OUTPUT_DIR in keys.left else {}
    if keys.left:
        log.warning("These keys of %s are ignored: %s.", name, ", ".join(keys.left))
    return settings | own


def _length(keys: _Keys) -> dict[str, Any]:
    steps, epochs = int(keys.number("max_steps", -1)), math.ceil(keys.number("num_train_epochs", 3))
    # As in TRL, max_steps wins over epochs. Without it the number of steps is unknown, since flat groups make none.
    settings: dict[str, Any] = (
        {"train.steps": steps, "data.epochs": 1000} if steps > 0 else {"train.steps": 10**9, "data.epochs": epochs}
    )
    if steps > 0:
        settings["train.schedule"] = keys.choice("lr_scheduler_type", "linear", _SCHEDULES)
    for theirs, ours in {
        "warmup_ratio": "train.warmup_steps",
        "warmup_steps": "train.warmup_steps",
        "save_steps": "train.checkpoint_every",
        "eval_steps": "eval.every",
    }.items():
        if theirs in keys.left and (steps > 0 or theirs != "warmup_ratio"):
            settings[ours] = keys.steps(theirs, steps) or settings.get(ours, 0)
    return settings


def _loss(keys: _Keys, renamed: dict[str, Any]) -> dict[str, Any]:
    loss, over = keys.choice("loss_type", "dapo", _LOSSES)
    if loss == "grpo" and keys.choice("importance_sampling_level", "token", {"token": False, "sequence": True}):
        loss = "gspo"
    settings = {"train.loss": loss, "train.average_over": over, "train.clip_low": renamed.get("train.clip_low", 0.2)}
    if loss == "cispo" and "train.clip_high" in renamed:  # There it is the cap itself, and here what is above 1.
        settings["train.clip_high"] = _Keys("epsilon_high", renamed).number("train.clip_high", 0) - 1
    return settings | {"train.scale_rewards": keys.choice("scale_rewards", "group", _SCALINGS)}


def _parse(name: str, text: str) -> dict[str, Any]:
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if isinstance(event, yaml.AliasEvent) or depth > 32:  # A few aliases can stand for gigabytes.
                raise UserError(f"{name}, line {_line(event.start_mark)}: write it with no aliases or deep nesting.")
        if not isinstance(node := yaml.compose(text, yaml.SafeLoader), yaml.MappingNode):
            raise UserError(f"{name} is not a list of `key: value` lines. Give a config of TRL's.")
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise UserError(f"{name}, line {_line(key.start_mark)}: {key.value} is set twice. Keep one.")
            seen.add(str(key.value))
        return {str(key): value for key, value in yaml.safe_load(text).items()}
    except (yaml.YAMLError, ValueError) as error:
        mark, cause = getattr(error, "problem_mark", None), getattr(error, "problem", None) or brief(error)
        raise UserError(
            f"{name}{f', line {_line(mark)}' if mark else ''}: it is not YAML ({cause}). Correct it."
        ) from None


def _line(mark: Any) -> int:
    return int(mark.line) + 1
