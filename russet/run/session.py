"""One term of a run: start its parts, train, and end them in order."""

import functools
import logging
import os
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from redis import Redis
from rich.console import Console

from russet.environments.protocol import BadPrompt
from russet.errors import UserError, brief
from russet.files.journal import Journal
from russet.host.local_workers import LocalWorkers
from russet.host.redis_server import RedisServer
from russet.monitoring.diagnosis import explain_stall
from russet.monitoring.exporter import TRAINER_ADDRESS, serve_metrics
from russet.monitoring.notify import Notifier
from russet.monitoring.progress import Progress
from russet.monitoring.trackers import Trackers
from russet.monitoring.waits import waiting_for
from russet.producers.config import LAYOUT_KEYS
from russet.producers.coordinator import Coordinator
from russet.producers.dispatch.admission import AdmissionWindow
from russet.producers.dispatch.dispatcher import Dispatcher, DispatchRules
from russet.producers.dispatch.fleet import Fleet
from russet.producers.dispatch.staleness import StalenessBound
from russet.producers.dispatch.trust import Trust
from russet.producers.invitations import Invitations
from russet.producers.redis_io import RedisIO
from russet.producers.stopping import StopRules
from russet.queues.batches import Ending
from russet.queues.client_channel import snapshot
from russet.queues.connection import connect
from russet.queues.invites import pack_certificate
from russet.queues.messages import Head, ProxyAddress
from russet.queues.summary import Score, StepMetrics, StoredVersion, Summary
from russet.queues.trainer_channel import TrainerChannel, latest_term
from russet.recipe.facts import recipe_facts
from russet.recipe.tasks import WEIGHT, split_key
from russet.remote.listening import certificate_file, start_proxy
from russet.remote.user_code import code_to_install
from russet.run.backups import Uploader, upload_run_file
from russet.run.best import export_best, open_best
from russet.run.control_workload import ControlWorkload, with_segments
from russet.run.environment_watch import watching_environment
from russet.run.export import save_report
from russet.run.folder import RunFolder, worker_variables
from russet.run.head import HeadWriter, published_index
from russet.run.indexes import api_key
from russet.run.leftovers import clear_folder_store, clear_run_folder
from russet.run.preflight import Plan
from russet.run.rivals import check_no_live_trainer
from russet.run.signals import Signals
from russet.run.tasks import restore_ledger, searching_task
from russet.run.text_workload import TextWorkload
from russet.run.watcher import Watcher
from russet.run.workload import Workload
from russet.trainer.checkpoints import Checkpoint, Checkpoints, Manifest
from russet.trainer.history import History
from russet.trainer.loop import Trainer
from russet.weights.chain import BASE_PREFIX, StoredObject, base_from_listing, model_key
from russet.weights.ownership import TAKEN_OVER
from russet.weights.publisher import Publisher
from russet.weights.stores import FolderStore, StoreError

if TYPE_CHECKING:
    from russet.trainer.ranks import Ranks

log = logging.getLogger(__name__)

LINGER_SECONDS = 30.0
"""The longest that the run's own Redis stays up for workers to hear that the run has ended."""
STOP_LINGER_SECONDS = 1.0
"""The least that it stays up after a stop or a failure, so that `russet stop --redis` can read the outcome."""


