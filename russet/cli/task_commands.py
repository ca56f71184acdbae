"""The commands for tasks: grading, indexing, serving and evaluating."""

import sys
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import orjson
import typer
from rich.progress import track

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
from russet.environments.protocol import BadPrompt, BadReward, Grade, checked_grade
from russet.environments.registry import load_environment
from russet.errors import UserError, brief
from russet.files.atomic import atomic_folder
from russet.files.journal import Journal
from russet.producers.prompts.readers import read_passages, read_rows
from russet.producers.prompts.rows import Columns, to_graded
from russet.producers.prompts.sources import find_files, split_prompts
from russet.recipe.schema import build_task, read_overrides, read_recipe
from russet.run import client
from russet.run.indexes import api_key, open_environment, publish
from russet.weights.stores import default_location

app = typer.Typer()


@app.command()
def grade(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Rows of answer and completion; - is standard input.")],
    env: Annotated[str, typer.Option(metavar="NAME", help="The environment that grades them.")],
    assignments: Assignments = None,
    prompt_column: PromptColumn = "",
    answer_column: AnswerColumn = "",
) -> None:
    """Score completions, and print one line of JSON for each."""
    task = build_task(read_overrides([f"env.name={env}", *(assignments or ())]))
    columns = Columns(prompt_column, answer_column, task.data.decimal)
    with closing(load_environment(task.env, api_key())) as environment:

        def graded(row: object) -> Grade:
            prompt, completion = to_graded(row, columns, environment.info.verbatim)
            environment.check(prompt)
            try:
                return checked_grade(environment, prompt, completion)
            except BadReward as error:
                raise BadPrompt(f"bad_reward: {error}. Fix the grader") from error
            except UserError as error:
                raise BadPrompt(f"env_error: {brief(error)}") from error

        for each in read_rows(file, Columns(decimal=columns.decimal, usual=("completion",)), graded):
            sys.stdout.buffer.write(orjson.dumps(each, option=orjson.OPT_APPEND_NEWLINE))


@app.command()
def index(
    corpus: Annotated[str, typer.Argument(metavar="CORPUS", help="A file, folder or Hub data set; or an index.")],
    path: Annotated[Path | None, typer.Option("--out", metavar="DIR", help="Default: indexes/NAME.")] = None,
    text_column: Annotated[str, typer.Option(metavar="NAME", help="The column of a passage's text.")] = "",
    skip_invalid: SkipInvalid = False,
    store: Annotated[str | None, typer.Option(metavar="URL", help="Publish it to this store.")] = None,
    folder: Annotated[Path | None, typer.Option("--dir", metavar="DIR", help="Publish it to this run's store.")] = None,
) -> None:
    """Build a BM25 index for the search environment."""
    from russet.environments.retrieval.index import MANIFEST, build_index

    location = store or (client.FolderClient(folder).store_location() if folder else None)
    if (Path(corpus).expanduser() / MANIFEST).exists():
        if not location:
            raise UserError(f"{corpus} is already an index. To publish it, give --store or --dir.")
        path = Path(corpus)
    else:
        path, files = (
            path or Path("indexes", Path(corpus).name.partition(".")[0].strip("-") or "corpus"),
            find_files(corpus),
        )
        with atomic_folder(path) as fresh:
            manifest = build_index(read_passages(files, text_column, skip_invalid), fresh)
        out.print(f"Indexed {manifest.passages:,} passages. Use them with: --set env.index={path}")
    if location:
        digest = publish(path.expanduser(), location).digest
        out.print(f"Published. A run on that store can use: --set env.index={digest}")


@app.command()
def serve(
    env: Annotated[str, typer.Argument(metavar="ENV", help="A built-in name, module:object or an entry point.")],
    listen: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Default: 127.0.0.1:7478.")] = None,
    index: Annotated[str, typer.Option(metavar="DIR", help="For search: short for --set env.index=DIR.")] = "",
    assignments: Assignments = None,
    traces: Annotated[Path | None, typer.Option(metavar="FILE", help="Append each call as a JSON line.")] = None,
    store: Store = None,
) -> None:
    """Put an environment behind HTTP. Its API key is RUSSET_API_KEY."""
    from russet.environments.hosting.server import ADDRESS, serve_environment

    config = build_task(read_overrides([f"env.name={env}", f"env.index={index}", *(assignments or ())])).env
    if traces:
        _opened(traces, "ab").close()
    with (
        closing(open_environment(config, store or default_location())) as environment,
        serve_environment(
            environment, listen or ADDRESS, api_key(), Journal(traces.expanduser()) if traces else None
        ) as url,
    ):
        out.print(f"Serving {env} at {url}.")
        wait_for_signal()


