"""The guarantees of docs/design.md, checked against what really happened. A message starts with its number there."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson
from greenlet import getcurrent

from benchmarks.sim.scheduler import Process, now
from benchmarks.sim.workload import UNSOUND_KINDS, Rollout, SimulatedLearner
from russet.producers.coordinator import Coordinator
from russet.producers.dispatch.fleet import Lease, WorkerState
from russet.producers.dispatch.leases import CERTAIN_SILENCE
from russet.producers.dispatch.prompt_queue import PendingPrompt
from russet.queues.connection import FIELD
from russet.queues.messages import FORMAT, Receipt
from russet.queues.records import Group
from russet.queues.verdicts import Verdict
from russet.run.folder import RunFolder
from russet.trainer.checkpoints import Checkpoint, Checkpoints
from russet.weights import chain

if TYPE_CHECKING:
    from benchmarks.sim.world import World

RECONNECT_SECONDS = 4.0
"""A worker stays suspect for this long after its fault is over, since it backs off between tries."""


@dataclass
class Term:
    """What has been seen of one trainer process."""

    coordinator: Coordinator
    learner: SimulatedLearner | None = None
    records: int = 0
    held_out_answers: int = 0
    receipts: list[Receipt] = field(default_factory=list)
    last_leases: dict[tuple[int, int | None], tuple[int, bool]] = field(default_factory=dict)
    """For each prompt and evaluation, its last lease that has ended, and whether that one's worker was suspect."""


