"""What a release promises to keep: its interface, and a run as it stores one.

`python -m tests.support.release` records both for the present version, under tests/released.
"""

import tarfile
import tempfile
from pathlib import Path

import orjson
import typer

import russet
from russet.cli import app
from russet.monitoring.exporter import HELP
from russet.queues.summary import StepMetrics, Summary
from russet.recipe.schema import KEYS
from tests.support.runs import ROOT, Run
from tests.support.tiny import make_model

RELEASED = ROOT / "tests" / "released"


def interface():
    """Return a sorted line for each public name: Python exports, commands, flags, recipe keys, metrics, JSON fields."""

    def commands(path, command):
        """Yield each flag of a command, and each subcommand with its own flags."""
        yield from (f"{path} {flag}" for each in command.params for flag in each.opts if flag.startswith("-"))
        for name, inner in getattr(command, "commands", {}).items():
            yield from [f"{path} {name}", *commands(f"{path} {name}", inner)]

    def fields(model):
        """List the JSON fields of a pydantic model and of the models within it."""
        schema = model.model_json_schema()
        parts = {model.__name__: schema} | schema.get("$defs", {})
        return [f"json {name}.{key}" for name, part in parts.items() for key in part.get("properties", ())]

    names = [*(f"python {name}" for name in russet.__all__), *(f"recipe {key}" for key in KEYS)]
    names += [*(f"metric {name}" for name in HELP), *fields(Summary), *fields(StepMetrics)]
    return sorted({*names, *commands("russet", typer.main.get_command(app))})


def store_run(path):
    """Train a tiny model for three steps, and archive the run and one export at `path`, free of local paths."""

    def anonymous(entry):
        return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tempfile.TemporaryDirectory() as scratch:
        make_model(Path(scratch, "tiny"), "llama", width=16)
        run = Run(Path(scratch), "tiny")
        run.train(data__path=run.prompts(200).name, train__steps=3, train__learning_rate=1e-5)
        run.finish()
        run.command("export", "--version", 2, run.root / "version-2")
        for settings in run.dir.rglob("run.json"):
            settings.write_text(settings.read_text().replace(str(run.root.resolve()), "/gone"))
        left_out = {"logs", "lock", "worker.env", "report.html"}
        with tarfile.open(path, "w:xz") as archive:
            for each in [run.recipe, run.root / "version-2", *sorted(run.dir.iterdir())]:
                if each.name not in left_out:
                    archive.add(each, each.relative_to(run.root), filter=anonymous)


if __name__ == "__main__":
    folder = RELEASED / russet.__version__
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "interface.json").write_bytes(orjson.dumps(interface(), option=orjson.OPT_INDENT_2))
    store_run(folder / "run.tar.xz")
