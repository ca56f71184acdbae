"""One term of `russet train`: start the parts, run the trainer, and end them in order."""

import functools
import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from russet.environments.chat import Tokenizer
from russet.environments.protocol import BadPrompt
from russet.errors import UserError, brief
from russet.files.atomic import atomic_folder
from russet.files.journal import Journal
from russet.host.local_workers import LocalWorkers
from russet.host.redis_server import RedisServer
from russet.models.source import write_description
from russet.monitoring.diagnosis import explain_stall
from russet.monitoring.exporter import TRAINER_ADDRESS, serve_metrics
from russet.monitoring.notify import Notifier
from russet.monitoring.progress import Progress
from russet.monitoring.trackers import Trackers
from russet.producers.coordinator import Coordinator, Patience
from russet.producers.dispatch.admission import AdmissionWindow
from russet.producers.dispatch.dispatcher import Dispatcher, Rules
from russet.producers.dispatch.fleet import Fleet
from russet.producers.dispatch.ledger import Ledger, LedgerSnapshot
from russet.producers.dispatch.trust import Trust
from russet.producers.invitations import Invitations
from russet.producers.prompts.sources import has_own_prompts
from russet.producers.redis_io import RedisIO
from russet.queues.batches import Ending
from russet.queues.client_channel import snapshot
from russet.queues.connection import connect
from russet.queues.invites import pack_certificate
from russet.queues.messages import ProxyAddress
from russet.queues.summary import Score, StepMetrics, StoredVersion, Summary
from russet.queues.trainer_channel import TrainerChannel, latest_term
from russet.remote.listening import certificate_file, start_proxy
from russet.run.backups import Uploader, save_identity
from russet.run.export import save_report
from russet.run.folder import RunFolder, worker_variables
from russet.run.preflight import Plan
from russet.run.signals import Signals
from russet.run.specs import longest_prompt, make_head_writer, make_spec, make_token_env
from russet.trainer.checkpoints import Checkpoints, Manifest
from russet.trainer.history import History
from russet.trainer.text.intake import check_record
from russet.weights.chain import StoredObject, model_key
from russet.weights.ownership import TAKEN_OVER
from russet.weights.publisher import Publisher
from russet.weights.stores import FolderStore

if TYPE_CHECKING:
    from russet.trainer.loop import Trainer
    from russet.trainer.ranks import Ranks

log = logging.getLogger(__name__)

FAREWELL = 30.0
"""Most seconds that the run's own Redis stays up for workers to hear that the run has ended."""


