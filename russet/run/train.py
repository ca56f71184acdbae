"""`russet train`, alone or as one of torchrun's ranks."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from russet.errors import brief
from russet.files.journal import Journal
from russet.monitoring.notify import Notifier
from russet.monitoring.status import closing_lines
from russet.monitoring.terminal import console
from russet.recipe.schema import build_recipe
from russet.run.folder import RunFolder
from russet.run.preflight import Request, preflight, recover, resolve_recipe
from russet.run.session import Session, logging_to
from russet.runtime import use_one_malloc_arena

if TYPE_CHECKING:
    from russet.trainer.ranks import Ranks

out, err = console(), console(stderr=True)


def train_or_follow(request: Callable[[], tuple[Request, Path]]) -> int:
    """Returns the exit status. Only rank 0 reads the request."""
    use_one_malloc_arena()
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE") == "1":
        return _train(*request(), None)
    from russet.trainer.ranks import process_group
    from russet.trainer.text.building import run_follower_rank

    with process_group() as ranks:
        if ranks.rank == 0:
            return _train(*request(), ranks)
        run_follower_rank(ranks)
    return 0


def _train(request: Request, path: Path, ranks: "Ranks | None") -> int:
    home = RunFolder(path)
    # A mistake in the recipe leaves no folder behind. A run that is still to be fetched may have the rest of it.
    if request.run and not home.run_file():
        given = (request.settings | request.overrides).items()
        recipe = build_recipe({"model.name": "none", "env.name": "none"} | {k: v for k, v in given if "notify." in k})
    else:
        recipe = resolve_recipe(request, home.run_file())[0]
    with home.held(), logging_to(home.logs / "trainer.log"), ExitStack() as stack:
        notifier, at_hand = Notifier(recipe.notify, home.path), sys.stdin is not None and sys.stdin.isatty()
        try:
            recover(request, home)
            earlier, summary, caught, exported = home.run_file(), home.saved_summary(), None, home.model.exists()
            unchanged = earlier and earlier.settings == resolve_recipe(request, earlier)[0].settings()
            if summary and summary.state == "finished" and unchanged and exported:
                err.print("This run has already finished. Change train.steps to go on, or use another --dir.")
            else:
                plan = preflight(request, home, stack)
                notifier.run, at_hand = plan.run_file.run, False
                summary = (term := Session(plan, home, out, ranks, notifier)).run()
                caught, exported = term.signals.caught, term.exported
        except Exception as error:
            if not at_hand:  # A command that turns the machine off is no answer to a typing mistake.
                notifier.send("failed", brief(error), 0)
            raise
        if caught != signal.SIGINT:
            notifier.send(summary.state, summary.reason or "", summary.steps)
    samples = Journal(home.path / "samples.jsonl").rows()
    made = {"Report": home.path / "report.html"} | ({"Adapter": home.adapter, "Model": home.model} if exported else {})
    out.print("\n".join(closing_lines(summary, samples, {name: path for name, path in made.items() if path.exists()})))
    return 1 if summary.state == "failed" else 128 + caught if caught else 0
