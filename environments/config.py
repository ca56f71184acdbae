from pydantic import Field

from russet.sections import Section


class EnvSection(Section):
    name: str
    """The task: `quickstart` or `gsm8k`."""
    shaping: float = Field(0.0, ge=0, lt=1)
    """`gsm8k` only: the most that a wrong reply earns, for a last number that is near the gold."""
