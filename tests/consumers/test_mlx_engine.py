"""The code paths that the MLX engine takes on Metal, run on the CPU."""

import mlx.core as mx
import numpy as np
import pytest

from russet.consumers.text.engines import mlx_engine
from russet.consumers.text.engines.mlx_engine import _sample_logits
from russet.consumers.text.engines.protocol import SamplingParams
from tests.support.decoding import LONG, SHORT, decode, task


@pytest.mark.parametrize("load", ["mlx"], indirect=True)
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_mlx_decodes_with_the_layers_that_metal_uses_as_with_its_cpu_step(load, tiny, monkeypatch, architecture):
    engine, _ = load(tiny(architecture, tied=architecture != "qwen2"))
    tasks = [task(lease, [SHORT, LONG][lease % 2], length=4 + 5 * lease) for lease in range(4)]
    fast = decode(engine, tasks, rows=10)
    monkeypatch.setattr(mlx_engine, "_on_cpu", lambda: False)
    monkeypatch.delattr(mlx_engine, "mlx_step")
    for lease, rows in decode(engine, tasks, rows=10).items():
        for plain, row in zip(rows, fast[lease], strict=True):
            assert plain.tokens == row.tokens
            np.testing.assert_allclose(plain.logprobs, row.logprobs, atol=1e-4)


def test_mlx_samples_on_a_gpu_as_it_does_on_the_cpu():
    rng = np.random.default_rng(0)
    slots = [0, 0, 2, 1, 2]
    logits = rng.normal(0, 3, (3, 50)).astype(np.float32)
    sampling = SamplingParams(np.array([0.6, 0.6, 1, 0, 1], np.float32), rng.random(5, np.float32))
    for ours, theirs in zip(
        _sample_logits(mx, mx.array(logits), sampling, slots), _sample_logits(np, logits, sampling, slots), strict=True
    ):
        np.testing.assert_allclose(ours.tolist(), theirs, atol=1e-5)
