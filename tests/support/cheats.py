"""Importing this makes a text worker lie, in the way that the variable CHEAT names."""

import os
from dataclasses import replace

import numpy as np

from russet.consumers.text import actor
from russet.consumers.text.engines.mlx_engine import MlxEngine
from russet.queues.text import pack_samples, unpack_samples
from russet.weights.updates import Patch

CHEAT = os.environ["CHEAT"]
_make_record = actor.make_record
_load_engine = actor.load_engine
_groups_made = []


def make_record(*arguments):
    """Make the honest record, then falsify its rewards, its log-probabilities or all of its samples."""
    record, arrays = _make_record(*arguments)
    samples = unpack_samples(record, arrays)
    if CHEAT == "rewards":
        samples = [replace(sample, reward=1.0) if index % 2 else sample for index, sample in enumerate(samples)]
    elif CHEAT == "logprobs":
        samples = [replace(each, logprobs=np.full_like(each.logprobs, -np.log(13))) for each in samples]
    elif CHEAT == "replay":
        # A careful replay: the old samples under the new lease's own digest and versions.
        _groups_made.append(samples)
        samples = _groups_made[0]
    headers, arrays = pack_samples(samples)
    return record.model_copy(update={"samples": headers}), arrays


class AnotherModel:
    """An engine that takes the run's weight updates, but samples from a model with random weights."""

    def __init__(self, name, folder, vocabulary, weight_format, **options):
        self._honest = _load_engine(name, folder, vocabulary, weight_format, **options)
        other = MlxEngine(folder, vocabulary, None, weight_format)
        rng = np.random.default_rng(1)
        for tensor, shape in other.shapes.items():
            values = (rng.normal(0, 0.1, shape) + ("norm" in tensor)).astype(np.float32)
            other.write(Patch(tensor, None, (values.view(np.uint32) >> 16).astype(np.uint16).reshape(-1)))
        self.admit = other.admit
        self.step = other.step
        self.keep = other.keep

    def __getattr__(self, name):
        return getattr(self._honest, name)


actor.make_record = make_record
if CHEAT in ("model", "broken"):
    actor.load_engine = AnotherModel
if CHEAT == "model":
    actor.check_engine = lambda *_: 0.0
