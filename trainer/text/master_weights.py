"""This rank's rows of the float32 master weights, their optimiser, and their published form.

The network computes with the published values, and its gradient comes here. A step is far smaller than the gap
between two published values, so the masters run ahead. Computing from them would train a model that no worker
samples and no user gets.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from russet.models.network import Network, local
from russet.models.quantising import Grid
from russet.models.tensors import as_bfloat16, encoded, is_quantised
from russet.runtime import keep_freed_memory
from russet.trainer.ranks import Ranks
from russet.weights.planes import WeightFormat

MOMENTS = ("exp_avg", "exp_avg_sq")
EMBEDDINGS = "model.embed_tokens.weight"
CHUNK = 1 << 22
"""Weights rounded at once. A larger temporary would be fresh memory each time."""


class MasterWeights:
    def __init__(self, network: Network, form: WeightFormat, ranks: Ranks, offload: bool) -> None:
        """Takes the trainable weights of `network`, which is still whole and on the CPU, and then places it."""
        self._network, self._ranks = network, ranks
        home = torch.device("cpu") if offload else ranks.device
        trained = {name: parameter for name, parameter in network.parameters.items() if parameter.requires_grad}
        self._totals = {name: len(parameter) for name, parameter in trained.items()}
        self.values = {
            name: parameter.detach()[ranks.rows(len(parameter))].to(home, torch.float32, copy=True)
            for name, parameter in trained.items()
        }
        self._grids = {
            name: Grid.fit(self.values[name]) for name, each in trained.items() if is_quantised(form, name, each.shape)
        }
        self._earlier = self._grids
        del trained
        if ranks.device.type == "cpu":
            keep_freed_memory()
        network.place(ranks.device, ranks.size)
        self._round()
        self._lookups = network.split_tied_gradient() if ranks.size == 1 and ranks.device.type == "cpu" else None
        for name, master in self.values.items() if ranks.size == 1 else ():
            # Each gradient moves over as soon as it is made, so that they never all exist twice.
            network.parameters[name].register_post_accumulate_grad_hook(functools.partial(_pass_on, master))
        self._optimiser = torch.optim.Adam(self.values.values(), fused=True)
        for master in self.values.values():  # Now, so that the smoke step meets the memory of a real one.
            moments = {kind: torch.zeros_like(master) for kind in MOMENTS}
            self._optimiser.state[master] = {"step": torch.zeros((), device=home), **moments}

    @property
    def published(self) -> list[str]:
        """What each version has: adapters alone, or else the whole model."""
        adapted = len(self.values) < len(self._network.parameters)
        # In the order that workers apply a delta in, so that they can drop each of its frames soon after decoding it.
        return sorted([*self.values, *(() if adapted else self._network.fixed)])

    def collect(self) -> None:
        """After a micro-batch. They add up in float32, whatever the network computes in."""
        for name, master in self.values.items():
            _pass_on(master, self._network.parameters[name])
        if self._lookups is not None:
            _pass_on(self.values[EMBEDDINGS], self._lookups)

    def clear(self) -> None:
        for name, master in self.values.items():
            master.grad = self._network.parameters[name].grad = None
        if self._lookups is not None:
            self._lookups.grad = None

    def clip(self, longest: float) -> float:
        """Returns the gradient's norm before clipping."""
        gradients = [master.grad for master in self.values.values() if master.grad is not None]
        norm = self._ranks.all_reduce(torch.nn.utils.get_total_norm(gradients).cpu().double() ** 2).sqrt().float()
        if not norm <= longest:
            torch.nn.utils.clip_grads_with_norm_(self.values.values(), longest, norm)
        return float(norm)

    def step(self, rate: float) -> None:
        self._optimiser.param_groups[0]["lr"] = rate
        self._optimiser.step()
        self._moved = [master for master in self.values.values() if master.grad is not None]
        self._earlier = self._grids
        self._refit()

    def take_back(self, share: float) -> None:
        """Undo this share of the last step. Adam's state says what it was, so no copy of the weights is needed."""
        settings = self._optimiser.param_groups[0]
        for master in self._moved:
            state = self._optimiser.state[master]
            first, second = (1 - beta ** float(state["step"]) for beta in settings["betas"])
            divisor = (state["exp_avg_sq"] / second).sqrt_().add_(settings["eps"])
            master.addcdiv_(state["exp_avg"], divisor, value=share * settings["lr"] / first)
        self._refit()

    def encoded(self, name: str) -> list[Tensor]:
        """One whole parameter in its published form, on the trainer's device. Every rank takes part."""
        if name in self._network.fixed:
            return encoded(self._network.fixed[name], None)
        grid = self._grids.get(name)
        shares = encoded(self.values[name], grid) if grid else [as_bfloat16(local(self._network.parameters[name]))]
        return [self._ranks.joined(share, self._totals[name]) for share in shares]

    def state(self) -> dict[str, Tensor]:
        """All that the next step depends on. A key ends in @ and a row's number if its tensor starts there."""
        state: dict[str, Tensor] = {}
        for name in self.published:
            start = self._ranks.rows(self._totals.get(name, 0)).start
            for kind, tensor in self._entries(name):
                if self._ranks.rank == 0 or (tensor.ndim and name in self.values and len(tensor)):
                    state[f"{kind}/{name}{f'@{start}' if start else ''}"] = tensor
        return state

    def restore(self, key: str, tensor: Tensor) -> None:
        """Take this rank's rows from one entry of any rank's `state`. Call `restored` after the last."""
        kind, _, rest = key.partition("/")
        name, _, first = rest.partition("@")
        target = dict(self._entries(name))[kind]
        if not tensor.ndim or name not in self.values:
            target.copy_(tensor)
            return
        mine, start = self._ranks.rows(self._totals[name]), int(first or 0)
        if (low := max(mine.start, start)) < (high := min(mine.stop, start + len(tensor))):
            target[low - mine.start : high - mine.start] = tensor[low - start : high - start]

    def restored(self) -> None:
        self._round()

    def _entries(self, name: str) -> Iterator[tuple[str, Tensor]]:
        if name not in self.values:
            yield "fixed", self._network.fixed[name]
            return
        yield "weights", self.values[name]
        yield from self._optimiser.state[self.values[name]].items()
        if grid := self._grids.get(name):
            yield from (("scales", grid.scales), ("biases", grid.biases))

    def _refit(self) -> None:
        self._grids = {name: grid.refit(self.values[name]) for name, grid in self._earlier.items()}
        self._round()

    def _round(self) -> None:
        for name, master in self.values.items():
            target = local(self._network.parameters[name])
            if grid := self._grids.get(name):
                target.copy_(grid.nearest(master))
            elif target.dtype == torch.bfloat16 and target.device == master.device:
                target.copy_(master)
            else:
                for part, rounded in zip(master.view(-1).split(CHUNK), target.view(-1).split(CHUNK), strict=True):
                    rounded.copy_(part.bfloat16())


def _pass_on(master: Tensor, parameter: Tensor) -> None:
    if parameter.grad is not None:
        gradient, parameter.grad = local(parameter.grad).to(master.device), None
        master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)