class Session:
    def __init__(
        self, plan: Plan, folder: RunFolder, console: Console, ranks: "Ranks | None", notifier: Notifier
    ) -> None:
        self._plan, self._folder, self._console, self._ranks, self._notifier = plan, folder, console, ranks, notifier
        self._checkpoints = Checkpoints(folder.checkpoints)
        self._checkpoint = self._checkpoints.latest()
        self._start = self._checkpoint.manifest if self._checkpoint else Manifest()
        self.signals, self.exported, self._passed = Signals(), False, False
        # A checkpoint has the weights, and the folder has the rest: a resume needs the original model no more.
        model = None if self._checkpoint else plan.source.fetch()
        if not plan.run_file.term:
            assert model
            with atomic_folder(folder.description, replace=True) as fresh:
                write_description(model, fresh)
        self._tokenizer = Tokenizer(folder.description)
        self._spec = make_spec(plan, folder.description, self._tokenizer)
        self._token_env = make_token_env(plan, self._spec, self._tokenizer)
        try:
            self._held_out = [(prompt, self._token_env.prompt_tokens(prompt)) for prompt in plan.held_out]
        except BadPrompt as error:
            raise UserError(f"A held-out prompt cannot be used: {error}. Take it out of its file.") from error
        self._longest_prompt = longest_prompt(plan, self._token_env, [len(tokens) for _, tokens in self._held_out])

    def run(self) -> Summary:
        plan, folder = self._plan, self._folder
        with ExitStack() as stack:
            if plan.run_file.own_redis:
                stack.enter_context(closing(RedisServer(plan.run_file.redis_url, folder.logs / "redis.log")))
            self._open(stack)
            stack.enter_context(self.signals.catching(self._desk.end))
            variables = worker_variables(plan.run_file, plan.recipe.env)
            folder.save_worker_env(variables)
            self._introduce()
            if plan.environment.info.index and Path(plan.recipe.env.index).is_absolute():
                variables["RUSSET_INDEX"] = os.environ.get("RUSSET_INDEX") or plan.recipe.env.index
            workers = stack.enter_context(closing(LocalWorkers(plan.workers, variables, folder.logs, self._on_refusal)))
            progress = Progress(self._console, self._desk.summary)
            with progress.showing(), self._notifier.watching(self._desk.summary, lambda: self._desk.dispatcher.usable):
                self._train(progress, stack)
            return self._conclude(workers)

    def _open(self, stack: ExitStack) -> None:
        """Claim the run, and start answering workers and commands."""
        plan, folder, recipe, run = self._plan, self._folder, self._plan.recipe, self._plan.run_file.run
        client = stack.enter_context(connect(plan.run_file.redis_url))
        term = self._term = max(plan.run_file.term, latest_term(client, run)) + 1
        # Claimed first: a folder that recorded a term which another trainer won would take itself to be current.
        plan.store.claim(term, recipe.queue.worker_timeout, self._on_passed)
        stack.callback(plan.store.release)
        folder.held_out.replace(plan.held_out)
        folder.save_run_file(run_file := plan.run_file.model_copy(update={"term": term}))
        port = TrainerChannel(client, run, term)
        port.claim()
        for name in self._spec.files:
            with (folder.description / name).open("rb") as file:
                plan.store.put(model_key(name), file)
        plan.backlog.refresh()
        if plan.prompts:
            plan.backlog.add_recipe_prompts(plan.prompts, recipe.data.epochs, recipe.seed)
            plan.prompts.clear()
        save_identity(plan.store, folder, run_file)

        earlier = folder.saved_summary() or Summary(run=run)
        self._desk = self._make_desk(earlier)
        self._history = History(folder.path, self._tokenizer.decode, self._start.step)
        above = max(self._start.version, earlier.version if earlier.versions else -1)
        self._publisher = Publisher(
            plan.store, recipe.weights, folder.path, recipe.train.max_idle, self._announce, self._fail, above
        )
        self._head = make_head_writer(plan, term, self._spec, *self._listen(stack))
        invitations = Invitations(folder.invites, run)
        self._service = RedisIO(
            self._desk, port, plan.backlog, invitations, self._token_env.prompt_tokens, self._head, self._save_summary
        )
        self._service.on_broken_route = self._publisher.repair
        scrape = functools.partial(snapshot, client, lambda: [self._desk.summary()])
        url = stack.enter_context(serve_metrics(scrape, plan.metrics or TRAINER_ADDRESS, or_any_port=not plan.metrics))
        self._desk.note(metrics_url=url)
        stack.callback(self._service.close)
        self._service.start()
        folder.started()

    def _make_desk(self, earlier: Summary) -> Coordinator:
        plan, recipe, start, cut = (
            self._plan,
            self._plan.recipe,
            self._start,
            LedgerSnapshot.model_validate(self._start.ledger),
        )
        if cut.cursor > len(plan.backlog):
            raise UserError(f"{plan.store} lacks some of this run's prompts. Restore its backlog folder from a copy.")
        dispatcher = Dispatcher(
            Rules(self._term, recipe.seed, self._spec, recipe.queue, check_record),
            Ledger(cut, len(plan.backlog)),
            Fleet(earlier),
            AdmissionWindow(recipe.train.groups_per_step, recipe.train.max_staleness, recipe.train.steps, start.step),
            Trust(recipe.verify, earlier.standings),
        )
        summary = Summary(
            run=earlier.run, term=self._term, steps=start.step, eval=start.scores, target_steps=recipe.train.steps
        )
        return Coordinator(
            dispatcher,
            summary.model_copy(update={"version": earlier.version, "versions": earlier.versions}),
            self._held_out,
            Patience(recipe.train.max_idle, recipe.eval.timeout),
            Journal(self._folder.path / "failed.jsonl"),
            open_ended=not has_own_prompts(recipe.data, plan.environment),
            explain=explain_stall,
        )

    def _listen(self, stack: ExitStack) -> tuple[ProxyAddress | None, str | None]:
        """Open the gate, if there is to be one. Returns its address, and its secret if it serves the store."""
        run_file, store, path = self._plan.run_file, self._plan.store.inner, self._folder.path
        if not (listening := run_file.listening):
            return None, None
        served = store.root if isinstance(store, FolderStore) else None
        stack.enter_context(closing(start_proxy(listening, path, run_file.redis_url, served)))
        certificate = pack_certificate(certificate_file(path, listening.advertise).read_text())
        return ProxyAddress(address=listening.advertise, certificate=certificate), listening.secret if served else None

    def _introduce(self) -> None:
        plan, path, run = self._plan, self._folder.path, self._plan.run_file.run
        verb = f"Resuming at step {self._start.step}:" if plan.run_file.term else "Starting"
        log.info("%s run %s in %s. Weights go to %s.", verb, run, path, plan.store)
        if plan.run_file.uploads:
            log.info(
                "Checkpoints go there too. On another machine, resume with: --store %s --run %s", plan.location, run
            )
        log.info("Metrics are at %s.", self._desk.summary().metrics_url)
        if listening := plan.run_file.listening:
            log.info("Listening as %s. Invite a machine with: russet invite NAME --dir %s", listening.advertise, path)
        elif not plan.workers:
            log.info("Start a worker with: set -a; . %s; set +a; rq worker", self._folder.worker_env.absolute())
        if not len(plan.backlog):
            log.info("Add prompts with: russet enqueue FILE --dir %s", path)

    def _train(self, progress: Progress, stack: ExitStack) -> None:
        """Train until the run ends, then save what there is to save, whatever ended it."""
        trainer = None
        with closing(Uploader(self._plan.store, self._folder, self._term, self._fail)) as uploader:
            with self._failing():
                trainer = self._make_trainer(progress, stack)
                if self._plan.run_file.uploads:
                    trainer.on_checkpoint = uploader.offer
                    if self._checkpoint:
                        uploader.offer(self._checkpoint)
                trainer.run()
            self._service.close_inbox()
            self._desk.close()
            saving = trainer if not (self._service.superseded or self._passed) else None
            if saving:
                with self._failing():
                    saving.checkpoint()
            self._desk.note(activity="exporting")
            self._publisher.close()
            if saving and saving.consistent and not saving.learner.ranks.broken:
                with self._failing():
                    from russet.run.assembly import leave_model

                    leave_model(self._plan, self._folder, saving.learner)
                    self.exported = True

    def _make_trainer(self, progress: Progress, stack: ExitStack) -> "Trainer":
        # Imported late: the workers load torch in these same seconds.
        from russet.run.assembly import make_learner, settle_base
        from russet.trainer.loop import Trainer
        from russet.trainer.text.audit import Auditor

        plan, folder, recipe, spec = self._plan, self._folder, self._plan.recipe, self._spec
        if (base := settle_base(plan, folder)) and recipe.train.lora_rank:
            self._head.set_base(base)
        learner = make_learner(plan, folder, self._checkpoint, spec.vocabulary, bool(base), self._ranks)
        learner.prove_fit(self._longest_prompt, min(spec.max_new_tokens, spec.context - self._longest_prompt))
        trackers = Trackers(recipe.log, spec.run, folder.path, recipe.settings(), self._start.step)
        stack.callback(trackers.close)

        def report(event: StepMetrics | Score) -> None:
            progress.report(event)
            trackers.record(event)

        auditor = Auditor(learner, spec, self._token_env, recipe.env.regrade)
        parts = (learner, auditor, self._desk, self._publisher, self._checkpoints, self._history)
        return Trainer(*parts, recipe.train, recipe.eval, self._start, report, self._head.set_reference)

    def _conclude(self, workers: LocalWorkers) -> Summary:
        ending = self._desk.ending
        assert ending
        self._head.end(ending)
        self._desk.note(state=ending.state, reason=ending.reason, activity="ended")
        self._service.flush()
        workers.close()
        deadline = time.monotonic() + (FAREWELL if self._plan.run_file.own_redis else 1.0)
        while time.monotonic() < deadline and any(worker.present for worker in self._desk.summary().workers):
            time.sleep(0.05)
        self._service.close()
        self._service.flush()
        summary = self._desk.summary()
        try:
            save_report(self._folder.report(summary), self._folder.path / "report.html")
        except UserError as error:
            log.warning("%s", error)
        return summary

    def _announce(self, version: int, links: list[StoredObject]) -> None:
        self._head.set_version(version, links)
        versions = [StoredVersion(version=link.version, kind=link.kind, bytes=link.bytes) for link in links]
        self._desk.note(version=version, versions=versions)
        self._service.move_head(version)

    def _save_summary(self, summary: Summary) -> None:
        with suppress(OSError):  # A full disk is reported by the checkpoint, which matters more.
            self._folder.save_summary(summary)

    def _fail(self, reason: str) -> None:
        self._desk.end(Ending("failed", reason.rstrip("."), evaluate=False))

    def _on_passed(self) -> None:
        self._passed = True
        if hasattr(self, "_desk"):
            self._fail(TAKEN_OVER)

    def _on_refusal(self, reason: str) -> None:
        log.warning("%s.", reason.capitalize()[0] + reason[1:])
        workers = self._desk.summary().workers
        if not any(worker.present and not worker.problem for worker in workers):
            self._fail(next((f"{reason}: {worker.problem}" for worker in workers if worker.problem), reason))

    @contextmanager
    def _failing(self) -> Iterator[None]:
        """Turn an error into the reason that the run failed."""
        try:
            yield
        except UserError as error:
            self._fail(str(error))
        except Exception as error:
            log.debug("The trainer failed", exc_info=True)
            self._fail(f"{type(error).__name__}: {brief(error)}. See {self._folder.logs / 'trainer.log'}")


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.getLogger("russet").addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger("russet").removeHandler(handler)
        with suppress(OSError):
            handler.close()
