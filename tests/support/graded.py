"""Runs on a virtual clock whose graders fail to order."""

from russet.producers.dispatch.breaker import Failure
from russet.producers.dispatch.mixed_ledger import MixedLedger, MixedSnapshot
from russet.queues.tasks import with_task
from russet.queues.verdicts import Verdict
from tests.support.dispatch import VirtualRun

TYPO = "AttributeError: 'str' object has no attribute 'lowr' (mine.py, line 2)"
REFUSED = "ConnectionRefusedError: Connection refused (mine.py, line 9)"
NO_PACKAGE = "ModuleNotFoundError: No module named 'sympy' (mine.py, line 1)"


class GradedRun(VirtualRun):
    """A run whose workers' and trainer's graders fail as `faults` says: by name, a function from a row to an error."""

    def __init__(self, prompts=40, workers=("a",), **options):
        super().__init__(prompts, **{"max_attempts": 1} | options)
        self.breaker = self.dispatcher.breaker
        self.breaker.enabled = True
        self.faults = {}
        self.on_any_reply = True
        self.conclusive = True
        self.failed_groups = 0
        for name in workers:
            self.worker(name, groups=4)

    def fail_everywhere(self, fault):
        self.faults = dict.fromkeys([*self.workers, "trainer"], fault)

    def play(self, seconds):
        """Let each worker return a group every half second, until the time is up or the run is found broken."""
        end = self.now + seconds
        while self.now < end and not self.breaker.broken:
            self.turn(0.5, trainer_waiting=True)
            self.serve_dry_run()
            for name, worker in self.workers.items():
                for prompt in worker.prompts[:1]:
                    error = self.faults.get(name, lambda _: None)(prompt)
                    self.failed_groups += bool(error)
                    worker.finish(prompt, **({"failure": Verdict.ENV_ERROR, "detail": error} if error else {}))
            self.step(*self.workers.values())
        return self.ledger.counts()

    def wait(self, seconds):
        """Let time pass in which no group ends, as on a slow fleet, and serve the dry runs that fall due."""
        for _ in range(seconds):
            self.step(*self.workers.values())
            self.turn(1, trainer_waiting=True)
            self.serve_dry_run()

    def serve_dry_run(self):
        if asked := self.breaker.next_dry_run(self.now):
            self.breaker.on_dry_run(asked, self.dry_run(asked.controls), self.dry_run(asked.suspects), self.now)

    def dry_run(self, tasks):
        errors = [self.faults.get("trainer", lambda _: None)(task.prompt["id"]) for task in tasks]
        if errors and all(errors):
            return Failure(errors[0], errors[0] == REFUSED, self.on_any_reply, self.conclusive)
        return None


class GradedMix(GradedRun):
    """Two tasks of 200 prompts each: `code`, and then `sums`."""

    def make_ledger(self, snapshot, prompts):
        return MixedLedger(
            MixedSnapshot(), {"code": 1.0, "sums": 1.0}, [("code", range(200)), ("sums", range(200, 400))]
        )

    def row(self, number):
        return with_task({"id": number}, "code" if number < 200 else "sums")


def fail(worker, error, prompt=None):
    worker.finish(prompt, failure=Verdict.ENV_ERROR, detail=error)
