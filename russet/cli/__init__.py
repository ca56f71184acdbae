"""The command line. Each command imports what it needs, so that the quick ones start quickly."""

import logging
import os
import sys
import time
from contextlib import closing, nullcontext
from importlib.metadata import version as installed_version
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from redis import RedisError
from rich.live import Live

from russet.cli import fleet_commands, task_commands
from russet.cli.options import (
    AnswerColumn,
    Assignments,
    Folder,
    PromptColumn,
    Redis,
    Run,
    SkipInvalid,
    Store,
    err,
    out,
    wait_for_signal,
)
from russet.environments.config import EnvSection
from russet.environments.protocol import Environment, TaskInfo
from russet.environments.registry import load_environment, row_checker
from russet.errors import UserError, brief
from russet.files.env_file import load_env_file
from russet.monitoring.status import headline, outcome_lines, status_view
from russet.monitoring.terminal import Notices, printable
from russet.producers.prompts.enqueue import enqueue as send_prompts
from russet.producers.prompts.enqueue import spooled
from russet.producers.prompts.readers import read_prompts
from russet.producers.prompts.rows import Columns
from russet.producers.prompts.sources import find_files
from russet.recipe.schema import build_task, read_overrides, read_recipe
from russet.recipe.trl import OUTPUT_DIR
from russet.run import client
from russet.run.export import save_report
from russet.runtime import reduce_gc_overhead

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(wanted: bool) -> None:
    if wanted:
        out.print(installed_version("russet"))
        raise typer.Exit


