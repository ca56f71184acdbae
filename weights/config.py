from typing import Literal

from pydantic import Field

from russet.sections import Section


class WeightsSection(Section):
    plane: Literal["bf16"] = "bf16"
    """The form in which weights are published."""
    anchor_every: int = Field(50, ge=1, le=1000)
    """Most versions between anchors. One also comes when the deltas since the last outweigh it."""
    keep_anchors: int = Field(2, ge=1)
    """Anchors kept in the store, with every delta after the oldest of them."""