class Session:
    """Runs one term, for any workload, from a plan that has passed preflight.

    It builds and owns every part: Redis, the TLS proxy, local workers, the coordinator, its I/O threads, the publisher
    and the trainer. `run` blocks, on the main thread. The parts' own threads call back only the `_on_` methods.
    """

    def __init__(
        self,
        plan: Plan,
        folder: RunFolder,
        console: Console,
        ranks: "Ranks | None",
        notifier: Notifier,
        open_workload: Callable[[Plan, RunFolder, Checkpoint | None], Workload] | None = None,
    ) -> None:
        """`open_workload` builds the workload, if that is not the one that the recipe names."""
        self._folder = folder
        self._console = console
        self._ranks = ranks
        self._notifier = notifier
        self._checkpoints = Checkpoints(folder.checkpoints)
        self._checkpoint = self._checkpoints.latest()
        self._start = self._checkpoint.manifest if self._checkpoint else Manifest()
        if plan.recipe.is_control:
            plan = with_segments(plan, self._start)
        self._plan = plan
        open_workload = open_workload or (ControlWorkload if plan.recipe.is_control else TextWorkload)
        with waiting_for("the starting model to download"):
            self._workload: Workload = open_workload(plan, folder, self._checkpoint)
        try:
            self._held_out = [(row, self._workload.intake.prepare(row)) for row in plan.held_out]
        except BadPrompt as error:
            raise UserError(f"A held-out prompt cannot be used: {error}. Take it out of its file.") from error
        self._claim_lost = False
        self.signals = Signals()
        self.exported = False
        """Whether this term wrote the final model."""

    def run(self) -> Summary:
        """Train until the run ends, save what there is to save, and return the final summary."""
        plan = self._plan
        folder = self._folder
        with ExitStack() as stack:
            if plan.run_file.own_redis:
                stack.enter_context(closing(RedisServer(plan.run_file.redis_url, folder.logs / "redis.log")))
            client = stack.enter_context(connect(plan.run_file.redis_url))
            with waiting_for("the run's files to be uploaded"):
                channel = self._claim_run(client, stack)
            self._start_serving(channel, stack)
            coordinator = self._coordinator
            stack.enter_context(self.signals.catching(coordinator.end))
            stack.enter_context(Watcher(coordinator, folder).watching())
            variables = worker_variables(plan.run_file, [task.env for task in plan.tasks])
            folder.save_worker_env(variables)
            self._log_instructions()
            if (searcher := searching_task(plan.tasks)) and Path(searcher.env.index).is_absolute():
                variables["RUSSET_INDEX"] = os.environ.get("RUSSET_INDEX") or searcher.env.index
            if plan.estimate and plan.workers:
                variables["RUSSET_MEMORY"] = os.environ.get("RUSSET_MEMORY") or str(plan.estimate.worker_gb)
            workers = LocalWorkers(plan.workers, variables, folder.logs, self._on_local_refusal)
            stack.callback(workers.close)
            progress = Progress(self._console, coordinator.summary)
            with progress.showing(), self._notifier.watching(coordinator.summary, lambda: coordinator.usable_groups):
                self._train(progress, stack)
            return self._finish(workers)

    def _claim_run(self, client: Redis, stack: ExitStack) -> TrainerChannel:
        """Take the next term in the store, the folder and Redis, and upload the run's files and own prompts."""
        plan = self._plan
        folder = self._folder
        recipe = self._plan.recipe
        # A trainer that was killed while it started may have claimed a term in the store that nothing else records.
        own_term = plan.store.own_term()
        check_no_live_trainer(client, plan.run_file.run, own_term)
        self._term = max(plan.run_file.term, latest_term(client, plan.run_file.run), own_term or 0) + 1
        # The store first: a folder that recorded a term which another trainer won would take itself to be current.
        plan.store.claim(self._term, recipe.queue.worker_timeout, self._on_claim_lost)
        stack.callback(plan.store.release)
        clear_run_folder(folder, self._checkpoint)
        if isinstance(plan.store.inner, FolderStore):
            clear_folder_store(plan.store.inner.root, self._term)
        folder.held_out.replace(plan.held_out)
        run_file = plan.run_file.model_copy(update={"term": self._term})
        folder.begin_term(run_file)
        channel = TrainerChannel(client, run_file.run, self._term)
        channel.claim()
        for name in self._workload.intake.spec.files:
            with (folder.description / name).open("rb") as file:
                plan.store.put(model_key(name), file)
        plan.backlog.refresh()
        for task in plan.tasks:
            if task.prompts:
                plan.backlog.add_recipe_prompts(task.prompts, task.data.epochs, recipe.seed, task.name)
                task.prompts.clear()
            plan.backlog.extend_epochs(task.data.epochs, task.name)
        upload_run_file(plan.store, folder, run_file)
        return channel

    def _start_serving(self, channel: TrainerChannel, stack: ExitStack) -> None:
        """Build the coordinator and what surrounds it, and start answering workers, commands and Prometheus."""
        plan = self._plan
        folder = self._folder
        recipe = self._plan.recipe
        earlier = folder.saved_summary() or Summary(run=plan.run_file.run)
        self._coordinator = self._make_coordinator(earlier)
        self._history = History(folder.path, self._workload.render_sample, self._start.step)
        self._head = self._make_head(stack)
        last_version = max(self._start.version, earlier.version if earlier.versions else -1)
        self._best = open_best(plan)
        if self._best:
            stack.callback(self._best.close)
            self._coordinator.update_summary(best=self._best.score)
        self._publisher = Publisher(
            plan.store,
            recipe.weights,
            folder.path,
            recipe.train.max_idle,
            self._on_version,
            self._fail,
            last_version,
            versions_to_keep=self._best.versions_to_keep if self._best else tuple,
        )
        self._redis_io = RedisIO(
            self._coordinator,
            channel,
            plan.backlog,
            Invitations(folder.invites, plan.run_file.run),
            self._head,
            prepare=self._workload.intake.prepare,
            save_summary=self._on_summary,
            request_anchor=self._publisher.request_anchor,
        )
        scrape = functools.partial(snapshot, channel.client, lambda: [self._coordinator.summary()])
        url = stack.enter_context(serve_metrics(scrape, plan.metrics or TRAINER_ADDRESS, or_any_port=not plan.metrics))
        self._coordinator.update_summary(metrics_url=url)
        stack.callback(self._redis_io.close)
        self._redis_io.start()
        folder.mark_started()

    def _make_coordinator(self, earlier: Summary) -> Coordinator:
        """Restore the ledger from the checkpoint, and the workers' totals from the last term's summary."""
        plan = self._plan
        recipe = self._plan.recipe
        start = self._start
        bound = StalenessBound(recipe.train.max_staleness, earlier.staleness)
        dispatcher = Dispatcher(
            DispatchRules(self._term, recipe.seed, recipe.queue, self._workload.intake),
            restore_ledger(recipe, plan.backlog, start.ledger, str(plan.store)),
            Fleet(earlier),
            AdmissionWindow(recipe.train.groups_per_step, bound, recipe.train.steps, start.step, recipe.is_control),
            Trust(recipe.verify, earlier.standings),
        )
        summary = Summary(
            run=earlier.run,
            workload=self._workload.intake.spec.workload,
            term=self._term,
            steps=start.step,
            eval=start.scores,
            target_steps=recipe.train.steps,
            version=earlier.version,
            versions=earlier.versions,
            recipe=recipe_facts(recipe, (task.name for task in plan.tasks if task.weight and task.has_own_prompts)),
        )
        open_ended = not (recipe.is_control or all(task.has_own_prompts for task in plan.tasks if task.weight))
        rules = StopRules(recipe.train.max_idle, recipe.eval.timeout, open_ended, self._goal())
        failures = Journal(self._folder.path / "failed.jsonl")
        return Coordinator(dispatcher, summary, self._held_out, rules, failures, explain_stall)

    def _goal(self) -> str | None:
        """Return the setting at which the run finishes, unless that is `train.steps`."""
        recipe = self._plan.recipe
        # `with_segments` lowers the plan's train.steps to what reaches the total. The record has the user's own.
        if recipe.train.steps < self._plan.run_file.settings["train.steps"]:
            return f"control.total_steps={recipe.control.total_steps}"
        return None

    def _make_head(self, stack: ExitStack) -> HeadWriter:
        """Build the head for this term, first starting the TLS proxy that it names if the run has `--listen`."""
        plan = self._plan
        path = self._folder.path
        proxy = None
        secret = None
        if listening := plan.run_file.listening:
            store = plan.store.inner
            served = store.root if isinstance(store, FolderStore) else None
            stack.enter_context(closing(start_proxy(listening, path, plan.run_file.redis_url, served)))
            certificate = pack_certificate(certificate_file(path, listening.advertise).read_text())
            proxy = ProxyAddress(address=listening.advertise, certificate=certificate)
            secret = listening.secret if served else None
        key = api_key() if any(task.env.url or task.env.retriever_url for task in plan.tasks) else None
        settings = plan.run_file.settings
        layout = {name: value for name, value in settings.items() if split_key(name)[1] in (*LAYOUT_KEYS, WEIGHT)}
        code = code_to_install(task.env for task in plan.tasks)
        head = Head(term=self._term, spec=self._workload.intake.spec, gate=proxy, api_key=key, layout=layout, code=code)
        return HeadWriter(head, plan.store, secret, published_index(plan))

    def _log_instructions(self) -> None:
        """Tell the user where the run is, and how to add workers and prompts."""
        plan = self._plan
        path = self._folder.path
        flag = self._folder.flag
        worker_env = shlex.quote(str(self._folder.worker_env.absolute()))
        run = self._plan.run_file.run
        verb = f"Resuming at step {self._start.step}:" if plan.run_file.term else "Starting"
        log.info("%s run %s in %s. Weights go to %s.", verb, run, path, plan.store)
        if plan.run_file.uploads:
            store = shlex.quote(plan.location)
            log.info("Checkpoints go there too. On another machine, resume with: --store %s --run %s", store, run)
        log.info("Metrics are at %s.", self._coordinator.summary().metrics_url)
        if listening := plan.run_file.listening:
            log.info("Listening as %s. Invite a machine with: russet invite NAME %s", listening.advertise, flag)
        elif not plan.workers:
            log.info("Start a worker with: set -a; . %s; set +a; rq worker", worker_env)
        if not len(plan.backlog):
            log.info("Add prompts with: russet enqueue FILE%s %s", " --task NAME" * bool(plan.recipe.tasks), flag)

    def _train(self, progress: Progress, stack: ExitStack) -> None:
        """Train until the run ends, then checkpoint and export if that is safe, whatever ended it."""
        trainer = None
        with closing(Uploader(self._plan.store, self._folder, self._term, self._fail)) as uploader:
            upload = uploader.offer if self._plan.run_file.uploads else lambda _: None
            with self._fail_run_on_error():
                trainer = self._make_trainer(progress, upload, stack)
                if self._checkpoint:
                    upload(self._checkpoint)
                with watching_environment(self._coordinator, self._workload):
                    trainer.run()
            self._redis_io.close_inbox()
            self._coordinator.end_training()
            if self._lost_store():
                trainer = None  # The run is another trainer's, so this one saves nothing.
            if trainer:
                with self._fail_run_on_error():
                    trainer.checkpoint()
            self._coordinator.update_summary(activity="exporting")
            self._publisher.close()
            if trainer and trainer.can_save:
                with self._fail_run_on_error():
                    self._workload.export(trainer.learner)
                    self.exported = True
                    signalled = self.signals.caught is not None
                    export_best(self._folder, self._coordinator.summary(), self._publisher.version, signalled)

    def _lost_store(self) -> bool:
        """Return whether a later trainer has the run's store. One that took only its Redis works from a copy."""
        if self._claim_lost or not self._redis_io.superseded:
            return self._claim_lost
        try:
            return self._plan.store.own_term() != self._term
        except StoreError:
            return True

    def _make_trainer(self, progress: Progress, upload: Callable[[Checkpoint], None], stack: ExitStack) -> Trainer:
        """Load the workload's learner, which takes the longest, and build the training loop around it."""
        plan = self._plan
        recipe = self._plan.recipe
        learner = self._workload.learner(self._ranks)
        if recipe.train.lora_rank and (base := base_from_listing(plan.store.sizes(BASE_PREFIX))):
            self._head.set_base(base)
        trackers = Trackers(recipe.log, plan.run_file.run, self._folder.path, recipe.settings(), self._start.step)

        @stack.push
        def close_trackers(error: type[BaseException] | None, *_: object) -> None:
            ending = self._coordinator.ending
            trackers.close(failed=bool(error) or not ending or ending.state == "failed")

        def report(event: StepMetrics | Score) -> None:
            progress.report(event)
            trackers.record(event)

        return Trainer(
            learner=learner,
            coordinator=self._coordinator,
            publisher=self._publisher,
            checkpoints=self._checkpoints,
            history=self._history,
            config=recipe.train,
            evaluation=recipe.eval,
            saved=self._start,
            on_progress=report,
            on_reference=self._head.set_reference,
            on_checkpoint=upload,
            task_weights={task.name: task.weight for task in plan.tasks},
            best=self._best,
        )

    def _finish(self, workers: LocalWorkers) -> Summary:
        """Tell workers that the run has ended, wait for them to leave, and write the last summary and the report."""
        coordinator = self._coordinator
        ending = coordinator.ending
        assert ending
        self._head.set_ending(ending)
        coordinator.update_summary(state=ending.state, reason=ending.reason, activity="ended")
        self._redis_io.flush()
        own_redis = self._plan.run_file.own_redis
        earliest = time.monotonic() + (STOP_LINGER_SECONDS if own_redis and ending.state != "finished" else 0.0)
        workers.close()
        deadline = time.monotonic() + (LINGER_SECONDS if own_redis else 1.0)
        while time.monotonic() < (deadline if coordinator.present_workers() else earliest):
            time.sleep(0.05)
        self._redis_io.close()
        self._redis_io.flush()
        summary = coordinator.summary()
        try:
            save_report(self._folder.report(summary), self._folder.path / "report.html")
        except UserError as error:
            log.warning("%s", error)
        return summary

    def _on_version(self, version: int, objects: list[StoredObject]) -> None:
        """Announce a version that the publisher has uploaded, to workers and in the summary."""
        self._head.set_version(version, objects)
        stored = [StoredVersion(version=each.version, kind=each.kind, bytes=each.bytes) for each in objects]
        self._coordinator.set_version(version, stored)

    def _on_summary(self, summary: Summary) -> None:
        """Write summary.json."""
        with suppress(OSError):  # A full disk is reported by the checkpoint, which matters more.
            self._folder.save_summary(summary)

    def _on_claim_lost(self) -> None:
        """Fail this term without saving, because a later trainer has claimed the store."""
        self._claim_lost = True
        if hasattr(self, "_coordinator"):  # Before there is one, the store's next write ends the term.
            self._fail(TAKEN_OVER)

    def _on_local_refusal(self, reason: str) -> None:
        """Warn that a local worker cannot serve the run, and fail the run if no other worker can."""
        log.warning("%s.", reason[0].upper() + reason[1:])
        workers = self._coordinator.summary().workers
        if not any(worker.present and not worker.problem for worker in workers):
            self._fail(next((f"{reason}: {worker.problem}" for worker in workers if worker.problem), reason))

    def _fail(self, reason: str) -> None:
        """End the run as failed. Any thread may call it."""
        self._coordinator.end(Ending.failure(reason))

    @contextmanager
    def _fail_run_on_error(self) -> Iterator[None]:
        """Catch any error in the block, and make it the reason that the run failed."""
        try:
            yield
        except UserError as error:
            self._fail(str(error))
        except Exception as error:
            log.debug("The trainer failed", exc_info=True)
            self._fail(f"{type(error).__name__}: {brief(error)}. See {self._folder.logs / 'trainer.log'}")
