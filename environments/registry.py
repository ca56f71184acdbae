"""Finds an environment by the name that a recipe gives it."""

import difflib
from collections.abc import Callable

from russet.environments.builtin.gsm8k import Gsm8k
from russet.environments.builtin.maths import Maths
from russet.environments.builtin.quickstart import Quickstart
from russet.environments.builtin.search import Search
from russet.environments.config import EnvSection
from russet.environments.hosting.client import RemoteEnvironment
from russet.environments.hosting.custom import Custom, named, target_of
from russet.environments.protocol import Environment, TaskInfo
from russet.environments.retrieval.index import Retriever
from russet.errors import UserError

BUILT_IN: dict[str, Callable[[EnvSection, Retriever | None], Environment]] = {
    "quickstart": lambda config, _: Quickstart(),
    "gsm8k": lambda config, _: Gsm8k(config.shaping),
    "math": lambda config, _: Maths(config),
    "search": Search,
}


def runs_user_code(config: EnvSection) -> bool:
    """Whether loading it imports something other than russet."""
    return not config.url and config.name not in BUILT_IN


def needs_retriever(config: EnvSection) -> bool:
    return not config.url and config.name == "search"


def row_checker(config: EnvSection, info: TaskInfo) -> Environment:
    """Enough of a run's environment to check rows for it. It runs nobody's code, and asks no server."""
    environment = BUILT_IN[config.name](config, None) if config.name in BUILT_IN else Environment()
    environment.info = info
    return environment


def load_environment(config: EnvSection, key: str | None = None, retriever: Retriever | None = None) -> Environment:
    """`key` is the task server's. The caller closes the environment."""
    if config.url:
        return RemoteEnvironment(config, key)
    if config.name in BUILT_IN:
        return named(BUILT_IN[config.name](config, retriever), config)
    if target_of(config.name):
        return Custom(config)
    near = difflib.get_close_matches(config.name, BUILT_IN, n=1)
    cure = f"Did you mean {near[0]}?" if near else f"Use {', '.join(BUILT_IN)}, module:object, or install its package."
    raise UserError(f"There is no environment named {config.name!r}. {cure}")