@app.callback()
def russet(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Reinforcement learning for language models, with rollouts from machines you already own."""


@app.command()
def train(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="A TOML file, TRL's YAML, or a bundled name.")],
    folder: Annotated[Path | None, typer.Option("--dir", metavar="DIR", help="Default: runs/RECIPE.")] = None,
    assignments: Assignments = None,
    workers: Annotated[
        int | None, typer.Option(min=0, max=256, metavar="N", help="Local workers: 1, or 0 with --redis.")
    ] = None,
    redis: Annotated[
        str | None, typer.Option(metavar="URL", envvar="RUSSET_REDIS_URL", help="Default: its own.")
    ] = None,
    store: Store = None,
    metrics: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where to serve /metrics.")] = None,
    listen: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Open the run, with TLS, to invites.")] = None,
    advertise: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="How others reach --listen.")] = None,
    run: Annotated[str | None, typer.Option(metavar="ID", help="Resume this run from --store alone.")] = None,
) -> None:
    """Start a run, or resume the one in DIR."""
    from russet.run.preflight import Request
    from russet.run.train import train_or_follow

    if not find_spec("torch"):
        raise UserError("The trainer needs torch. Install russet with its `torch` extra.")

    def request() -> tuple[Request, Path]:
        settings, name = read_recipe(recipe), Path(recipe).stem
        usual = Path(settings.pop(OUTPUT_DIR, Path("runs", name)))
        flags = (workers, redis, store, metrics, listen, advertise, run)
        return Request(name, settings, read_overrides(assignments or ()), *flags), folder or usual

    raise typer.Exit(train_or_follow(request))


@app.command()
def enqueue(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A prompt file, folder or Hub data set; - is standard input.")
    ],
    folder: Folder = None,
    redis: Redis = None,
    run: Run = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the prompts as JSON lines. Needs no run.")] = False,
    skip_invalid: SkipInvalid = False,
    prompt_column: PromptColumn = "",
    answer_column: AnswerColumn = "",
    decimal: Annotated[str, typer.Option(metavar="MARK", help="The decimal mark of a file with semicolons.")] = "",
    env: Annotated[str | None, typer.Option(metavar="NAME", help="With --dry-run: read them for this task.")] = None,
) -> None:
    """Add prompts to a live run: all of them, or none."""
    if decimal not in ("", ".", ","):
        raise UserError('--decimal is "," or ".".')
    files, columns = find_files(file), Columns(prompt_column, answer_column, decimal)
    if dry_run:
        config = build_task(read_overrides([f"env.name={env}"])).env if env else None
        with closing(load_environment(config) if config else Environment()) as environment:
            for line in spooled(read_prompts(files, environment, columns, skip_invalid, "--skip-invalid")):
                sys.stdout.buffer.write(line)
        return
    port = client.find_run(folder, redis, run).port()
    spec = port.head().spec
    environment = row_checker(EnvSection.model_validate(spec.env), TaskInfo.model_validate(spec.env_info))
    count = send_prompts(port, read_prompts(files, environment, columns, skip_invalid, "--skip-invalid"))
    out.print(f"Enqueued {count} prompt{'s' * (count != 1)} in run {port.run}.")


@app.command()
def status(
    folder: Folder = None,
    redis: Redis = None,
    run: Run = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as one line of JSON.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it current until the run ends.")] = False,
) -> None:
    """Show where a run stands, live or finished."""
    found = client.find_run(folder, redis, run)
    in_place = watch and out.is_terminal and not as_json
    with Live(console=out, auto_refresh=False, transient=True) if in_place else nullcontext() as live:
        while (summary := found.summary()).state == "running" and watch:
            if live:
                live.update(status_view(summary), refresh=True)
            else:
                out.print(summary.encode().decode() if as_json else status_view(summary))
            time.sleep(1)
    out.print(summary.encode().decode() if as_json else status_view(summary))


@app.command()
def stop(
    folder: Folder = None,
    redis: Redis = None,
    run: Run = None,
    drain: Annotated[bool, typer.Option("--drain", help="First train on all that is enqueued.")] = False,
) -> None:
    """Checkpoint, export and end a run. Returns once it has ended."""
    summary = client.stop(client.find_run(folder, redis, run), drain)
    out.print("\n".join([headline(summary), *outcome_lines(summary)]))


@app.command()
def export(
    destination: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty folder.")],
    folder: Folder = None,
    redis: Redis = None,
    run: Run = None,
    version: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="A retained version. Default: the last.")
    ] = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Only the LoRA adapter, for peft.")] = False,
    bf16: Annotated[bool, typer.Option("--bf16", help="Round merged or int8 weights to bfloat16.")] = False,
    int8: Annotated[bool, typer.Option("--int8", help="The int8 plane as it is, for mlx-lm.")] = False,
) -> None:
    """Write the published weights as a folder that transformers and mlx-lm load."""
    if adapter + bf16 + int8 > 1:
        raise UserError("Give at most one of --adapter, --bf16 and --int8.")
    versions = client.find_run(folder, redis, run).versions()
    version = versions.last if version is None else version
    versions.export(version, destination, "adapter" if adapter else "bf16" if bf16 else "int8" if int8 else "model")
    out.print(f"Exported version {version} to {destination}.")


@app.command()
def report(
    folder: Folder = None,
    redis: Redis = None,
    run: Run = None,
    path: Annotated[Path | None, typer.Option("--out", metavar="FILE", help="Default: report.html in DIR.")] = None,
) -> None:
    """Write a run's curves, drops, workers and samples as one HTML file."""
    path = (path or (folder or Path()) / "report.html").expanduser()
    save_report(client.find_run(folder, redis, run).report(), path)
    out.print(f"Wrote {path}.")


@app.command()
def metrics(
    folder: Folder = None,
    redis: Redis = None,
    run: Annotated[str | None, typer.Option(metavar="ID", help="Default: every run of the last day.")] = None,
    listen: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Default: 127.0.0.1:9478.")] = None,
) -> None:
    """Serve /metrics for Prometheus from Redis alone, so that boards outlive the trainer."""
    from russet.monitoring.exporter import EXPORTER_ADDRESS, serve_metrics

    with serve_metrics(client.watch_runs(folder, redis, run), listen or EXPORTER_ADDRESS) as url:
        out.print(f"Metrics are at {url}.")
        wait_for_signal()


@app.command()
def boards(
    folder: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="Write the boards and alerts here.")
    ] = None,
    grafana: Annotated[str | None, typer.Option(metavar="URL", envvar="GRAFANA_URL", help="Push them here.")] = None,
    token: Annotated[str | None, typer.Option(envvar="GRAFANA_TOKEN", help="Or set GRAFANA_TOKEN.")] = None,
    prometheus: Annotated[
        str | None, typer.Option(metavar="URL", help="Add this data source, as Grafana sees it.")
    ] = None,
) -> None:
    """Write the Grafana boards to a folder, or push them to a Grafana."""
    from russet.monitoring.boards import write_boards
    from russet.monitoring.grafana import push

    if folder:
        write_boards(folder.expanduser())
        out.print(f"Wrote Grafana's boards to {folder / 'boards'}, and Prometheus's rules to {folder / 'alerts.json'}.")
    elif not grafana:
        raise UserError("Say where the boards go: --out DIR, or --grafana URL.")
    elif not token:
        raise UserError("Pushing needs a service-account token. Set GRAFANA_TOKEN.")
    else:
        changed = push(grafana, token, prometheus)
        out.print(f"Pushed: {', '.join(changed)}." if changed else "Grafana already has all of it.")


app.add_typer(task_commands.app)
app.add_typer(fleet_commands.app)


def main() -> None:
    reduce_gc_overhead()
    logger = logging.getLogger("russet")
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    # On a terminal, notices share the live display's console so that they scroll above it.
    logger.addHandler(Notices(out if out.is_terminal and err.is_terminal else err))
    if not err.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        load_env_file()
        app(prog_name="russet")
    except (UserError, RedisError) as error:
        message = (
            str(error) if isinstance(error, UserError) else f"Redis failed: {brief(error)}. Check it, and try again."
        )
        err.print(printable(message), style="red")
        sys.exit(2)
