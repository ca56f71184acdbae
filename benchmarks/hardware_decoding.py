"""The worker's part of `benchmarks.hardware`: whether its engine is right, and how fast it decodes."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import numpy as np
import torch

from benchmarks.compare import alternate
from benchmarks.decoding import SAMPLES
from benchmarks.random_models import random_tokens
from russet.consumers.text.episodes import Trajectory
from russet.consumers.text.standalone import Standalone, model_in
from russet.environments.builtin.gsm8k import Gsm8k
from russet.models.devices import best_device
from russet.models.network import load_pretrained
from russet.queues.text import TextTask

GROUP_COUNTS = (4, 32)
"""The batches to time: that of the other decoding benchmarks, and the largest that a worker takes by itself."""
MAX_MEAN_ERROR = 0.05
"""In nats. Rounding to bfloat16 gives about a hundredth."""
PEERS = {"torch": "transformers' `generate`", "mlx": "`mlx_lm.batch_generate`"}


def measure(options: argparse.Namespace) -> Iterator[tuple[str, str, bool | None]]:
    """Yield the page's rows: what was measured, the result, and whether it passes if it is a check."""
    with tempfile.TemporaryDirectory() as scratch:
        ours = Standalone(model_in(options.model, Path(scratch)), Gsm8k(), options.new_tokens, tags=False)
    yield "Engine", ours.name, None
    tasks = _tasks(ours, options.prompt_tokens, [options.new_tokens // share for share in (1, 2, 4, 8)], seed=0)
    samples = [(task.tokens, rows[-1]) for task, rows in _decode(ours, tasks)]
    error = _mean_error(options.model, samples)
    yield "Distance from transformers in float32, in a ragged batch", f"{error:.4f} nats", error <= MAX_MEAN_ERROR

    peer = import_module(f"benchmarks.decode_{ours.name}").load_peer(options, ours)
    for groups in options.groups or GROUP_COUNTS:

        def speed(generate, number: int, groups: int = groups, limit: int = options.new_tokens) -> float:
            tasks = _tasks(ours, options.prompt_tokens, [limit] * groups, seed=number + 1)
            began = time.perf_counter()
            return generate(tasks) / (time.perf_counter() - began)

        def by_russet(tasks: list[TextTask]) -> int:
            return sum(len(row.tokens) for _, rows in _decode(ours, tasks) for row in rows)

        def by_peer(tasks: list[TextTask]) -> int:
            # cuDNN would plan every new length afresh, which makes the peer several times slower than it need be.
            torch.backends.cuda.enable_cudnn_sdp(False)
            return peer([task.tokens for task in tasks], tasks[0].max_new_tokens)

        for side in (by_russet, by_peer):
            speed(side, -1, limit=4)  # Warms up.
        pairs = alternate(options.rounds, lambda n: speed(by_russet, n), lambda n: speed(by_peer, n))
        mine, theirs = (statistics.median(side) for side in zip(*pairs, strict=True))
        ratios = sorted(first / second for first, second in pairs)
        result = (
            f"{mine:,.0f} tokens a second, against {theirs:,.0f} for {PEERS[ours.name]}: "
            f"{statistics.median(ratios):.1f} times ({ratios[0]:.1f} to {ratios[-1]:.1f})"
        )
        yield f"Decoding {groups * SAMPLES} samples at once", result, None


def _tasks(ours: Standalone, prompt_tokens: int, limits: list[int], seed: int) -> list[TextTask]:
    """Return one task with a random prompt for each of these limits on new tokens."""
    rng = np.random.default_rng(seed)
    return [
        TextTask(
            lease=lease,
            tokens=random_tokens(rng, prompt_tokens, ours.token_env.bounds.vocabulary),
            prompt={"prompt": "?", "answer": "1"},
            samples=SAMPLES,
            max_new_tokens=max(1, limit),
            seed=1000 * seed + lease,
        )
        for lease, limit in enumerate(limits)
    ]


def _decode(ours: Standalone, tasks: list[TextTask]) -> list[tuple[TextTask, list[Trajectory]]]:
    """Sample and grade all the tasks in one batch, and return each with its samples."""
    rollouts = list(ours.play(tasks, 1.0, len(tasks) * SAMPLES))
    for rollout in rollouts:
        if rollout.error:
            raise rollout.error
    return [(rollout.task, rollout.rows) for rollout in rollouts]


def _mean_error(model: Path, samples: list[tuple[list[int], Trajectory]]) -> float:
    """Return the mean distance of the samples' log-probabilities from those of transformers' plain forward pass."""
    device = best_device()
    plain = load_pretrained(model, torch.float32, attn_implementation="eager").to(device)
    errors = []
    for prompt, row in samples:
        with torch.no_grad():
            logits = plain(torch.tensor([[*prompt, *row.tokens]], device=device)).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(row.tokens)), row.tokens]
        errors.append(np.abs(expected.cpu().numpy() - row.logprobs))
    return float(np.concatenate(errors).mean())
