"""What a release promises to keep: its interface, and runs as it stores them.

`python -m tests.support.release` records both for the present version, under tests/released.
"""

import inspect
import os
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
CONTROL_RECIPE = """
[env]
name = "gym:CartPole-v1"
[control]
envs = 2
segment_steps = 16
hidden_size = 8
[train]
groups_per_step = 4
[eval]
prompts = 2
"""


def interface():
    """Return a sorted line for each public name: Python names and arguments, commands, flags, keys, metrics, JSON."""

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

    def arguments(path, function):
        """List a function, and each of its arguments with the place at which it may be given."""
        parameters = enumerate(inspect.signature(function).parameters.values())
        places = ((each.name, "" if each.kind == each.KEYWORD_ONLY else f"{place}: ") for place, each in parameters)
        return [path, *(f"{path}({place}{name})" for name, place in places)]

    names = [*(f"python {name}" for name in russet.__all__), *(f"recipe {key}" for key in KEYS)]
    functions = {name: getattr(russet, name) for name in ("Grade", "Observation", "connect", "load_policy", "train")}
    functions |= {f"Run.{name}": each for name, each in vars(russet.Run).items() if not name.startswith("_")}
    names += [line for name, each in functions.items() for line in arguments(f"python {name}", each)]
    names += [*(f"metric {name}" for name in HELP), *fields(Summary), *fields(StepMetrics)]
    return sorted({*names, *commands("russet", typer.main.get_command(app))})


def train_plain(run):
    run.train(data__path=run.prompts(200).name, train__steps=3, train__learning_rate=1e-5)


def train_mix(run):
    """Start a run with what the plain one lacks: tasks, adapters, the int8 plane, and a best version."""
    tasks = "".join(
        f'[tasks.{name}]\nenv = "quickstart"\ndata = "{run.prompts(100, f"{name}.jsonl", seed).name}"\n'
        for seed, name in enumerate(["first", "second"])
    )
    run.recipe.write_text(run.recipe.read_text().replace('[env]\nname = "quickstart"\n', "") + tasks)
    run.train(train__steps=3, train__lora_rank=2, weights__plane="int8g64", data__eval_size=4, eval__prompts=4)


def train_control(run):
    run.recipe.write_text(CONTROL_RECIPE)
    run.env = dict(os.environ)
    run.train(train__steps=3)


def store_run(path, train, width):
    """Have `train` make three steps, and archive the run and one export at `path`, free of local paths."""

    def anonymous(entry):
        return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tempfile.TemporaryDirectory() as scratch:
        make_model(Path(scratch, "tiny"), "llama", width=width)
        run = Run(Path(scratch), "tiny")
        train(run)
        run.finish()
        run.command("export", "--version", 2, run.root / "version-2")
        for settings in run.dir.rglob("*.json"):
            settings.write_text(settings.read_text().replace(str(run.root.resolve()), "/gone"))
        left_out = {"logs", "lock", "worker.env", "report.html"}
        with tarfile.open(path, "w:xz") as archive:
            for each in [run.recipe, run.root / "version-2", *sorted(run.dir.iterdir())]:
                if each.name not in left_out:
                    archive.add(each, each.relative_to(run.root), filter=anonymous)


if __name__ == "__main__":
    folder = RELEASED / russet.__version__
    folder.mkdir()  # A release that is there already is never written again.
    (folder / "interface.json").write_bytes(orjson.dumps(interface(), option=orjson.OPT_INDENT_2))
    store_run(folder / "run.tar.xz", train_plain, width=16)
    store_run(folder / "mix.tar.xz", train_mix, width=64)
    store_run(folder / "control.tar.xz", train_control, width=16)