class Guarantees:
    """Is told what happens in a `World`, and ends the simulation as soon as a guarantee is broken."""

    def __init__(self, world: "World") -> None:
        self._world = world
        self.terms: dict[Process, Term] = {}
        self.rollouts: dict[int, Rollout] = {}
        """Every finished group, by its lease."""
        self.refused_rows: set[int] = set()
        """The rows of which `russet enqueue` has said that they were not enqueued."""
        self._excused: set[int] = set()
        self.spoiled_by: Counter[str] = Counter()
        """How many groups were spoiled on purpose, by their worker's host."""
        self._charges: Counter[int] = Counter()
        self._boots: dict[str, Process] = {}
        self._stored_versions: set[int] = set()
        self._receipts_sent: set[tuple[int | None, str]] = set()
        self._saved_steps: dict[str, int] = {}
        """The step of the last checkpoint that was completed on each host."""
        self._uploaded_step = 0

    @property
    def term(self) -> Term:
        """The term of the calling thread."""
        return self.terms[getcurrent().process]

    def _fail(self, violation: str) -> None:
        self._world.scheduler.fail(violation)

    # After every event.

    def after_event(self, process: Process) -> None:
        """Check the dispatch state, if the event's thread is a trainer's. No other can have changed it."""
        term = self.terms.get(process)
        if not term or not process.alive or term.coordinator._lock.owner is not None:
            return
        dispatcher = term.coordinator._dispatcher
        ledger = dispatcher.ledger
        counts = ledger.counts()
        if counts.enqueued != counts.waiting + counts.in_flight + counts.trained + counts.flat + counts.failed:
            self._fail(f"1: the ledger does not add up: {counts}")
        if term.learner and term.learner.trained - counts.trained not in (0, len(ledger.training)):
            self._fail(f"1: the weights were trained on {term.learner.trained} rows, and the ledger has {counts}")
        leases = (lease for worker in dispatcher.fleet.workers.values() for lease in worker.leases.values())
        held = (lease for streak in dispatcher.breaker._streaks.values() for lease, _ in streak.held)
        leased = sorted(lease.prompt.id for lease in (*leases, *held) if not lease.prompt.evaluation)
        if leased != sorted(ledger.leased):
            self._fail(f"1: the ledger has {sorted(ledger.leased)} as leased, and the leases are for {leased}")
        answered = len(term.receipts) + len(ledger.returned()) + term.held_out_answers
        if term.records != answered:
            self._fail(f"3: {term.records} records have come, and {answered} have a receipt or are still in use")

    # What the trainer does.

    def on_coordinator(self, coordinator: Coordinator) -> None:
        self.terms[getcurrent().process] = Term(coordinator)

    def on_learner(self, learner: SimulatedLearner, step: int) -> None:
        self.term.learner = learner
        saved = self._saved_steps.get(getcurrent().process.host.name, self._uploaded_step)
        if step < saved:
            self._fail(f"1: the run resumed at step {step}, though it had a checkpoint at step {saved}")

    def on_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._saved_steps[getcurrent().process.host.name] = checkpoint.manifest.step

    def on_stored(self, key: str) -> None:
        self._stored_versions.update(each.version for each in chain.from_listing({key: 0}))
        if key.endswith("/manifest.json") and getcurrent().process is self._world.trainer:
            self._uploaded_step = orjson.loads(self._world.bucket.objects[f"{self._world.run}/{key}"])["step"]

    def on_batch(self, groups: Sequence[Group], version: int) -> None:
        """Check the groups that reach the optimiser against what their actors did."""
        learner = self.term.learner
        bound = self._world.settings["train.max_staleness"]
        numbers = [group.prompt["number"] for group in groups]
        if len(set(numbers)) < len(numbers) or learner.state["seen"][numbers].any():
            self._fail(f"1: one of rows {numbers} is trained on twice")
        for group in groups:
            rollout = self.rollouts[group.lease]
            if rollout.spec != learner.spec or rollout.task.prompt != group.prompt:
                self._fail(f"2: lease {group.lease} was sampled under another spec, or for another prompt")
            if rollout.first_weights != learner.published.get(group.first_version):
                self._fail(f"4: lease {group.lease} was not sampled from this term's version {group.first_version}")
            if any(sample.tokens.tolist() != rollout.tokens for sample in group.experience.samples):
                self._fail(f"5: the tokens of lease {group.lease} are not those that were sampled")
            if bound is not None and version - group.first_version > bound:
                self._fail(f"staleness: a group of version {group.first_version} is trained on at version {version}")

    def on_lease_closed(self, worker: WorkerState, lease: Lease) -> None:
        """Note whether anything was wrong with a lease's worker, which would justify charging its prompt."""
        process = self._boots[worker.heartbeat.boot]
        suspect = not process.alive or process.host.suspect_until + RECONNECT_SECONDS > lease.issued_at
        self.spoiled_by[process.host.name] += lease.id in self._excused
        self.term.last_leases[lease.prompt.id, lease.prompt.evaluated_at] = (lease.id, suspect)

    def excuse(self, lease: int) -> None:
        """Note that a lease's group was spoiled on purpose."""
        self._excused.add(lease)

    def on_attempt_charged(self, prompt: PendingPrompt, reason: str) -> None:
        number = prompt.row["number"]
        lease, suspect = self.term.last_leases[prompt.id, prompt.evaluated_at]
        self._charges[number] += 1
        if suspect or lease in self._excused or prompt.row["kind"] in UNSOUND_KINDS:
            return
        settings = self._world.settings
        # A short timeout can take an outage for a worker's silence. That attempt is refunded, and is never the last.
        is_last = prompt.attempts + 1 >= settings["queue.max_attempts"]
        if is_last or "silent" not in reason or settings["queue.worker_timeout"] >= CERTAIN_SILENCE:
            self._fail(f"attempts: row {number} lost one, though neither it nor its worker was at fault: {reason}")

    # What workers do, and what crosses the wire.

    def on_worker_boot(self, boot: str) -> None:
        self._boots[boot] = getcurrent().process

    def has_booted(self, process: Process) -> bool:
        return process in self._boots.values()

    def on_decoding(self, version: int, weights: bytes) -> None:
        if not any(term.learner and term.learner.published.get(version) == weights for term in self.terms.values()):
            self._fail(f"4: a worker decodes at version {version} with weights that were never published as that")

    def on_entry(self, key: str, fields: dict[bytes, bytes]) -> None:
        """Check a message that is added to a stream, and note what it says."""
        for content in (content for name, content in fields.items() if name == FIELD and content):
            message = orjson.loads(content)
            if message.get("format") != FORMAT:
                self._fail(f"6: {key} carries {content[:80]!r}, which has no format number")
            if ":receipts:" in key:
                self._receipts_sent.add((message["lease"], message["verdict"]))
            elif key.endswith(":head") and message["version"] not in (None, *self._stored_versions):
                self._fail(f"4: the head shows version {message['version']} before the store has it")

    def on_network_call(self, server: str) -> None:
        fiber = getcurrent()
        term = self.terms.get(fiber.process)
        if term and term.coordinator._lock.owner is fiber:
            self._fail(f"7: {server} is called under the coordinator's lock")

    # At the end.

    def on_trainer_done(self, process: Process, undisturbed: bool) -> None:
        """Check that a trainer that ended in order, with Redis in reach, has sent a receipt for every group."""
        term = self.terms.get(process)
        if term and undisturbed:
            unsent = [each for each in term.receipts if (each.lease, each.verdict) not in self._receipts_sent]
            if unsent or term.coordinator._dispatcher.ledger.returned():
                self._fail(f"3: the run has ended, and some groups have no receipt: {unsent}")

    def on_run_done(self, folder: RunFolder, enqueued: dict[int, dict[str, Any]], in_doubt: set[int]) -> None:
        """Check the final model and the run's files. `in_doubt` is the rows whose `enqueue` did not succeed."""
        checkpoint = Checkpoints(folder.checkpoints).latest()
        seen = dict(checkpoint.arrays())["seen"]
        summary = folder.saved_summary()
        counts = summary.prompts
        if np.frombuffer(folder.model.read_bytes(), np.uint16).tolist() != seen.tolist():
            self._fail("1: the final model is not that of the last checkpoint")
        steps = [orjson.loads(line)["step"] for line in (folder.path / "metrics.jsonl").read_bytes().splitlines()]
        if steps != list(range(1, summary.steps + 1)):
            self._fail(f"1: the run made {summary.steps} steps, and metrics.jsonl has {steps}")
        failures = [orjson.loads(line) for line in (folder.path / "failed.jsonl").read_bytes().splitlines()]
        failed = Counter(each["row"]["number"] for each in failures if each["reason"])
        if (counts.trained, counts.failed) != (seen.sum(), failed.total()):
            self._fail(f"1: {seen.sum()} rows were trained on and {failed.total()} failed, but the run has {counts}")
        stored = chain.from_listing({key.partition("/")[2]: 1 for key in self._world.bucket.objects})
        if summary.best and chain.route(stored, None, summary.best.version) is None:
            self._fail(f"best: the store no longer has version {summary.best.version}, which is the run's best")
        unsettled = []
        for number, row in enqueued.items():
            if seen[number] + failed[number] > 1:
                self._fail(f"1: row {number} was trained on {seen[number]} times, and failed {failed[number]} times")
            if number in self.refused_rows and seen[number] + failed[number]:
                self._fail(f"1: row {number} is in the run, though `russet enqueue` said that it was not")
            if failed[number] and row["kind"] not in UNSOUND_KINDS and not self._had_no_luck(number):
                self._fail(f"attempts: row {number} has failed after {self._charges[number]} attempts")
            if not seen[number] + failed[number] and number not in in_doubt:
                unsettled.append(row["kind"])
        out_of_steps = summary.steps == self._world.settings["train.steps"]
        if not out_of_steps and (counts.waiting or counts.in_flight or set(unsettled) - {"flat"}):
            self._fail(
                f"1: the run is over at {now():.0f} s with {counts}, and these rows are not settled: {unsettled}"
            )
        if not in_doubt and len(unsettled) != counts.flat + counts.waiting + counts.in_flight:
            self._fail(f"1: {len(unsettled)} rows were neither trained on nor failed, but the run has {counts}")
        for term in self.terms.values():
            used = Counter(each.lease for each in term.receipts if each.verdict in (Verdict.TRAINED, Verdict.FLAT))
            if max(used.values(), default=0) > 1:
                self._fail(f"3: lease {used.most_common(1)[0][0]} was counted twice")

    def _had_no_luck(self, number: int) -> bool:
        """Whether faults have hit enough of a row's attempts for it to be set aside."""
        return self._charges[number] >= self._world.settings["queue.max_attempts"]
