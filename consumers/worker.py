"""The class that `rq worker` runs."""

import logging
import os
import signal
import sys
from contextlib import closing
from types import FrameType
from typing import Any

from rq import SimpleWorker
from rq.logutils import setup_loghandlers

from russet.consumers.connection import GaveUp, RunConnection
from russet.consumers.fetcher import Fetcher, Gate
from russet.consumers.identity import claim_identity
from russet.consumers.loop import WorkerLoop
from russet.consumers.settings import from_environment
from russet.consumers.text.engines.choice import engine_name
from russet.consumers.text.memory import GB
from russet.errors import UserError
from russet.files.cache import cache_folder
from russet.files.env_file import load_env_file
from russet.http.addresses import join_address
from russet.queues.connection import TIMEOUT
from russet.queues.credentials import invited_as
from russet.queues.rq_view import live_runs
from russet.queues.worker_channel import WorkerChannel
from russet.runtime import reduce_gc_overhead, use_one_malloc_arena

log = logging.getLogger(__name__)


class Worker(SimpleWorker):
    """Generates rollouts for one run. It takes no rq jobs, and never forks: a fork would crash Metal."""

    def __init__(self, queues: Any, name: str | None = None, *arguments: Any, **options: Any) -> None:
        # The name is free text, which Redis would refuse as a client name.
        self._given_name = name
        if options.get("prepare_for_work", True):
            name = None
        super().__init__(queues, name, *arguments, **options)
        self._stopping = False

    @property
    def connection_timeout(self) -> int:
        return int(TIMEOUT)

    def request_stop(self, signum: int, frame: FrameType | None) -> None:
        if self._stopping:
            sys.exit(128 + signum)
        self._stopping = True

    def work(self, burst: bool = False, logging_level: str | None = None, *arguments: Any, **options: Any) -> bool:
        formats = {key: options[key] for key in ("date_format", "log_format") if key in options}
        setup_loghandlers(logging_level or "INFO", name="russet", **formats)
        for signum in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signum, self.request_stop)
        try:
            if burst or options.get("max_jobs") or options.get("max_idle_time"):
                raise UserError("A russet worker serves its run to the end. Leave out --burst and the --max options.")
            self._consume()
        except (UserError, GaveUp) as error:
            log.error("%s", error)
            sys.exit(2 if isinstance(error, UserError) else 1)
        return True

    def _consume(self) -> None:
        reduce_gc_overhead()
        use_one_malloc_arena()
        load_env_file()
        if engine_name() == "mlx":  # A missing engine is reported before anything is downloaded.
            sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # Or transformers would load it, unused.
        settings, invited = from_environment(), invited_as(self.connection)
        run, invite = invited or (self._run(), None)
        server = self.connection.get_connection_kwargs()
        certificate = server.get("ssl_ca_certs")
        gate = Gate(join_address(server["host"], server["port"]), certificate) if invite and certificate else None
        fetcher = Fetcher(cache_folder() / "weights", settings.cache_gb * GB, gate)
        with claim_identity(os.environ.get("RUSSET_NAME") or self._given_name, invite) as identity:
            log.info("Worker %s is joining run %s.", identity.id, run)
            with closing(
                RunConnection(WorkerChannel(self.connection, run, identity.id), identity, settings.patience)
            ) as link:
                WorkerLoop(link, identity, settings, fetcher, lambda: self._stopping).run()

    def _run(self) -> str:
        """The queue on the command line, else RUSSET_RUN, else the only live run in this Redis."""
        named = [name for name in self.queue_names() if name != "default"]
        runs = named or os.environ.get("RUSSET_RUN", "").split() or live_runs(self.connection)
        if not runs:
            raise UserError(
                "This Redis has no live run. Start `russet train`, and use the variables in its worker.env."
            )
        if len(runs) > 1:
            raise UserError(f"A worker serves one run, and there are {', '.join(runs)}. Name one: rq worker {runs[0]}")
        return runs[0]
