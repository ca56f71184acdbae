"""The trainer's part of `benchmarks.hardware`: whether a step is healthy, how fast it is, and its peak memory."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.decoding import SAMPLES
from benchmarks.random_models import random_tokens
from russet.models.devices import best_device, compute_dtype
from russet.models.source import write_description
from russet.queues.text import TextGroup
from russet.trainer.config import TrainSection
from russet.trainer.ranks import Ranks
from russet.trainer.text.building import PolicySetup, build_policy, write_base
from russet.trainer.text.policy import Policy
from russet.weights.planes import WeightFormat
from tests.support.messages import group, sample

GB = 1 << 30
MAX_MISMATCH = 0.05
"""In nats. The same tokens are scored twice, in different micro-batches, and differ only by rounding."""


def measure(options: argparse.Namespace) -> Iterator[tuple[str, str, bool | None]]:
    """Yield the page's rows: what was measured, the result, and whether it passes if it is a check."""
    device = best_device()
    peak = matrix_product_flops(device)
    yield f"One large matrix product in {compute_dtype(device)}", f"{peak / 1e12:.3g} TFLOPS", None
    train = TrainSection(**options.train)
    config = transformers.AutoConfig.from_pretrained(options.model)
    policy = load_policy(options.model, train, options.new_tokens)
    policy.smoke_step(options.prompt_tokens, options.new_tokens)

    rates, seconds = [], []
    for number in range(options.rounds + 1):
        batch = scored_batch(policy, options, train.groups_per_step, config.vocab_size, seed=number)
        began = _now(device)
        gradient = policy.backward(batch)
        update = policy.update(train.learning_rate)
        seconds.append(_now(device) - began)
        rates.append(model_flops(config, batch, bool(train.lora_rank)) / seconds[-1])
    rate, step = statistics.median(rates[1:]), statistics.median(seconds[1:])  # The first step warms up.

    healthy = gradient.finite and gradient.grad_norm > 0 and gradient.mismatch <= MAX_MISMATCH
    yield "A step's gradient", f"norm {gradient.grad_norm:.3g}, mismatch {gradient.mismatch:.4f} nats", healthy
    gain = _advantage_gained(policy, batch)
    yield "The step favours the better samples", f"by {gain:.2g} nats a token", gain > 0 and update.step_share == 1
    result = f"{step:.2f} s, {gradient.tokens / step:,.0f} tokens a second, {rate / 1e12:.3g} TFLOPS"
    yield f"A step of {len(batch)} groups", f"{result}: {rate / peak:.0%} of the matrix product's", None
    checkpointing = "with" if policy.activation_checkpointing else "without"
    yield "Micro-batches", f"{policy.micro_batch_tokens} tokens, {checkpointing} activation checkpointing", None
    if device.type == "cuda":
        used, held = torch.cuda.max_memory_allocated() / GB, torch.cuda.max_memory_reserved() / GB
        yield "The trainer's peak on the GPU", f"{used:.1f} GB in tensors, {held:.1f} GB reserved", None


def matrix_product_flops(device: torch.device) -> float:
    """Return the floating-point operations a second of a large product of random matrices: the device's real peak."""
    size = {"cuda": 8192, "mps": 4096}.get(device.type, 1024)
    first, second = torch.randn(2, size, size, device=device, dtype=compute_dtype(device))
    seconds = []
    for _ in range(5):
        began = _now(device)
        for _ in range(4):
            first @ second
        seconds.append((_now(device) - began) / 4)
    return 2 * size**3 / min(seconds)


def load_policy(model: Path, train: TrainSection, new_tokens: int) -> Policy:
    """Build the policy for the model in a folder, as a run does."""
    weight_format = WeightFormat("bf16", train.lora_rank, train.alpha)
    with tempfile.TemporaryDirectory() as scratch:
        description = Path(scratch, "description")
        write_description(model, description)
        base = Path(scratch, "base") if train.lora_rank or train.kl_penalty else None
        if base:
            write_base(model, weight_format, base)
        setup = PolicySetup(
            description=description,
            model=model,
            base=base,
            checkpoint=None,
            weight_format=weight_format,
            train=train,
            vocabulary=transformers.AutoConfig.from_pretrained(model).vocab_size,
            temperature=1.0,
            max_new_tokens=new_tokens,
            seed=0,
        )
        return build_policy(setup, Ranks(best_device()))


def scored_batch(policy: Policy, options: argparse.Namespace, groups: int, vocabulary: int, seed: int) -> list:
    """Return groups of random tokens, with the policy's own log-probabilities and rewards of 0 and 1 in turn.

    The samples' lengths are spread evenly from a quarter of the limit to all of it.
    """
    rng = np.random.default_rng(seed)
    batch = []
    for _ in range(groups):
        prompt = random_tokens(rng, options.prompt_tokens, vocabulary)
        lengths = rng.integers(max(1, options.new_tokens // 4), options.new_tokens + 1, SAMPLES)
        samples = [sample(random_tokens(rng, length, vocabulary), index % 2) for index, length in enumerate(lengths)]
        logprobs = np.split(policy.score(group(samples, prompt)), np.cumsum(lengths)[:-1])
        batch.append(group([replace(each, logprobs=own) for each, own in zip(samples, logprobs, strict=True)], prompt))
    return batch


def model_flops(config: transformers.PretrainedConfig, batch: list[TextGroup], frozen: bool) -> float:
    """Return the operations that a batch's gradient needs. A prompt counts once, and nothing that is recomputed counts.

    A weight takes 6 for each token, or 4 if it is `frozen`. Attention takes 12 for each channel and earlier token.
    """
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    channels = config.num_attention_heads * head_dim
    layer = config.hidden_size * 2 * (channels + config.num_key_value_heads * head_dim)
    layer += config.hidden_size * 3 * config.intermediate_size
    per_weight = 4 if frozen else 6
    total = 0.0
    for each in batch:
        prompt = len(each.experience.prompt_tokens)
        lengths = [len(one.tokens) for one in each.experience.samples]
        pairs = prompt**2 / 2 + sum(length * (prompt + length / 2) for length in lengths)
        total += config.num_hidden_layers * (per_weight * layer * (prompt + sum(lengths)) + 12 * channels * pairs)
        total += per_weight * config.vocab_size * config.hidden_size * sum(lengths)
    return total


def _advantage_gained(policy: Policy, batch: list[TextGroup]) -> float:
    """Return how much more the rewarded samples' log-probabilities have risen than the others', since their scoring."""
    gains = []
    for each in batch:
        samples = each.experience.samples
        signs = np.concatenate([np.full(len(one.tokens), 2 * one.reward - 1) for one in samples])
        gains.append(signs * (policy.score(each) - np.concatenate([one.logprobs for one in samples])))
    return float(np.concatenate(gains).mean())


def _now(device: torch.device) -> float:
    """Return the time once the device has finished all that it was given."""
    getattr(torch, device.type).synchronize()
    return time.perf_counter()
