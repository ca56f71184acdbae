"""`russet why`: what was counted, what was not, the reason and the cure."""

from russet.monitoring.status import worker_state
from russet.monitoring.terminal import printable
from russet.queues.summary import Account, WorkerSummary
from russet.queues.verdicts import DROPS, MEANINGS


def explain_account(account: Account) -> list[str]:
    lines = [line for worker in account.workers for line in _worker(worker)] or ["No worker has joined yet."]
    for standing in account.standings:
        line = f"{standing.name}: {standing.verified} groups passed verification, and {standing.failed} failed."
        if standing.quarantined:
            line += f" Quarantined, because {standing.last_failure}. Run `russet doctor`, then ask for a new invite."
        elif standing.last_failure:
            line += f" The last failure: {standing.last_failure}."
        lines.append(line)
    return [printable(line) for line in lines]


def _worker(worker: WorkerSummary) -> list[str]:
    receipts = worker.receipts
    lines = [
        f"{worker.name} ({worker.id}): {worker_state(worker)}",
        f"  Counted: {receipts.get('trained', 0)} groups trained, and {receipts.get('flat', 0)} flat, "
        f"which is honest work with nothing to learn from. {worker.tokens:,} tokens in all.",
    ]
    for why in (why for why in DROPS if receipts.get(why)):
        lines.append(f"  Not counted: {receipts[why]} {why}. Last time, {worker.details.get(why)}. {MEANINGS[why]}")
    if worker.withdrawn:
        lines.append(f"  Taken back unfinished: {worker.withdrawn}. Last time, {worker.details.get('withdrawn')}.")
    return lines