@app.command("eval")
def evaluate(
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL [OTHER]", help="A Hub name, a folder, RUN_DIR[@VERSION] or URL[#NAME]."),
    ] = None,
    recipe: Annotated[str | None, typer.Option(metavar="NAME", help="Take the task from this recipe.")] = None,
    env: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the recipe's or the run's.")] = None,
    data: Annotated[str | None, typer.Option(metavar="PATH", help="A prompt file, folder or Hub data set.")] = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the held-out one.")] = None,
    prompts: Annotated[int, typer.Option(min=1, metavar="N", help="How many to score.")] = 200,
    samples: Annotated[int, typer.Option("--samples", "-k", min=1, max=1024, help="For each prompt.")] = 1,
    temperature: Annotated[
        float | None, typer.Option(min=0, max=10, help="Default: 0 for one sample, else rollout.temperature.")
    ] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, metavar="N", help="Default: the recipe's.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**31, help="Chooses the prompts, and the samples.")] = 0,
    assignments: Assignments = None,
    traces: Annotated[Path | None, typer.Option(metavar="FILE", help="Write each sample as a JSON line.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as one line of JSON.")] = False,
    folder: Folder = None,
    redis: Redis = None,
    run: Run = None,
    version: Annotated[int | None, typer.Option(min=0, metavar="N", help="Of that run. Default: the last.")] = None,
) -> None:
    """Score a model, or compare two on the same prompts."""
    from russet.evaluation import models as evaluating
    from russet.evaluation import scores

    flagged = client.find_run(folder, redis, run) if folder or redis or run or version is not None else None
    runs = [found[0] for name in models or () if (found := evaluating.run_named(name))]
    home = flagged or next(iter(runs), None)
    settings = read_recipe(recipe) if recipe else home.settings() if home else {}
    given = [f"env.name={env}"] * bool(env) + [f"data.path={data}", "data.eval_path="] * bool(data)
    settings |= read_overrides([*given, *(assignments or ())])
    names = list(models or ([] if flagged or "model.name" not in settings else [settings["model.name"]]))
    if not 1 <= len(names) + bool(flagged) <= 2:
        raise UserError("Name one model to score, or two to compare.")
    if "env.name" not in settings:
        raise UserError("Say which task: --env NAME with --data PATH, or --recipe RECIPE.")
    task = build_task(settings)
    with ExitStack() as stack:
        location = home.store_location() if isinstance(home, client.FolderClient) else default_location()
        environment = stack.enter_context(closing(open_environment(task.env, location)))
        chosen = [
            orjson.loads(line) for line in scores.choose(split_prompts(task.data, environment, split), prompts, seed)
        ]
        temperature = (task.rollout.temperature if samples > 1 else 0.0) if temperature is None else temperature
        limit, tags = max_new_tokens or task.rollout.max_new_tokens, task.env.tool_format == "tags"
        exam = evaluating.Exam(environment, chosen, samples, temperature, limit, seed, tags)
        players = [(name, evaluating.candidate(name, exam)) for name in names]
        if flagged:
            summary = flagged.summary()
            label = f"{summary.run}@{summary.version if version is None else version}"
            players.append((label, evaluating.run_candidate(flagged, version, exam)))
        file, results = stack.enter_context(_opened(traces, "wb")) if traces else None, []
        for name, play in players:
            groups = dict(
                track(play(), "Sampling", len(chosen), console=err, transient=True, disable=not err.is_terminal)
            )
            results.append([groups[number] for number in range(len(chosen))])
            if file:
                file.writelines(evaluating.trace_lines(name, chosen, results[-1]))
    summaries = [scores.summarise(name, groups) for (name, _), groups in zip(players, results, strict=True)]
    gap = scores.difference(*results) if len(results) == 2 else None
    facts = {"format": 1, "env": task.env.name, "prompts": len(chosen), "samples": samples, "temperature": temperature}
    if as_json:
        printed = facts | {"seed": seed, "models": list(map(asdict, summaries)), "difference": gap}
        sys.stdout.buffer.write(orjson.dumps(printed, option=orjson.OPT_NON_STR_KEYS | orjson.OPT_APPEND_NEWLINE))
    else:
        out.print(f"{task.env.name}: {len(chosen)} prompts, {samples} a prompt, at temperature {temperature:g}.")
        out.print("\n".join(evaluating.lines(summaries, gap)))


def _opened(path: Path, mode: str) -> Any:
    try:
        path.expanduser().parent.mkdir(parents=True, exist_ok=True)
        return path.expanduser().open(mode)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {brief(error)}. Give another --traces.") from error
