"""Groups that a slow worker samples while the trainer moves on, with no processes between the two."""

from dataclasses import replace

from russet.consumers.text.records import make_record
from russet.queues.records import Group
from russet.queues.text import Completions, unpack_samples
from tests.support.decoding import write_weights
from tests.support.rollouts import DrivenRollouts

LENDER = "lender.laptop"
"""The id of a worker that has an invite."""


def sample_across(engine, play, tasks, planes, passes=1):
    """Sample tasks on an engine whose weights change as it decodes, and return their groups.

    `planes` has each version's tensors, by version. Every group begins with the first. Each then makes about `passes`
    forward passes, and the last one finishes the work.
    """
    with DrivenRollouts(engine, play, capacity=2 * sum(task.samples for task in tasks)) as rollouts:
        for index, (version, plane) in enumerate(planes.items()):
            write_weights(engine, plane.items())
            if index == 0:
                rollouts.add(tasks)
                rollouts.advance_until(lambda: len(rollouts.started()) + len(rollouts.done) == len(tasks), version)
            for _ in range(passes - (index == 0)):
                rollouts.advance_until(lambda: not (rollouts.blocked and rollouts.busy), version)
                rollouts.done += rollouts.advance(version)
        return [as_group(rollout) for rollout in rollouts.finish(version)]


def as_group(rollout):
    """Return a finished rollout as the trainer receives it from LENDER."""
    record, arrays = make_record(rollout, "spec")
    completions = Completions(rollout.task.tokens, unpack_samples(record, arrays), record.last_version)
    return Group(record.lease, rollout.task.prompt, completions, record.first_version, LENDER, record.lease)


def altered(group, **changes):
    """Return a group in which each named field of every sample is what its function gives for that sample."""
    samples = [
        replace(sample, **{field: change(sample) for field, change in changes.items()})
        for sample in group.experience.samples
    ]
    return replace(group, experience=replace(group.experience, samples=samples))


def unmarked(group):
    """Return a group as release 0.1.0 would send it, with only its first and last versions."""
    return altered(group, versions=lambda _: ())
