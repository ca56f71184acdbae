"""The torch engine, for CUDA and CPUs."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from russet.consumers.text.engines.protocol import SampledTokens, SamplingParams
from russet.consumers.text.engines.torch_cache import Cache, Opening, Parked, Prefill, Resume, Step
from russet.consumers.text.engines.torch_weights import TorchWeights
from russet.consumers.text.memory import Machine
from russet.errors import brief
from russet.models.cpu.cores import cores
from russet.models.cpu.linear import PACK_AFTER, pack
from russet.models.devices import best_device, compute_dtype, one_thread_only, out_of_memory
from russet.models.network import Network
from russet.runtime import keep_freed_memory
from russet.weights.planes import Bits, WeightFormat
from russet.weights.updates import Patch


def machine() -> Machine:
    device = best_device()
    if device.type == "cuda":
        return Machine(torch.cuda.mem_get_info(device)[0], compute_dtype(device).itemsize, 32, card=True)
    return Machine(psutil.virtual_memory().total, 4, 8)


class TorchEngine:
    def __init__(self, folder: Path, vocabulary: int, dtype: str | None, form: WeightFormat, memory: float) -> None:
        self._memory = memory
        if (device := best_device()).type == "cpu":
            keep_freed_memory()
        self._network = Network.empty(
            folder, vocabulary, device, getattr(torch, dtype) if dtype else compute_dtype(device)
        )
        if form.lora_rank:
            self._network.add_adapters(form)
        self._network.fuse()
        self._cache, self._opening, self._passes = Cache(device), Opening(), 0
        self._turn = threading.Lock() if one_thread_only(device) else nullcontext()
        self._weights = TorchWeights(self._network, form)
        self.shapes = self._weights.shapes

    def read(self, name: str) -> Bits:
        with self._turn:
            return self._weights.read(name)

    def write(self, patch: Patch) -> None:
        self._weights.write(patch)
        self._opening = Opening()
        if self._passes:
            self._passes = 0
            for layer in self._network.linears:
                layer.packed = None

    def device_memory(self) -> int:
        device = self._network.device
        if device.type == "mps":
            return int(torch.mps.driver_allocated_memory())
        return torch.cuda.memory_reserved(device) if device.type == "cuda" else 0

    def admit(self, prompts: Sequence[Sequence[int]], copies: Sequence[int], dice: SamplingParams) -> SampledTokens:
        with self._decoding():
            layout = Prefill(self._cache, prompts, copies, self._opening)
            hidden, self._opening = self._network.hidden(layout)[layout.ends], layout.opening
            return self._draw(hidden, dice, layout.of_rows)

    def step(self, tokens: Sequence[int], dice: SamplingParams) -> SampledTokens:
        with self._decoding():
            self._passes += 1
            if self._passes == PACK_AFTER:
                pack(self._network.linears, self._memory)
            layout = Step(self._cache, tokens)
            return self._draw(self._network.hidden(layout), dice, self._cache.lines.of_rows)

    def park(self, row: int) -> Parked:
        with self._decoding():
            return self._cache.park(row)

    def resume(self, parked: object, tokens: Sequence[int], dice: SamplingParams) -> SampledTokens:
        assert isinstance(parked, Parked)
        with self._decoding():
            return self._draw(self._network.hidden(Resume(self._cache, parked, tokens))[-1:], dice, [0])

    def keep(self, rows: Sequence[int]) -> None:
        if rows:
            with self._decoding():
                self._cache.keep(rows)
        else:
            self._cache = Cache(self._network.device)
            cores().rest()

    def _draw(self, hidden: Tensor, dice: SamplingParams, lines: list[int]) -> SampledTokens:
        """`hidden` is by line, and `lines` says which each row draws from."""
        temperatures, uniforms, rows = (
            torch.from_numpy(each).to(hidden.device)
            for each in (dice.by_line(lines, len(hidden)), dice.uniforms[:, None], np.array(lines))
        )
        logits, greedy = self._network.logits(hidden).float(), temperatures == 0
        if not np.isin(dice.temperatures, (0, 1)).all():
            logits /= torch.where(greedy, 1.0, temperatures)
        logprobs = logits.log_softmax(-1)
        cumulative = torch.exp(logprobs, out=logits).cumsum_(-1).contiguous()
        # Every line is searched for every row's uniform, which is cheaper than a copy of its line for each row.
        found = torch.searchsorted(cumulative, uniforms.T * cumulative[:, -1:], right=True)
        tokens = found.gather(0, rows[None]).T.clamp_(max=logprobs.shape[1] - 1)
        if not dice.temperatures.all():
            tokens = torch.where(greedy[rows], logprobs.argmax(-1, keepdim=True)[rows], tokens)
        return SampledTokens(tokens[:, 0].tolist(), logprobs[rows, tokens[:, 0]].tolist())

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            with self._turn, torch.inference_mode():
                self._weights.settle()
                yield
        except RuntimeError as error:
            if out_of_memory(error):
                self._opening = Opening()
                raise MemoryError(brief(error)) from None
            raise
