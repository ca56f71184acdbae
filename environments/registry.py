"""Finds an environment by the name that a recipe gives it."""

import difflib
from collections.abc import Callable

from russet.environments.config import EnvSection
from russet.environments.gsm8k import Gsm8k
from russet.environments.protocol import Environment
from russet.environments.quickstart import Quickstart
from russet.errors import UserError

BUILT_IN: dict[str, Callable[[EnvSection], Environment]] = {
    "quickstart": lambda _: Quickstart(),
    "gsm8k": lambda config: Gsm8k(config.shaping),
}


def load_environment(config: EnvSection) -> Environment:
    if config.name not in BUILT_IN:
        near = difflib.get_close_matches(config.name, BUILT_IN, n=1)
        cure = f"Did you mean {near[0]}?" if near else f"Use one of: {', '.join(BUILT_IN)}."
        raise UserError(f"There is no environment named {config.name!r}. {cure}")
    return BUILT_IN[config.name](config)
