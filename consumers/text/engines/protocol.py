"""What the rollout loop asks of an engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from russet.weights.updates import Weights


@dataclass(frozen=True)
class SamplingParams:
    """How each row draws its next token. The caller brings the randomness, so engines keep no random state."""

    temperatures: NDArray[np.float32]
    """0 takes the likeliest token, and reports its log-probability at temperature 1. A prompt's copies share one."""
    uniforms: NDArray[np.float32]
    """In [0, 1): where the token falls in the cumulative distribution."""

    def by_line(self, lines: Sequence[int], count: int) -> NDArray[np.float32]:
        """The temperature of each of `count` distributions, given the one that each row draws from. -> [count, 1]"""
        temperatures = np.ones((count, 1), np.float32)
        temperatures[lines, 0] = self.temperatures
        return temperatures


@dataclass(frozen=True)
class SampledTokens:
    tokens: list[int]
    logprobs: list[float]
    """Float32, under the distribution that each token was drawn from."""


class Engine(Weights, Protocol):
    """Rows are samples in progress, in order. Methods raise MemoryError when an allocation fails."""

    def device_memory(self) -> int:
        """Bytes held on an accelerator."""

    def admit(self, prompts: Sequence[Sequence[int]], copies: Sequence[int], dice: SamplingParams) -> SampledTokens:
        """Compute each prompt once, append `copies` rows for it, and draw the new rows' first tokens."""

    def step(self, tokens: Sequence[int], dice: SamplingParams) -> SampledTokens:
        """Append one token to every row, and draw the next."""

    def park(self, row: int) -> object:
        """A copy of one row's cache, which outlives the row."""

    def resume(self, parked: object, tokens: Sequence[int], dice: SamplingParams) -> SampledTokens:
        """Append a parked row with these tokens after it, and draw its next."""

    def keep(self, rows: Sequence[int]) -> None:
        """Keep only these rows, in this order. Keeping none frees the cache, and works after any failure."""
