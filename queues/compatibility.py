"""Letting workers of different releases serve one run.

A *feature* is anything in a run that release 0.1.0 does not know: a key of the spec, a workload, a built-in
environment or a verdict. A spec leaves out each newer key that is at its default, so a run that uses no feature looks
the same to every release. Each worker lists its features in its heartbeat, and is refused by name if the spec uses one
that it lacks.

A new key needs no entry here, only a default that keeps 0.1.0's behaviour.
"""

from collections.abc import Collection, Iterable
from typing import Any

from pydantic import BaseModel

FIRST_RELEASE = "0.1.0"
"""The release of a worker whose heartbeat names none."""
NEWER_ENVIRONMENTS = ("extract",)
"""The built-in environments that were added after 0.1.0. A spec does not say which names are built in."""
PINNING = "pinning"
"""The feature of a worker that keeps its weights while it holds a held-out prompt. No run requires it."""

# What 0.1.0 knows. These lists never change.
_SPEC_KEYS = """format run model revision files plane lora_rank lora_alpha vocabulary context stop_ids group_size
    max_new_tokens temperature env env_info index_bytes probe"""
_ENV_KEYS = """name path url max_turns tool_format timeout processes regrade shaping reward_right reward_wrong
    reward_blank reward_wrong_tool reward_no_call index retriever_url passages"""
_ENV_INFO_KEYS = "name version settings tools max_turns verbatim index"
_VERDICTS = """trained flat stale superseded duplicate wrong_size wrong_spec malformed too_long env_error bad_reward
    bad_logprobs"""
_KNOWN_TO_ALL = frozenset(
    [
        "workload=text",
        *_SPEC_KEYS.split(),
        *(f"env.{key}" for key in _ENV_KEYS.split()),
        *(f"env_info.{key}" for key in _ENV_INFO_KEYS.split()),
        *(f"verdict={verdict}" for verdict in _VERDICTS.split()),
    ]
)


def features_among(names: Iterable[str], prefix: str = "") -> set[str]:
    """Return the names, each with `prefix` before it, that 0.1.0 does not know."""
    return {prefix + name for name in names} - _KNOWN_TO_ALL


def without_unused_features(model: BaseModel, fields: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return `fields`, a dump of `model`, without the keys newer than 0.1.0 that are at their defaults."""
    unused = {
        name
        for name, field in type(model).model_fields.items()
        if prefix + name not in _KNOWN_TO_ALL and getattr(model, name) == field.get_default(call_default_factory=True)
    }
    return {name: value for name, value in fields.items() if name not in unused}


def upgrade_notice(missing: Collection[str], release: str, engine: str) -> str:
    """Word the refusal of a worker that lacks features: which ones, and the command that upgrades it."""
    extra = f"[{engine}]" if engine in ("mlx", "torch") else ""
    return (
        f"the run uses {', '.join(sorted(missing))}, which russet {release} lacks. "
        f"Upgrade it, in a copy of the trainer's russet: pip install --upgrade '.{extra}'"
    )
