"""Translating a YAML file of TRL's GRPO settings to recipe keys."""

import logging
import math
import os
from contextlib import suppress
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
_STEP_COUNTS = {
    "warmup_ratio": "train.warmup_steps",
    "warmup_steps": "train.warmup_steps",
    "save_steps": "train.checkpoint_every",
    "eval_steps": "eval.every",
}
_LOSSES = {
    "dapo": ("grpo", "tokens"),
    "bnpo": ("grpo", "tokens"),
    "grpo": ("grpo", "sample"),
    "dr_grpo": ("grpo", "limit"),
    "cispo": ("cispo", "tokens"),
}
"""Each of TRL's loss types as train.loss and train.average_over."""
_SCHEDULES = {"constant": "constant", "constant_with_warmup": "constant", "linear": "linear", "cosine": "cosine"}
_SCALINGS = {"group": True, "true": True, "none": False, "false": False}


class _Config:
    """The keys of one TRL file. Each is removed as it is read, so those left in `unread` were ignored."""

    def __init__(self, name: str, keys: dict[str, Any]) -> None:
        self._name = name
        self.unread = {key: value for key, value in keys.items() if value is not None}

    def number(self, key: str, default: float) -> float:
        """Take a key whose value must be a number."""
        return self.as_number(key, self.unread.pop(key, default))

    def as_number(self, key: str, value: Any) -> float:
        """Return a key's value as a finite float, or raise UserError. Text counts, since YAML reads 1e-6 as text."""
        with suppress(TypeError, ValueError, OverflowError):
            if not isinstance(value, bool) and math.isfinite(float(value)):
                return float(value)
        raise UserError(f"{self._name}: {key} is not a number. Correct it.")

    def choice(self, key: str, default: str, options: dict[str, Any]) -> Any:
        """Take a key whose value must be one of `options`, in any letter case, and return what that maps to."""
        value = str(self.unread.pop(key, default)).lower()
        if value not in options:
            raise UserError(f"{self._name}: russet has no {key} {value[:40]!r}. Use one of: {', '.join(options)}.")
        return options[value]

    def names(self, key: str) -> list[str]:
        """Take a key whose value is one name or a list of them, and return a list."""
        value = self.unread.pop(key, [])
        return [str(each) for each in (value if isinstance(value, list) else [value])]

    def steps(self, key: str, total: int) -> int:
        """Take a key that counts steps. As in TRL, a number below 1 is a share of the run's `total` steps."""
        value = self.number(key, 0)
        if 0 < value < 1 and total < 1:
            raise UserError(f"{self._name}: {key} is a share of the run, whose length is not known. Set max_steps.")
        return math.ceil(value * total if value < 1 else value)


