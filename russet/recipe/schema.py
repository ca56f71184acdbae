"""Recipes: a TOML file or a bundled name, with `--set` on top."""

import difflib
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError
from pydantic.fields import FieldInfo

from russet.consumers.text.config import RolloutSection
from russet.environments.config import EnvSection
from russet.errors import UserError, brief
from russet.files.text import read_settings_text
from russet.models.config import ModelSection
from russet.monitoring.config import LogSection, NotifySection
from russet.producers.config import DataSection, QueueSection, VerifySection
from russet.recipe.trl import OUTPUT_DIR, read_trl
from russet.sections import Section
from russet.trainer.config import EvalSection, TrainSection
from russet.weights.config import WeightsSection
from russet.weights.planes import WeightFormat

Settings = dict[str, Any]
"""Values by dotted key."""

PATH_KEYS = ("model.name", "data.path", "data.eval_path", "env.path", "env.index")
FIXED_KEYS = (
    "seed",
    "model.name",
    "model.revision",
    "data.path",
    "data.subset",
    "data.epochs",
    "env.name",
    "data.prompt_column",
    "data.answer_column",
    "train.lora_rank",
    "train.lora_alpha",
    "weights.plane",
)
"""What a run cannot change once it has begun."""


class Recipe(Section):
    seed: int = Field(0, ge=0, lt=2**63)
    """Decides the order of prompts and the sampling. Timing still makes two runs differ."""
    model: ModelSection
    env: EnvSection
    data: DataSection = DataSection()
    rollout: RolloutSection = RolloutSection()
    train: TrainSection = TrainSection()
    eval: EvalSection = EvalSection()
    weights: WeightsSection = WeightsSection()
    queue: QueueSection = QueueSection()
    verify: VerifySection = VerifySection()
    notify: NotifySection = NotifySection()
    log: LogSection = LogSection()

    @property
    def form(self) -> WeightFormat:
        return WeightFormat(self.weights.plane, self.train.lora_rank, self.train.alpha)

    def settings(self) -> Settings:
        return dict(_flatten(self.model_dump()))


def _fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from _fields(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


KEYS = dict(_fields(Recipe))


def bundled() -> list[str]:
    return sorted(Path(each.name).stem for each in (files("russet.recipe") / "bundled").iterdir())


def read_recipe(name: str) -> Settings:
    """A file of TRL's may also give OUTPUT_DIR, which is not a recipe key."""
    path = Path(name).expanduser()
    if name in bundled() and not path.is_file():
        text = (files("russet.recipe") / "bundled" / f"{name}.toml").read_text()
        return _checked(dict(_flatten(tomllib.loads(text))), name, [Path()])
    try:
        text, trl = read_settings_text(path), path.suffix.lower() in (".yaml", ".yml")
        settings = read_trl(name, text) if trl else dict(_flatten(tomllib.loads(text)))
    except OSError as error:
        raise UserError(
            f"Cannot open the recipe {name}: {brief(error)}. Give its file, or one of: {', '.join(bundled())}."
        ) from error
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"The recipe {name} is not valid TOML: {brief(error)}. "
            "Text goes in straight quotes, and a path with backslashes in single ones."
        ) from error
    folder = {OUTPUT_DIR: settings.pop(OUTPUT_DIR)} if trl and OUTPUT_DIR in settings else {}
    return _checked(settings, name, [path.parent, Path()]) | folder


def read_overrides(assignments: Iterable[str]) -> Settings:
    settings = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise UserError(f"--set {assignment} has no value. Write it as KEY=VALUE, as in train.steps=10.")
        value = value.strip()
        quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
        settings[key.strip()] = value[1:-1] if quoted else value
    return _checked(settings, "--set", [Path()])


def build_recipe(settings: Mapping[str, Any]) -> Recipe:
    tree: dict[str, Any] = {"model": {}, "env": {}}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        if isinstance(value, bool) and KEYS[key].annotation is not bool:
            value = str(value).lower()  # Or `true` would pass for the number 1.
        if value == "" and KEYS[key].default is None:
            value = None
        (tree.setdefault(section, {}) if section else tree)[name] = value
    try:
        return Recipe.model_validate(tree)
    except ValidationError as error:
        first = error.errors()[0]
        if (key := ".".join(map(str, first["loc"]))) not in KEYS:  # A rule between a section's keys.
            raise UserError(first["msg"].removeprefix("Value error, ")) from None
        fault = "is not set" if first["type"] == "missing" else f"cannot be {first['input']!r}: {first['msg'].lower()}"
        raise UserError(f"{key} {fault}. {KEYS[key].description}") from None


def build_task(settings: Mapping[str, Any]) -> Recipe:
    """A recipe for a command that trains nothing, and so needs no model in it."""
    wanted = {key: value for key, value in settings.items() if key.startswith(("env.", "data.", "rollout."))}
    return build_recipe(wanted | {"model.name": "none"})


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _checked(settings: Settings, origin: str, bases: list[Path]) -> Settings:
    """Refuse unknown keys, and make paths absolute so that a run resumes from any folder."""
    for key, value in settings.items():
        if key not in KEYS:
            same_name = [known for known in KEYS if known.rpartition(".")[2] == key.rpartition(".")[2].lower()]
            nearest = difflib.get_close_matches(key.lower(), same_name or KEYS, n=1, cutoff=0)[0]
            raise UserError(f"{origin}: there is no recipe key {key}. Did you mean {nearest}?")
        if key in PATH_KEYS and isinstance(value, str) and value:
            found = (path for base in bases if (path := base / Path(value).expanduser()).exists())
            settings[key] = next((str(path.resolve()) for path in found), value)
    tops = re.findall(r"(?:^|\+)(\w{1,200})[\w.]*:", str(settings.get("env.name")))
    homes = (base for base in bases for top in tops if (base / f"{top}.py").is_file() or (base / top).is_dir())
    if not settings.get("env.path") and (home := next(homes, None)):
        settings["env.path"] = str(home.resolve())
    return settings
