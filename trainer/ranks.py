"""The processes that `torchrun` starts. Rank 0 runs russet, and tells the others what to compute with it."""

import functools
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import orjson
import torch
from pydantic import validate_call
from pydantic_core import to_json
from torch import Tensor, distributed

from russet.models.devices import best_device

FOREVER = timedelta(days=365)
"""A rank waits for its next order for as long as rank 0 waits for workers."""


class Ranks:
    """With one rank, nothing here communicates."""

    def __init__(self, device: torch.device, rank: int = 0, size: int = 1, orders: Any = None) -> None:
        self.device, self.rank, self.size, self._orders = device, rank, size, orders
        self.broken = False
        """A joint call failed, so the ranks may be out of step and can do nothing more."""

    def rows(self, total: int) -> slice:
        """This rank's share of a tensor's first dimension, as FSDP cuts it."""
        each = -(-total // self.size)
        return slice(min(total, self.rank * each), min(total, (self.rank + 1) * each))

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(tensor := tensor.to(self.device))
        return tensor

    def joined(self, share: Tensor, total: int) -> Tensor:
        """The whole tensor, from every rank's rows of it."""
        if self.size == 1:
            return share
        each = -(-total // self.size)
        padded = share.new_zeros((each, *share.shape[1:]), device=self.device)
        padded[: len(share)] = share
        shares = [torch.empty_like(padded.view(torch.uint8)) for _ in range(self.size)]
        distributed.all_gather(shares, padded.view(torch.uint8))
        return torch.cat(shares).view(share.dtype)[:total]

    def all_gather_object(self, value: Any) -> list[Any]:
        return [self.broadcast(value, speaker) for speaker in range(self.size)]

    def broadcast(self, value: Any, speaker: int = 0) -> Any:
        """The speaker's value, by way of JSON. torch's own calls for objects would pickle it."""
        if self.size == 1:
            return value
        speaking = self.rank == speaker
        data = torch.frombuffer(bytearray(to_json(value if speaking else None)), dtype=torch.uint8)
        distributed.broadcast(length := torch.tensor(len(data)), speaker, self._orders)
        distributed.broadcast(data := data if speaking else data.new_empty(int(length)), speaker, self._orders)
        return value if speaking else orjson.loads(data.numpy().tobytes())

    def follow(self, build: Callable[[Any], object]) -> None:
        """The life of any rank but 0. Its first order is what to build, and each later one a method to call."""
        if (setup := self.broadcast(None)) is None:
            return
        # torchrun passes a signal to every rank, and rank 0 needs them all for its last checkpoint.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        built = build(setup)
        methods = functools.cache(lambda name: validate_call(getattr(type(built), name).__wrapped__))
        while order := self.broadcast(None):
            methods(order[0])(built, *order[1])


@contextmanager
def process_group() -> Iterator[Ranks]:
    """Under torchrun."""
    rank, size, device = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), best_device()
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    else:
        device = torch.device("cpu")
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    ranks = Ranks(device, rank, size, distributed.new_group(backend="gloo", timeout=FOREVER))
    try:
        yield ranks
    finally:
        if rank == 0 and not ranks.broken:
            with suppress(RuntimeError):
                ranks.broadcast(None)
    if not ranks.broken:
        distributed.destroy_process_group()


class _Ranked(Protocol):
    ranks: Ranks


Owner = TypeVar("Owner", bound=_Ranked)
Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


def collective(
    method: Callable[Concatenate[Owner, Arguments], Returned],
) -> Callable[Concatenate[Owner, Arguments], Returned]:
    """A method that every rank runs when rank 0 calls it. Its arguments are positional, and it calls no other."""

    @functools.wraps(method)
    def ordered(self: Owner, /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Returned:
        ranks = self.ranks
        if ranks.broken:
            raise RuntimeError("an earlier failure left the ranks out of step")
        if ranks.device.type == "cuda" and ranks.device.index is not None:
            torch.cuda.set_device(ranks.device)  # Each thread has its own, and the publisher's calls here too.
        ranks.broken = ranks.size > 1
        ranks.broadcast([method.__name__, arguments])
        returned = method(self, *arguments, **keywords)
        ranks.broken = False
        return returned

    return ordered
