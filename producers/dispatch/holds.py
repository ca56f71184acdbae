"""Holding the trainer's step for slow groups, so that they are trained on and not thrown away."""

from russet.producers.config import QueueSection
from russet.producers.dispatch.admission import AdmissionWindow
from russet.producers.dispatch.fleet import Fleet, Lease, WorkerState
from russet.producers.dispatch.ledger import Ledger

MIN_PATIENCE = 10.0
"""Seconds without a new action before a lease can be taken for hung."""


def is_progressing(worker: WorkerState, lease: Lease, config: QueueSection, now: float) -> bool:
    """Whether a lease has advanced lately, by the measure of its worker's own longest pause.

    A prefill or a slow grader can be a long pause, so a prompt that has gone stale before is given longer.
    """
    patience = max(MIN_PATIENCE, 2 * worker.longest_pause) * 4**lease.prompt.times_late
    return bool(now - lease.progressed_at <= min(patience, config.stall_timeout))


def awaited_workers(
    ledger: Ledger, fleet: Fleet, window: AdmissionWindow, config: QueueSection, now: float
) -> set[str]:
    """Return the workers whose groups would go stale if the trainer took its next batch now.

    Batches take groups in order of their versions, and then of their leases. A batch may overtake an unfinished group
    only if a later batch within the bound still has a place for it. So which groups are trained on never depends on how
    long they take, and long samples are not lost. A hung lease is not waited for, nor is one past `queue.max_hold`.
    """
    if not config.max_hold:
        return set()
    last = ledger.next_batch(window.groups_per_step)[-1]
    unfinished: list[tuple[int, int, str, Lease | None]] = [
        (group.first_version, group.lease, group.worker, None) for _, group in ledger.auditing.values()
    ]
    for worker in fleet.present():
        for lease in worker.leases.values():
            # A lease that is not known to have begun may do so at any moment, with the weights that its worker holds.
            version = worker.version if lease.version is None else lease.version
            if version is not None and not lease.prompt.evaluation and _may_hold(worker, lease, config, now):
                unfinished.append((version, lease.id, worker.id, lease))
    overtaken = sorted(each for each in unfinished if each[:2] < (last.first_version, last.lease))
    awaited = set()
    for rank, (version, _, worker_id, held_for) in enumerate(overtaken):
        if rank >= window.steps_to_spare(version) * window.groups_per_step and not window.too_old(version):
            awaited.add(worker_id)
            if held_for and held_for.held_since is None:
                held_for.held_since = now
    return awaited


def _may_hold(worker: WorkerState, lease: Lease, config: QueueSection, now: float) -> bool:
    """Whether the trainer may wait for a lease. The limit doubles each time that its prompt has gone stale."""
    held = 0.0 if lease.held_since is None else now - lease.held_since
    return held < config.max_hold * 2**lease.prompt.times_late and is_progressing(worker, lease, config, now)
