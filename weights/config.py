"""The recipe's `[weights]` section."""

from typing import Literal

from pydantic import Field

from russet.sections import Section


class WeightsSection(Section):
    """The format in which weights are published, and how many versions the store keeps."""

    plane: Literal["bf16", "int8g64"] = "bf16"
    """The number format in which weights are published: `bf16`, or `int8g64` at about half the size."""
    anchor_every: int = Field(50, ge=1, le=1000)
    """The most versions between anchors (full copies). One also comes once the deltas since the last outweigh it."""
    keep_anchors: int = Field(2, ge=1)
    """The number of anchors that the store keeps, along with every delta after the oldest of them."""
