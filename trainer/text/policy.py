"""One step of learning, within the memory that there is and within the KL budget."""

import gc
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from russet.errors import UserError
from russet.models.devices import out_of_memory
from russet.models.network import Network
from russet.models.scoring import Continuation, likeliest, score
from russet.models.tensors import named_bits
from russet.queues.text import TextGroup
from russet.trainer.checkpoints import write_shards
from russet.trainer.config import TrainSection
from russet.trainer.ranks import Ranks, collective
from russet.trainer.text.losses import LOSSES, Tokens, kl_terms
from russet.trainer.text.master_weights import MasterWeights
from russet.trainer.text.packing import Example, examples_of, pack, size_of
from russet.weights.planes import Bits, WeightFormat

log = logging.getLogger(__name__)

KL_CLAMP = 2.0
"""No one token counts for more in the decision, since a rare token's estimate is mostly noise."""
WATCHED_SAMPLES, WATCHED_TOKENS = 8, 2048
"""How much of its batch each rank scores again after a step."""
MOST_HALVINGS = 8
ENOUGH_FOR_A_CPU = 1024
"""Tokens in a micro-batch past which a CPU computes no faster, and only takes more memory."""
_FILLER = [Example([0], [0], [True], [0.0])]
"""A micro-batch of no weight. Every rank must take part in every pass."""


class DoesNotFit(UserError):
    """One sample is too long for the trainer's memory, whatever else is done."""


@dataclass(frozen=True)
class Gradient:
    """What the backward pass found. Shares and means are over the tokens that have a loss."""

    tokens: int
    loss: float
    grad_norm: float
    entropy: float
    """The mean of minus the workers' log-probabilities, which estimates it."""
    masked_share: float
    mismatch: float
    """The mean distance between the workers' log-probabilities and the trainer's."""
    fresh_mismatch: float | None = None
    """The same, over the samples that were drawn from the trainer's present weights."""
    kl_to_start: float | None = None

    @property
    def finite(self) -> bool:
        return math.isfinite(self.grad_norm) and math.isfinite(self.loss)


@dataclass(frozen=True)
class Update:
    learning_rate: float
    kl: float | None = None
    """How far the whole step moved the model, in nats a token, with no clamp."""
    step_share: float = 1.0
    """How much of that step was kept."""


