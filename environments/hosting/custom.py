"""The user's own environment. Its code is imported only in processes of its own."""

import inspect
import pkgutil
import re
import sys
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import xxhash

from russet.environments.config import GRADING_KEYS, PATIENT_TIMEOUT, EnvSection
from russet.environments.hosting.adapters import adapt
from russet.environments.hosting.calls import Failed, Json, Proxy, Request, answer
from russet.environments.hosting.isolation import Handler, Isolated
from russet.environments.protocol import Environment, TaskInfo
from russet.errors import UserError, brief

ENTRY_POINTS = "russet.environments"


def target_of(name: str) -> str | None:
    """The `module:object` that a name stands for, or several with + between."""
    if re.fullmatch(r"[\w.]+:[\w.]+(\+[\w.]+:[\w.]+)*", name):
        return name
    return next((point.value for point in entry_points(group=ENTRY_POINTS, name=name)), None)


def named(environment: Environment, config: EnvSection, **more: Any) -> Environment:
    fields = {"name": config.name, "settings": config.model_dump(include=GRADING_KEYS)}
    environment.info = environment.info.model_copy(update=fields | more)
    return environment


class Custom(Proxy):
    def __init__(self, config: EnvSection) -> None:
        self._timeout = config.timeout or PATIENT_TIMEOUT
        self._processes = Isolated(host, config.model_dump(), config.processes)
        try:
            if "error" in (answered := self.send("task_info", {})):
                raise Failed(answered["error"])
        except Failed as error:
            self.close()
            raise UserError(f"The environment {config.name} cannot be loaded: {error}.") from error
        self.info = TaskInfo.model_validate(answered)

    def send(self, route: str, request: Json) -> Json:
        try:
            return dict(self._processes.call([route, request], self._timeout))
        except TimeoutError as error:
            raise Failed(f"{error}. Raise env.timeout if it needs longer") from error
        except ChildProcessError as error:
            raise Failed(str(error)) from error

    def close(self) -> None:
        self._processes.close()


def host(settings: Json) -> Handler:
    try:
        environment = _load(EnvSection.model_validate(settings))
    except Exception as error:
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {brief(error)}"
        cure = "Install it, or give its folder" if isinstance(error, ImportError) else "Correct it"
        return lambda _: {"error": f"{cause}. {cure}"}

    def handle(call: list[Any]) -> Json:
        route, request = call
        return environment.info.model_dump() if route == "task_info" else answer(environment, route, Request(**request))

    return handle


def _load(config: EnvSection) -> Environment:
    target = target_of(config.name)
    assert target
    if config.path:
        sys.path.append(config.path)  # Last, so that a user's own types.py or random.py shadows nothing.
    found, versions = [], []
    for each in target.split("+"):
        found.append(pkgutil.resolve_name(each))
        versions.append(str(getattr(found[-1], "version", None) or _source_digest(each, found[-1])))
    return named(adapt(found if len(found) > 1 else found[0], config.max_turns), config, version="+".join(versions))


def _source_digest(target: str, found: object) -> str:
    """Of the module that is named and the one that defines the object, each with the whole of its package."""
    digest, named_module = xxhash.xxh3_64(), target.partition(":")[0]
    defining = (
        getattr(found, "__module__", named_module)
        if inspect.isfunction(found) or inspect.isclass(found)
        else named_module
    )
    for module in dict.fromkeys((named_module, defining)):
        top = sys.modules[module.partition(".")[0]]
        path = Path(getattr(top, "__file__", None) or sys.modules[module].__file__ or "")
        for file in sorted(path.parent.rglob("*.py")) if path.name == "__init__.py" else [path]:
            digest.update(file.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()