def read_trl(name: str, text: str) -> dict[str, Any]:
    """Translate the text of a TRL file to recipe keys, plus OUTPUT_DIR if it has one, and log the keys ignored.

    A key with a dot in it is russet's own. It passes through, and wins over a translated one.
    """
    keys = _Config(name, _parse_yaml(name, text))
    own = {key: keys.unread.pop(key) for key in list(keys.unread) if "." in key}
    settings = {ours: keys.unread.pop(theirs) for theirs, ours in _RENAMED.items() if theirs in keys.unread}
    settings |= _schedule_settings(keys) | _loss_settings(keys, settings) | _tracker_settings(name, keys)
    per_device = keys.number("per_device_train_batch_size", 8) * keys.number("gradient_accumulation_steps", 1)
    completions = keys.number("generation_batch_size", per_device * int(os.environ.get("WORLD_SIZE", 1)))
    group_size = keys.as_number("num_generations", settings.get("rollout.group_size", 8))
    settings["train.groups_per_step"] = max(1, int(completions // max(1, group_size)))
    settings["train.reuse"] = keys.number("num_iterations", 1)
    if keys.choice("use_peft", "false", {"true": True, "false": False}):
        settings |= {"train.lora_rank": keys.number("lora_r", 16), "train.lora_alpha": keys.number("lora_alpha", 32)}
    if functions := keys.names("reward_funcs"):
        paths = (each if "." in each else f"trl.rewards.{each}" for each in functions)
        settings["env.name"] = "+".join(":".join(path.rsplit(".", 1)) for path in paths)
    if OUTPUT_DIR in keys.unread:
        settings[OUTPUT_DIR] = str(keys.unread.pop(OUTPUT_DIR))
    if keys.unread:
        log.warning("These keys of %s are ignored: %s.", name, ", ".join(keys.unread))
    return settings | own


def _schedule_settings(keys: _Config) -> dict[str, Any]:
    """Return the recipe keys for the run's length, its learning-rate schedule, and how often it saves and scores."""
    steps = int(keys.number("max_steps", -1))
    epochs = math.ceil(keys.number("num_train_epochs", 3))
    # As in TRL, max_steps wins over epochs. Without it the number of steps is unknown, since flat groups make none.
    settings: dict[str, Any] = {"train.steps": 10**9, "data.epochs": epochs}
    if steps > 0:
        schedule = keys.choice("lr_scheduler_type", "linear", _SCHEDULES)
        settings = {"train.steps": steps, "data.epochs": 1000, "train.schedule": schedule}
    for theirs, ours in _STEP_COUNTS.items():
        if theirs in keys.unread and (steps > 0 or theirs != "warmup_ratio"):
            settings[ours] = keys.steps(theirs, steps) or settings.get(ours, 0)
    return settings


def _loss_settings(keys: _Config, renamed: dict[str, Any]) -> dict[str, Any]:
    """Return the recipe keys for the loss, its clipping and reward scaling. `renamed` holds TRL's two epsilons."""
    loss, average_over = keys.choice("loss_type", "dapo", _LOSSES)
    if loss == "grpo":
        loss = keys.choice("importance_sampling_level", "token", {"token": "grpo", "sequence": "gspo"})
    settings = {
        "train.loss": loss,
        "train.average_over": average_over,
        "train.clip_low": renamed.get("train.clip_low", 0.2),
        "train.scale_rewards": keys.choice("scale_rewards", "group", _SCALINGS),
    }
    if loss == "cispo" and "train.clip_high" in renamed:
        # TRL's epsilon_high is the cap on the ratio itself, and clip_high is the cap's distance above 1.
        settings["train.clip_high"] = keys.as_number("epsilon_high", renamed["train.clip_high"]) - 1
    return settings


def _tracker_settings(name: str, keys: _Config) -> dict[str, Any]:
    """Return the recipe keys for the trackers in `report_to`, and warn of any that russet does not have."""
    settings: dict[str, Any] = {}
    for tracker in keys.names("report_to"):
        if tracker.lower() == "tensorboard":
            settings["log.tensorboard"] = True
        elif tracker.lower() == "wandb":
            settings["log.wandb"] = os.environ.get("WANDB_PROJECT", "russet")
        elif tracker.lower() != "none":
            log.warning("%s: report_to %r is ignored. russet has tensorboard and wandb.", name, tracker[:40])
    return settings


def _parse_yaml(name: str, text: str) -> dict[str, Any]:
    """Return a YAML file's top-level keys, refusing the aliases, deep nesting and repeated keys that PyYAML allows."""
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if isinstance(event, yaml.AliasEvent) or depth > 32:  # A few aliases can expand to gigabytes.
                raise UserError(f"{_place(name, event.start_mark)}: write it with no aliases or deep nesting.")
        root = yaml.compose(text, yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise UserError(f"{name} is not a list of `key: value` lines. Give a config of TRL's.")
        seen = set()
        for key, _ in root.value:
            if str(key.value) in seen:
                raise UserError(f"{_place(name, key.start_mark)}: {key.value} is set twice. Keep one.")
            seen.add(str(key.value))
        return {str(key): value for key, value in yaml.safe_load(text).items()}
    except (yaml.YAMLError, ValueError) as error:
        place = _place(name, getattr(error, "problem_mark", None))
        cause = getattr(error, "problem", None) or brief(error)
        raise UserError(f"{place}: it is not YAML ({cause}). Correct it.") from None


def _place(name: str, mark: Any) -> str:
    """Return "FILE, line N" for a position that PyYAML gave, or just the file's name if it gave none."""
    return f"{name}, line {mark.line + 1}" if mark else name
