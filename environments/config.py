"""The recipe's `env` section, and which of its keys decide rewards."""

from typing import Any, Literal

from pydantic import Field

from russet.sections import Section


class EnvSection(Section):
    name: str
    """The task: `quickstart`, `gsm8k`, `math`, `search`, or your own as `module:object` or an entry point."""
    path: str = ""
    """A folder that holds your module. Empty: the recipe's folder, or the current one."""
    url: str = ""
    """A `russet serve` that runs the environment, so that workers need none of its code."""
    max_turns: int = Field(4, ge=1, le=1000)
    """Most turns that the model takes, in `search` or your own class."""
    tool_format: Literal["auto", "tags"] = "auto"
    """`auto` offers tools through the model's chat template where it has a way, and else as plain tags."""
    timeout: float | None = Field(None, gt=0, le=86_400)
    """Seconds for one call. Unset: 5 to compare a `math` answer, and 300 for your own code or a server."""
    processes: int = Field(2, ge=1, le=32)
    """Most processes in which a machine runs `math` comparisons or your own code."""
    regrade: bool = True
    """Whether verification grades samples again. Turn it off for a grader that is random or costly."""
    shaping: float = Field(0.0, ge=0, lt=1)
    """`gsm8k` and `search`: the most that a wrong reply earns for coming near."""
    reward_right: float = 1.0
    """`math`: for a right answer."""
    reward_wrong: float = 0.0
    """`math`: for a wrong answer."""
    reward_blank: float = -0.5
    """`math`: for a call with no answer in it."""
    reward_wrong_tool: float = -0.5
    """`math`: for a call to another tool."""
    reward_no_call: float = -1.0
    """`math`: for no call, or one that cannot be read."""
    index: str = ""
    """`search`: the folder that `russet index` wrote, or the digest of one that it published."""
    retriever_url: str = ""
    """`search`: a `russet serve search` with that index, for workers that have no room for it."""
    passages: int = Field(3, ge=1, le=100)
    """`search`: how many passages a query returns."""


GRADING_KEYS = {"max_turns", "shaping", "passages", *(key for key in EnvSection.model_fields if "reward" in key)}
"""The keys that change what a sample sees or earns."""
DEFAULT_CALL_TIMEOUT = 300.0
"""Seconds for one call to a user's code or to a task server, where `env.timeout` is unset."""

# The grading keys of release 0.1.0. This list never changes.
_FIRST_GRADING_KEYS = """max_turns shaping passages
    reward_right reward_wrong reward_blank reward_wrong_tool reward_no_call"""


def grading_settings(config: EnvSection) -> dict[str, Any]:
    """Return the grading keys and their values, for `TaskInfo.settings`.

    A key newer than 0.1.0 is left out while it is at its default, since a 0.1.0 peer compares the whole dict.
    """
    changed = config.model_dump(exclude_defaults=True)
    return config.model_dump(include=GRADING_KEYS & {*_FIRST_GRADING_KEYS.split(), *changed})