class Policy:
    def __init__(
        self,
        network: Network,
        config: TrainSection,
        temperature: float,
        max_new_tokens: int,
        form: WeightFormat | None = None,
        ranks: Ranks | None = None,
        start: Network | None = None,
    ) -> None:
        """`start` is the starting model, for a KL penalty without adapters."""
        self.network, self.ranks, self._start = network, ranks or Ranks(network.device), start
        self.masters = MasterWeights(network, form or WeightFormat(), self.ranks, config.offload_optimizer)
        self._config, self._temperature, self._max_new_tokens = config, temperature, max_new_tokens
        self.budget, self.recomputing = config.micro_batch_tokens, config.activation_checkpointing
        self._watched: list[Example] = _FILLER
        self._before = torch.zeros(1)

    def prove_fit(self, prompt_tokens: int, new_tokens: int) -> None:
        """The smoke step: the longest sample that the run allows, beside a whole gradient. It changes nothing."""
        longest, full = prompt_tokens + new_tokens, self.ranks.device.type != "cpu"

        def example(prompt: list[int], new: int) -> Example:
            return Example(prompt, [0] * new, [True] * new, [0.0] * new)

        def batches() -> list[list[Example]]:
            # A host that runs out of memory kills the process, so there a full micro-batch would only cost time.
            rest, batch = (self.budget - longest) * full, [example([0] * prompt_tokens, new_tokens)]
            for at in range(0, rest, new_tokens):  # Each has a prompt of its own, or they would be computed as one.
                batch.append(example([1 + int(digit) for digit in f"{len(batch):o}"], min(new_tokens, rest - at)))
            return [_FILLER] * self.ranks.size + [batch] * self.ranks.size

        self._within_memory(batches, longest)
        self.update(None)

    def backward(self, groups: Sequence[TextGroup], version: int = 0) -> Gradient:
        """Compute the batch's gradient. The weights, which were published as `version`, are only read."""
        examples = examples_of(groups, self._config, self._max_new_tokens, version)
        longest = max((size_of([example]) for group in examples for example in group), default=0)
        share = max(longest, -(-sum(map(size_of, examples)) // self.ranks.size))
        enough = ENOUGH_FOR_A_CPU if self.ranks.device.type == "cpu" else math.inf
        return self._within_memory(lambda: pack(examples, min(self.budget, share), enough), longest)

    @collective
    def update(self, rate: float | None) -> Update:
        """Step at this learning rate. With none, drop the gradient."""
        if rate is not None:
            self.masters.step(rate)
        self.masters.clear()
        if rate is None or not (budget := self._config.kl_budget):
            return Update(rate or 0.0)
        (raw, clamped), share = self._moved(), 1.0
        while share and not clamped <= budget:
            kept = share / 2 if share > 0.5**MOST_HALVINGS else 0.0
            self.masters.take_back(share - kept)
            share, clamped = kept, self._moved()[1]
        return Update(rate, raw if math.isfinite(raw) else None, share)

    def score(self, group: TextGroup) -> np.typing.NDArray[np.float32]:
        """The log-probabilities of a group's own tokens, end to end."""
        examples = [
            Example(group.experience.prompt_tokens, each.tokens.tolist(), each.mask.tolist(), [])
            for each in group.experience.samples
        ]
        order, batches = {id(each): place for place, each in enumerate(examples)}, pack([examples], self.budget)
        scored: dict[int, Tensor] = {}
        for batch in batches:
            parts = self._score(batch).split([sum(each.mask) for each in batch])
            scored |= {order[id(each)]: part for each, part in zip(batch, parts, strict=True)}
        return torch.cat([scored[place] for place in range(len(examples))]).cpu().numpy()

    @collective
    def likeliest(self, tokens: list[int], positions: int, count: int) -> tuple[Tensor, Tensor]:
        return likeliest(self.network, tokens, positions, count)

    def plane(self) -> Iterator[tuple[str, Bits]]:
        """Each tensor as it is published, made on the trainer's device one parameter at a time."""
        for name in self.masters.published:
            yield from named_bits(name, self._encoded(name))

    def state(self) -> dict[str, Tensor]:
        """Everything that this rank's next step depends on, by name."""
        return self.masters.state() | ({"random/cpu": torch.get_rng_state()} if self.ranks.rank == 0 else {})

    def restore(self, key: str, tensor: Tensor) -> None:
        """Take back one entry of any rank's `state`."""
        if key == "random/cpu":
            torch.set_rng_state(tensor)
        elif not key.startswith("random/"):
            self.masters.restore(key, tensor)

    @collective
    def save(self, folder: Path) -> list[dict[str, str] | str]:
        """For each rank, its shards' digests, or why it could not write them."""
        return self.ranks.all_gather_object(write_shards(folder, self.state(), self.ranks.rank))

    @collective
    def _encoded(self, name: str) -> list[Tensor]:
        return self.masters.encoded(name)

    @collective
    def _score(self, examples: list[Example]) -> Tensor:
        with torch.no_grad():
            return score(self.network, [each.continuation for each in examples], self._temperature)

    def _within_memory(self, batches: Callable[[], list[list[Example]]], longest: int) -> Gradient:
        while True:
            try:
                return self._backward(batches(), self.recomputing)
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
            # Out here, the failed pass's tensors are no longer held by its traceback.
            self.masters.clear()
            gc.collect()
            torch.cuda.empty_cache()
            if self.ranks.size > 1:  # One rank cannot leave a pass that the others are in the middle of.
                raise UserError(
                    "A rank ran out of memory. Lower train.micro_batch_tokens, or set train.activation_checkpointing."
                )
            if self.budget > longest:
                self.budget = max(longest, self.budget // 2)
                log.warning("Out of memory. Trying again with micro-batches of %d tokens.", self.budget)
            elif not self.recomputing:
                self.recomputing = True
                log.warning("Out of memory. Trying again with activation checkpointing.")
            else:
                raise DoesNotFit(
                    f"The trainer has no memory for one sample of {longest} tokens. Lower rollout.max_new_tokens, set "
                    "train.offload_optimizer or train.lora_rank, or use more GPUs."
                )

    @collective
    def _backward(self, batches: list[list[Example]], recomputing: bool) -> Gradient:
        ranks, self.network.recomputing = self.ranks, recomputing
        self.masters.clear()
        sums = torch.zeros(8, device=ranks.device)
        for turn, first in enumerate(range(0, max(1, len(batches)), ranks.size)):
            examples = batches[first + ranks.rank] if first + ranks.rank < len(batches) else _FILLER
            logprobs, figures = self._accumulate(examples)
            sums += figures
            if turn == 0:
                self._watch(examples, logprobs)
        norm = self.masters.clip(self._config.max_grad_norm)
        tokens, loss, surprise, masked, distance, fresh, fresh_distance, drift = ranks.all_reduce(sums).tolist()
        count = max(tokens, 1)
        means = (surprise / count, masked / count, distance / count, fresh_distance / fresh if fresh else None)
        return Gradient(int(tokens), loss, norm, *means, drift / count if self._config.kl_penalty else None)

    def _accumulate(self, examples: list[Example]) -> tuple[Tensor, Tensor]:
        config, device, continuations = self._config, self.ranks.device, [each.continuation for each in examples]
        start = self._start_logprobs(continuations) if config.kl_penalty else None
        logprobs = score(self.network, continuations, self._temperature)
        claimed = torch.tensor([value for each in examples for value in each.logprobs], device=device)
        sample = torch.repeat_interleave(torch.tensor([len(each.logprobs) for each in examples], device=device))
        by_sample = torch.tensor([(each.advantage, each.weight, each.fresh) for each in examples], device=device)
        advantage, weight, fresh = by_sample[sample].T
        losses, masked = LOSSES[config.loss](Tokens(logprobs, claimed, advantage, sample), config)
        drift = torch.zeros_like(losses) if start is None else kl_terms(logprobs, start)
        loss = ((losses + config.kl_penalty * drift) * weight).sum()
        (loss * self.ranks.size).backward()  # FSDP averages the ranks' gradients.
        self.masters.collect()
        with torch.no_grad():
            distance, real = (logprobs - claimed).abs(), weight > 0
            terms = (real, loss, -claimed * real, masked & real, distance * real, fresh, fresh * distance, drift * real)
            return logprobs.detach(), torch.stack([term.float().sum() for term in terms])

    def _start_logprobs(self, continuations: list[Continuation]) -> Tensor:
        with torch.no_grad(), self.network.without_adapters():
            return score(self._start or self.network, continuations, self._temperature)

    def _watch(self, examples: list[Example], logprobs: Tensor) -> None:
        sizes = np.cumsum([len(each.tokens) for each in examples[:WATCHED_SAMPLES]])
        self._watched = examples[: max(1, int((sizes <= WATCHED_TOKENS).sum()))]
        self._before = logprobs[: sum(len(each.logprobs) for each in self._watched)]

    def _moved(self) -> tuple[float, float]:
        """The KL from before the step to now, on the watched tokens: raw, and with each token's term clamped."""
        with torch.no_grad():
            after = score(self.network, [each.continuation for each in self._watched], self._temperature)
        terms = kl_terms(self._before, after)
        sums = torch.stack([torch.ones_like(terms), terms, terms.clamp(-KL_CLAMP, KL_CLAMP)]).sum(1)
        count, raw, clamped = self.ranks.all_reduce(sums * (self._watched[0].weight > 0)).tolist()
        return raw / max(count, 1), clamped / max(count, 1)
