"""The recipe's `[train]` and `[eval]` sections."""

from typing import Literal, Self

from pydantic import Field, model_validator

from russet.queues.summary import HIGHEST_MAX_STALENESS
from russet.sections import Section

CEILINGS = {"full": 1e-4, "LoRA": 1e-3}
"""The default of `max_learning_rate`, for each kind of training."""


class TrainSection(Section):
    """How long the run trains, and its loss, optimiser, checkpoints and use of memory."""

    steps: int = Field(100, ge=1, le=10**9)
    """The run finishes after this many steps."""
    epochs_share: float | None = Field(None, gt=0, le=1)
    """If set, `train.steps` is at most the steps that this share of `data.epochs` would fill if no group were flat."""
    target_reward: float | None = None
    """If set, the run also finishes after the first step whose mean reward reaches this, even by a lucky batch."""
    groups_per_step: int = Field(16, ge=1, le=1 << 20)
    """The number of groups in a step's batch. Flat groups, whose rewards are all equal, do not count."""
    reuse: int = Field(2, ge=1, le=100)
    """The most times that a group is trained on. Each step makes this many updates from its batch."""
    learning_rate: float = Field(1e-6, gt=0, le=1)
    """The peak learning rate of the Adam optimiser."""
    max_learning_rate: float | None = Field(None, gt=0)
    """A learning rate above this is refused. If unset, it is 1e-4, or 1e-3 with LoRA."""
    warmup_steps: int = Field(0, ge=0)
    """The number of steps over which the learning rate rises to its peak."""
    warmup_share: float = Field(0.0, ge=0, lt=1)
    """If above 0, the warm-up is this share of the run's steps, in place of `train.warmup_steps`."""
    schedule: Literal["constant", "cosine", "linear"] = "constant"
    """After the warm-up, the rate stays `constant`, or decays towards 0 at `train.steps`: `cosine` or `linear`."""
    final_rate_share: float = Field(0.0, ge=0, le=1)
    """The share of the peak learning rate at which the decay ends, in place of 0."""
    adam_beta1: float = Field(0.9, ge=0, lt=1)
    """The decay rate of Adam's mean gradient."""
    adam_beta2: float = Field(0.999, ge=0, lt=1)
    """The decay rate of Adam's mean squared gradient."""
    adam_epsilon: float = Field(1e-8, gt=0)
    """What Adam adds to its divisor."""
    weight_decay: float = Field(0.0, ge=0)
    """As in AdamW, each update shrinks every trained matrix by this times the learning rate."""
    max_grad_norm: float = Field(1.0, gt=0)
    """A gradient with a larger norm is scaled down to this norm."""
    loss: Literal["dppo", "grpo", "gspo", "cispo"] = "dppo"
    """The policy loss: `dppo`, `grpo`, `gspo` or `cispo`."""
    clip_low: float | None = Field(None, gt=0, le=1)
    """The importance ratio is clipped at 1 minus this. If unset, it is 0.2 for `grpo` and 0.03 for `gspo`."""
    clip_high: float | None = Field(None, gt=0)
    """The importance ratio is clipped at 1 plus this. If unset, it equals `train.clip_low`, or 4 for `cispo`."""
    dual_clip: float = Field(3.0, gt=1)
    """In `grpo` and `gspo`, a sample with a negative advantage gives no gradient once its ratio is above this."""
    average_over: Literal["limit", "tokens", "sample"] | None = None
    """The divisor of a sample's loss: the length `limit`, the batch's mean `tokens`, or its own `sample` length."""
    scale_rewards: bool = False
    """Whether to divide advantages by the standard deviation of their group's rewards."""
    mask_truncated: bool = False
    """Whether a sample that runs out of tokens has no loss. Its reward still counts in its group's advantages."""
    kl_penalty: float = Field(0.0, ge=0)
    """The weight of a penalty on the KL divergence from the starting model."""
    kl_budget: float = Field(0.2, ge=0)
    """A step whose KL is over this many nats a token is halved until it is within it. 0 turns the check off."""
    lora_rank: int = Field(0, ge=0, le=1024)
    """The rank of the LoRA adapters to train. With 0, every weight is trained."""
    lora_alpha: float | None = Field(None, gt=0)
    """An adapter's output is scaled by this value divided by the rank. If unset, it is twice the rank."""
    max_staleness: int | None = Field(None, ge=0, le=HIGHEST_MAX_STALENESS)
    """The most steps old that a group may be when it is trained on. If unset, the bound follows the measured drift."""
    max_idle: float = Field(1800.0, gt=0)
    """The run ends after this many seconds with prompts waiting but no usable group, or with a failing store."""
    checkpoint_every: int = Field(25, ge=0)
    """The number of steps between checkpoints. With 0, the only checkpoint is at the end."""
    checkpoint_share: float = Field(0.0, ge=0, lt=1)
    """If above 0, checkpoints are this share of the run's steps apart, in place of `train.checkpoint_every`."""
    upload_checkpoints: bool | None = None
    """Whether to copy each checkpoint to the store. If unset, it is copied only when the store is a bucket."""
    micro_batch_tokens: int = Field(4096, ge=1)
    """The most tokens in one forward pass, counting a shared prompt once. It is lowered to fit the free memory."""
    activation_checkpointing: bool = False
    """Whether to recompute layers in the backward pass to save memory. It turns itself on if memory is short."""
    offload_optimizer: bool = False
    """Whether to keep the float32 weights, their gradients and Adam's state in host memory instead of on the GPU."""

    @model_validator(mode="after")
    def _refuse_high_learning_rate(self) -> Self:
        kind = "LoRA" if self.lora_rank else "full"
        if self.learning_rate > (ceiling := self.max_learning_rate or CEILINGS[kind]):
            raise ValueError(
                f"train.learning_rate={self.learning_rate:g} is above the ceiling of {ceiling:g}, past which {kind} "
                "training tends to wreck a model. Lower it, or raise train.max_learning_rate."
            )
        return self

    @property
    def alpha(self) -> float:
        """`lora_alpha`, or its default of twice the rank."""
        return self.lora_alpha or 2.0 * self.lora_rank


class EvalSection(Section):
    """How often the held-out prompts are scored, and how many of them."""

    prompts: int = Field(200, ge=0)
    """The most held-out prompts to score. 0 turns evaluation off."""
    every: int = Field(25, ge=0)
    """The number of steps between evaluations. With 0, the run is evaluated only at its start and its end."""
    every_share: float = Field(0.0, ge=0, lt=1)
    """If above 0, evaluations are this share of the run's steps apart, in place of `eval.every`."""
    timeout: float = Field(1800.0, gt=0)
    """After this many seconds, an evaluation ends with the answers that it has, and is marked as partial."""
    keep_best: bool = True
    """Whether the store keeps the version with the best held-out score, and the run writes it to `best/` as it ends."""
