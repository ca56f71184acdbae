"""The float32 master weights, their optimiser, and one step of learning."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from russet.errors import UserError
from russet.models.devices import compute_dtype, out_of_memory
from russet.models.network import Network
from russet.models.scoring import Continuation, score
from russet.queues.records import Group
from russet.trainer.config import TrainSection
from russet.trainer.losses import dppo
from russet.trainer.packing import Example, pack


@dataclass(frozen=True)
class Gradient:
    """What the backward pass found. Shares and means are over the tokens that have an advantage."""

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

    @property
    def finite(self) -> bool:
        return math.isfinite(self.grad_norm) and math.isfinite(self.loss)


class Learner:
    """The network computes with the published values, and its gradient goes to the masters.

    A step is far smaller than the gap between two bfloat16 values, so the masters run ahead of what is
    published. Computing from them would train a model that no worker samples and no user gets.
    """

    def __init__(self, network: Network, config: TrainSection, temperature: float, max_new_tokens: int) -> None:
        """Takes the float32 weights of `network` as its masters."""
        self.network = network
        self.masters = {name: parameter.detach() for name, parameter in network.parameters.items()}
        for name, parameter in network.parameters.items():
            parameter.data = self.masters[name].to(torch.bfloat16).to(compute_dtype(network.device))
            parameter.register_post_accumulate_grad_hook(functools.partial(_pass_on, self.masters[name]))
        self._config, self._temperature, self._max_new_tokens = config, temperature, max_new_tokens
        self._optimiser = torch.optim.Adam(self.masters.values(), config.learning_rate, fused=True)

    def backward(self, groups: Sequence[Group], version: int = 0) -> Gradient:
        """Compute the batch's gradient. The weights, which were published as `version`, are only read."""
        self._optimiser.zero_grad()
        # Dr. GRPO's constant divisor: no sample weighs more for being short, or for its place in a micro-batch.
        divisor = sum(len(group.samples) for group in groups) * self._max_new_tokens
        sums = torch.zeros(7, device=self.network.device)
        try:
            for examples in pack(groups, self._config.micro_batch_tokens):
                sums += self._accumulate(examples, divisor, version)
        except RuntimeError as error:
            if not out_of_memory(error):
                raise
            self._optimiser.zero_grad()
            raise UserError(
                "The trainer ran out of memory. Lower train.micro_batch_tokens or rollout.max_new_tokens, and resume."
            ) from None
        norm = torch.nn.utils.clip_grad_norm_(self.masters.values(), self._config.max_grad_norm)
        tokens, loss, surprise, masked, distance, fresh, fresh_distance = sums.tolist()
        count = max(tokens, 1)
        means = (surprise / count, masked / count, distance / count, fresh_distance / fresh if fresh else None)
        return Gradient(int(tokens), loss, float(norm), *means)

    def update(self, gradient: Gradient) -> None:
        # With no gradient at all, Adam's momentum would still move the weights.
        if gradient.finite and gradient.grad_norm > 0:
            self._optimiser.step()
            for name in self.masters:
                self._round(name)
        self._optimiser.zero_grad()

    def _accumulate(self, examples: list[Example], divisor: int, version: int) -> Tensor:
        device, samples = self.network.device, [example.sample for example in examples]
        continuations = [Continuation(each.prompt, each.sample.tokens, each.sample.mask) for each in examples]
        logprobs = score(self.network, continuations, self._temperature)
        claimed = torch.from_numpy(np.concatenate([sample.logprobs[sample.mask] for sample in samples])).to(device)
        by_sample = [(example.advantage, example.version == version) for example in examples]
        by_token = np.repeat(by_sample, [sample.mask.sum() for sample in samples], axis=0)
        advantage, fresh = torch.tensor(by_token, dtype=torch.float32, device=device).T
        losses, masked = dppo(logprobs, claimed, advantage)
        loss = losses.sum() / divisor
        loss.backward()
        with torch.no_grad():
            distance = (logprobs - claimed).abs()
            terms = (torch.ones_like(claimed), loss, -claimed, masked.float(), distance, fresh, fresh * distance)
            return torch.stack([term.sum() for term in terms])

    def state(self) -> dict[str, Tensor]:
        """Everything that the next step depends on, by name."""
        state = {"random/cpu": torch.get_rng_state()}
        if self.network.device.type == "cuda":
            state["random/cuda"] = torch.cuda.get_rng_state(self.network.device)
        for name, master in self.masters.items():
            state[f"weights/{name}"] = master
            state |= {f"{key}/{name}": value for key, value in self._optimiser.state.get(master, {}).items()}
        return state

    def restore(self, key: str, tensor: Tensor) -> None:
        """Take back one entry of `state`."""
        kind, _, name = key.partition("/")
        if key == "random/cpu":
            torch.set_rng_state(tensor)
        elif kind == "random":
            if self.network.device.type == name == "cuda":
                torch.cuda.set_rng_state(tensor, self.network.device)
        elif kind == "weights":
            self.masters[name].copy_(tensor)
            self._round(name)
        else:
            self._optimiser.state[self.masters[name]][kind] = tensor.to(self.network.device, copy=True)

    def _round(self, name: str) -> None:
        self.network.parameters[name].detach().copy_(self.masters[name].to(torch.bfloat16))


def _pass_on(master: Tensor, parameter: Tensor) -> None:
    """Micro-batches add up in float32, whatever the network computes in."""
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None
