"""The recipe's `[rollout]` section."""

from pydantic import Field

from russet.sections import Section


class RolloutSection(Section):
    """How workers sample each prompt."""

    group_size: int = Field(8, ge=2, le=1024)
    """Samples for each prompt. Learning compares them with one another, so it takes at least two."""
    max_new_tokens: int = Field(512, ge=1, le=1 << 20)
    """The longest sample, tool output included. One that is cut here is graded as it stands."""
    max_prompt_tokens: int | None = Field(None, ge=1)
    """A longer prompt is set aside as failed. Unset: any that leaves room in the model's context."""
    temperature: float = Field(1.0, ge=0.01, le=10)
    """Of training samples. There is no top-p or top-k; evaluation is greedy."""
