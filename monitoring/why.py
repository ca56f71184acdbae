"""The text of `russet why`: which of a worker's groups were counted, which were not, and the reason and cure."""

from russet.monitoring.status import fates_text, worker_state
from russet.monitoring.terminal import printable
from russet.monitoring.waste import TokenFates
from russet.queues.summary import Account, Standing, WorkerSummary
from russet.queues.verdicts import DROPS, MEANINGS


def explain_account(account: Account) -> list[str]:
    """Return lines that say what became of the work of one credential's workers, and how it did in verification."""
    lines = [line for worker in account.workers for line in _worker_lines(worker)] or ["No worker has joined yet."]
    lines += [_verification_line(standing) for standing in account.standings]
    return [printable(line) for line in lines]


def _worker_lines(worker: WorkerSummary) -> list[str]:
    """Return lines that give a worker's state, and count its groups that were accepted, dropped or withdrawn."""
    receipts = worker.receipts
    lines = [
        f"{worker.name} ({worker.id}): {worker_state(worker)}",
        f"  Counted: {receipts.get('trained', 0)} groups trained, and {receipts.get('flat', 0)} flat, "
        f"which is honest work with nothing to learn from. {worker.tokens:,} tokens in all.",
    ]
    if worker.tokens_by_fate:
        lines.append(f"  Its tokens for training: {fates_text(TokenFates(worker.tokens_by_fate))}.")
    for verdict in DROPS:
        if count := receipts.get(verdict):
            detail = worker.details.get(verdict)
            lines.append(f"  Not counted: {count} {verdict}. Last time, {detail}. {MEANINGS[verdict]}")
    if worker.withdrawn:
        lines.append(f"  Taken back unfinished: {worker.withdrawn}. Last time, {worker.details.get('withdrawn')}.")
    return lines


def _verification_line(standing: Standing) -> str:
    """Return a line that counts the groups that passed and failed verification, and gives the last failure."""
    line = f"{standing.name}: {standing.verified} groups passed verification, and {standing.failed} failed."
    if standing.quarantined:
        line += f" Quarantined, because {standing.last_failure}. Run `russet doctor`, then ask for a new invite."
    elif standing.last_failure:
        line += f" The last failure: {standing.last_failure}."
    return line
