from typing import Literal

from pydantic import Field

from russet.sections import Section


class TrainSection(Section):
    steps: int = Field(100, ge=1, le=10**9)
    """The run finishes after this many steps."""
    target_reward: float | None = None
    """The run also finishes after a step whose mean reward reaches this."""
    groups_per_step: int = Field(16, ge=1, le=1 << 20)
    """Groups in a step. Flat ones do not count."""
    learning_rate: float = Field(1e-6, gt=0, le=1)
    """Adam's, held constant."""
    max_grad_norm: float = Field(1.0, gt=0)
    """A longer gradient is scaled down to this."""
    loss: Literal["dppo"] = "dppo"
    """The policy loss."""
    lora_rank: int = Field(0, ge=0, le=0)
    """0 trains every weight, which is the only choice."""
    max_staleness: int = Field(2, ge=0, le=1000)
    """Most steps between the weights that began a group and the step that trains on it."""
    max_idle: float = Field(1800.0, gt=0)
    """Seconds with prompts waiting but no usable group, or with a failing store, after which the run ends."""
    checkpoint_every: int = Field(25, ge=0)
    """Steps between checkpoints. 0 makes one only at the end."""
    micro_batch_tokens: int = Field(4096, ge=1)
    """Most tokens in one forward pass, a shared prompt counting once. Lower it to use less memory."""


class EvalSection(Section):
    prompts: int = Field(200, ge=0)
    """Most held-out prompts to score. 0 turns evaluation off."""
    every: int = Field(25, ge=0)
    """Steps between evaluations. 0 evaluates only at the start and the end."""
    timeout: float = Field(1800.0, gt=0)
    """Seconds after which an evaluation ends with what it has, marked as partial."""
