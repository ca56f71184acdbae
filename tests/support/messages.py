"""Well-formed messages, for tests to vary."""

import numpy as np

from russet.environments.config import EnvSection
from russet.environments.registry import load_environment
from russet.queues.records import Group
from russet.queues.text import Completions, Sample, TextRecord, TextSpec, VersionMark, pack_samples, prompt_digest

SPEC = TextSpec(
    run="test",
    model="tiny",
    revision="local",
    files={},
    plane="bf16",
    vocabulary=13,
    context=64,
    stop_ids=[2],
    group_size=2,
    max_new_tokens=4,
    temperature=1.0,
    env={"name": "quickstart"},
    env_info=load_environment(EnvSection(name="quickstart")).info.model_dump(),
    probe=[1, 4, 5, 6, 7, 8, 9, 10, 11, 12],
)
PAYLOAD = {"tokens": [1, 3], "max_new_tokens": SPEC.max_new_tokens}


def sample(tokens=(5, 2), reward=0.0, logprobs=None, stop="stop", mask=None, versions=()):
    logprobs = np.array([-2.5] * len(tokens) if logprobs is None else logprobs, np.float32)
    mask = np.array([True] * len(tokens) if mask is None else mask)
    marks = [VersionMark(*pair) for pair in versions]
    return Sample(np.array(tokens, np.int32), logprobs, mask, reward, "right" if reward else "wrong", stop, marks)


def record(samples, lease=1, version=0, **fields):
    headers, arrays = pack_samples(samples) if samples else ([], b"")
    usual = {"spec": SPEC.digest, "prompt": prompt_digest([1, 3]), "first_version": version, "last_version": version}
    return TextRecord(lease=lease, samples=headers, **usual | fields), arrays


def group(samples, prompt=(1, 9, 3), row=None):
    return Group(0, row or {"prompt": "p", "answer": "a"}, Completions(list(prompt), samples), 0, "worker", 1)
