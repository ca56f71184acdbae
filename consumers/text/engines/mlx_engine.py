"""The MLX engine: mlx-lm's models, under russet's own cache and sampling."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import psutil
from mlx_lm.models.cache import make_prompt_cache

from russet.consumers.text.engines import mlx_cpu
from russet.consumers.text.engines.kv_slots import shared_start
from russet.consumers.text.engines.mlx_cache import Cache, Plain
from russet.consumers.text.engines.mlx_weights import MlxWeights
from russet.consumers.text.engines.protocol import SampledTokens, SamplingParams
from russet.consumers.text.memory import Machine
from russet.errors import brief
from russet.runtime import keep_freed_memory
from russet.weights.planes import WeightFormat
from russet.weights.updates import Patch

PREFILL_CHUNK = 1024
_ALLOCATION_SIGNS = ("malloc", "insufficient memory", "out of memory", "resource limit")


def machine() -> Machine:
    return Machine(
        psutil.virtual_memory().total, *((2, 8) if mx.default_device() == mx.gpu else (4, 1)), keeps_codes=True
    )


class MlxEngine(MlxWeights):
    def __init__(self, folder: Path, vocabulary: int, dtype: str | None, form: WeightFormat) -> None:
        on_gpu = mx.default_device() == mx.gpu
        dtype = dtype or ("bfloat16" if on_gpu else "float32")
        if on_gpu and mx.metal.is_available():
            mx.set_wired_limit(mx.device_info()["max_recommended_working_set_size"])
        if not on_gpu:
            keep_freed_memory()
        super().__init__(folder, dtype, form)
        self._vocabulary = vocabulary
        self._cache = Cache(make_prompt_cache(self._model))
        self._last_prompt: Sequence[int] = ()
        self._template: tuple[Sequence[int], Plain] | None = None
        """What recent prompts began with."""

    def write(self, patch: Patch) -> None:
        super().write(patch)
        self._template = None

    def device_memory(self) -> int:
        return int(mx.get_active_memory() + mx.get_cache_memory())

    def admit(self, prompts: Sequence[Sequence[int]], copies: Sequence[int], dice: SamplingParams) -> SampledTokens:
        with self._decoding():
            start, template = self._template_of(prompts)
            caches = [copy.deepcopy(template) for _ in prompts]
            hidden = [self._prefill(cache, prompt[start:]) for cache, prompt in zip(caches, prompts, strict=True)]
            return self._draw(mx.concatenate(hidden), dice, self._cache.add(caches, copies))

    def park(self, row: int) -> Plain:
        with self._decoding():
            return self._cache.park(row)

    def resume(self, parked: object, tokens: Sequence[int], dice: SamplingParams) -> SampledTokens:
        assert isinstance(parked, list)
        with self._decoding():
            return self._draw(self._prefill(parked, tokens), dice, self._cache.add([parked], [1]))

    def step(self, tokens: Sequence[int], dice: SamplingParams) -> SampledTokens:
        with self._decoding():
            by_line, layers = self._cache.extend(tokens), self._cache.layers
            if _on_cpu() and mlx_cpu.suits(self._model):
                hidden = mlx_cpu.step(self._model.model, by_line, layers)
            else:
                hidden = self._model.model(by_line, cache=layers)[:, -1]
            return self._draw(hidden, dice, self._cache.lines.of_rows)

    def keep(self, rows: Sequence[int]) -> None:
        if rows:
            with self._decoding():
                self._cache.keep(rows)
        else:
            self._cache = Cache(make_prompt_cache(self._model))
            mx.clear_cache()

    def _template_of(self, prompts: Sequence[Sequence[int]]) -> tuple[int, Plain]:
        """Its length and its cache. A convolution's cache cannot be cut short, so all of one must fit."""
        shared = shared_start(prompts, prompts[0] if len(prompts) > 1 else self._last_prompt)
        tokens, cache = self._template or ((), make_prompt_cache(self._model))
        if shared_start(prompts, tokens) < len(tokens) or 2 * len(tokens) < shared:
            tokens, cache = prompts[0][:shared], make_prompt_cache(self._model)
            if tokens:
                self._prefill(cache, tokens)
        self._template, self._last_prompt = (tokens, cache), prompts[-1]
        return len(tokens), cache

    def _prefill(self, cache: Plain, tokens: Sequence[int]) -> Any:
        """The last token's hidden state. -> [1, hidden]"""
        for start in range(0, len(tokens), PREFILL_CHUNK):
            hidden = self._model.model(mx.array([list(tokens[start : start + PREFILL_CHUNK])]), cache=cache)
            mx.eval([layer.state for layer in cache])
        return hidden[:, -1]

    def _draw(self, hidden: Any, dice: SamplingParams, lines: list[int]) -> SampledTokens:
        """`hidden` is by line, and `lines` says which each row draws from."""
        head = self._model.get("lm_head") or self._model.model.embed_tokens
        logits = mlx_cpu.product(head, hidden) if _on_cpu() else getattr(head, "as_linear", head)(hidden)
        logits = logits[:, : self._vocabulary].astype(mx.float32)
        # On the CPU, MLX takes exponentials one at a time.
        drawn = _sample(np, np.asarray(logits), dice, lines) if _on_cpu() else _sample(mx, logits, dice, lines)
        # The cache too: a part left lazy would be computed from whatever weights are written next.
        mx.eval(drawn, self._cache.state)
        return SampledTokens(*(each.tolist() for each in drawn))

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if any(sign in str(error).lower() for sign in _ALLOCATION_SIGNS):
                self._template = None
                raise MemoryError(brief(error)) from None
            raise


def _on_cpu() -> bool:
    return bool(mx.default_device() == mx.cpu)


def _sample(library: Any, logits: Any, dice: SamplingParams, lines: list[int]) -> list[Any]:
    """Each row's token, and its log-probability. `library` is MLX or numpy."""
    temperatures, rows = dice.by_line(lines, len(logits)), library.array(lines)
    scaled = logits - logits.max(axis=-1, keepdims=True)
    if not np.isin(temperatures, (0, 1)).all():
        scaled /= library.array(np.where(temperatures == 0, 1, temperatures))
    cumulative = library.cumsum(weights := library.exp(scaled), axis=-1)[rows]
    tokens = (cumulative <= library.array(dice.uniforms[:, None]) * cumulative[:, -1:]).sum(axis=-1)
    tokens = library.minimum(tokens, scaled.shape[1] - 1)
    if not temperatures.all():
        likeliest = scaled.argmax(axis=-1)[rows].astype(tokens.dtype)
        tokens = library.where(library.array(dice.temperatures == 0), likeliest, tokens)
    return [tokens, scaled[rows, tokens] - library.log(weights.sum(axis=-1))[rows]]
