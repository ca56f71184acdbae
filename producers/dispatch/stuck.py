"""Going on without the leases whose environment has probably hung."""

from russet.producers.config import QueueSection
from russet.producers.dispatch.admission import AdmissionWindow
from russet.producers.dispatch.fleet import Lease, WorkerState
from russet.producers.dispatch.ledger import Ledger
from russet.queues.keys import OPERATOR, credential_of

MAX_STUCK = 16
"""The most of one worker's leases that count as stuck."""
WARNING_INTERVAL = 60.0


class StuckLeases:
    """Marks the leases that their workers report as stuck: waiting far longer than usual on the environment.

    Such a lease takes no place in the window or on its worker, and no step is held for it. Nor is it withdrawn when it
    goes stale, since its prompt would then hang one process after another and never lose an attempt.
    """

    def __init__(self, config: QueueSection, ledger: Ledger) -> None:
        self._config = config
        self._ledger = ledger
        self._only_slow: set[int] = set()
        """Prompts whose groups were stuck, and then came too late. Their next lease is waited for like any other."""
        self._warned_at = -WARNING_INTERVAL

    def on_heartbeat(self, worker: WorkerState, reported: list[int], now: float) -> str | None:
        """Mark the leases that a heartbeat reports. Returns a line for the log, now and then."""
        room = MAX_STUCK - len(worker.leases) + worker.active_leases
        warning = None
        for lease in [worker.leases[each] for each in reported if each in worker.leases]:
            prompt = lease.prompt
            if room <= 0 or lease.stuck or (prompt.id in self._only_slow and not prompt.evaluation):
                continue
            room -= 1
            lease.stuck = True
            lease.stuck_at = lease.steps
            lease.stuck_since = now
            if not prompt.evaluation:
                self._ledger.excuse(prompt)
            if now - self._warned_at >= WARNING_INTERVAL:
                self._warned_at = now
                warning = (
                    f"{'Held-out prompt' if prompt.evaluation else 'Prompt'} {prompt.id} has waited far longer than "
                    f"usual on the environment of worker {worker.id}. It has until env.timeout, and the others go on."
                )
        return warning

    def unmark_resumed(self, worker: WorkerState, reported: list[int], window: AdmissionWindow) -> None:
        """Count on the stuck leases that are sampling again, as after one slow tool call, unless they are too old."""
        for lease in worker.leases.values():
            if not _has_resumed(lease, reported):
                continue
            if lease.prompt.evaluation:
                lease.stuck = False
            elif lease.version is not None and not window.too_old(lease.version):
                lease.stuck = False
                self._ledger.expect(lease.prompt)

    def note_alive(self, lease: Lease, too_old: bool) -> None:
        """Note that a group has arrived or is sampling. If being stuck made it too old, remember its prompt."""
        if not lease.prompt.evaluation:
            self._only_slow.discard(lease.prompt.id)
            if lease.stuck and too_old:
                self._only_slow.add(lease.prompt.id)

    def overstayed(self, worker: WorkerState, now: float) -> list[Lease]:
        """List the stuck leases that an invited worker must give up. Its claim could keep a prompt for ever."""
        if credential_of(worker.id) == OPERATOR:
            return []
        limit = max(self._config.max_hold, 2 * self._config.stall_timeout)
        return [lease for lease in worker.leases.values() if lease.stuck and now - lease.stuck_since > limit]

    def is_sampling_again(self, worker: WorkerState, lease: Lease) -> bool:
        """Whether a stuck lease has gone on, by its worker's last heartbeat."""
        return worker.heartbeat is not None and _has_resumed(lease, worker.heartbeat.stuck)


def _has_resumed(lease: Lease, reported: list[int]) -> bool:
    return lease.stuck and lease.id not in reported and lease.steps > lease.stuck_at
