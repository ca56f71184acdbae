"""`russet eval`: models by name, played on the same prompts."""

import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path

import orjson

from russet.consumers.text.standalone import Model, Standalone, model_in
from russet.environments.protocol import BadPrompt, BadReward, Environment, Prompt
from russet.environments.token_env import Transcript
from russet.errors import UserError, brief
from russet.evaluation.endpoint import Endpoint
from russet.evaluation.scores import Attempt, Estimate, Scores
from russet.models.source import locate_model
from russet.monitoring.terminal import printable
from russet.run.client import FolderClient, RunClient

REQUESTS = 8
"""Prompts that an endpoint is asked at once."""
Played = Iterator[tuple[int, list[Attempt]]]
"""Each prompt's number and samples, as they finish."""


@dataclass(frozen=True)
class Exam:
    environment: Environment
    prompts: Sequence[Prompt]
    samples: int
    temperature: float
    max_new_tokens: int
    seed: int
    tags: bool


def candidate(name: str, exam: Exam) -> Callable[[], Played]:
    """Checks the name now, so that a mistake in the second is found before the first is played."""
    if name.startswith(("http://", "https://")):
        endpoint = Endpoint(name, os.environ.get("OPENAI_API_KEY"), exam.environment, exam.tags)
        return functools.partial(_by_endpoint, endpoint, exam)
    if found := run_named(name):
        return run_candidate(*found, exam)
    source = locate_model(name, "main")
    return lambda: _by_engine(lambda scratch: model_in(source.fetch(), scratch), exam)


def run_named(name: str) -> tuple[FolderClient, int | None] | None:
    """For a run's folder, perhaps with @VERSION."""
    folder, at, version = name.rpartition("@")
    for path, number in ((name, None), *([(folder, int(version))] if at and version.isdecimal() else [])):
        if os.path.exists(os.path.join(os.path.expanduser(path), "run.json")):
            return FolderClient(Path(path)), number
    return None


def run_candidate(access: RunClient, version: int | None, exam: Exam) -> Callable[[], Played]:
    def published(scratch: Path) -> Model:
        versions, description = access.versions(), scratch / "description"
        tensors = versions.fetch(versions.last if version is None else version, scratch, description)
        return Model(description, tensors.items(), versions.form)

    return functools.partial(_by_engine, published, exam)


def _by_engine(fetch: Callable[[Path], Model], exam: Exam) -> Played:
    with tempfile.TemporaryDirectory() as scratch:
        model = Standalone(fetch(Path(scratch)), exam.environment, exam.max_new_tokens, exam.tags)
    tasks = []
    for number, prompt in enumerate(exam.prompts):
        try:
            tasks.append(model.task(number, prompt, exam.samples, exam.seed * len(exam.prompts) + number))
        except BadPrompt as error:
            raise _unscored(prompt, error) from error
    for rollout in model.play(tasks, exam.temperature):
        if rollout.error:
            raise _unscored(rollout.task.prompt, rollout.error)
        rows = [(row.result, Transcript(row.tokens, row.mask)) for row in rollout.rows if row.result]
        yield (
            rollout.task.lease,
            [Attempt(by.grade, by.stop == "length", model.token_env.pieces(row)) for by, row in rows],
        )


def _by_endpoint(endpoint: Endpoint, exam: Exam) -> Played:
    def play(number: int) -> tuple[int, list[Attempt]]:
        prompt, seed = exam.prompts[number], exam.seed * exam.samples % 2**31
        try:
            return number, endpoint.play(prompt, exam.samples, exam.temperature, exam.max_new_tokens, seed)
        except (BadPrompt, BadReward) as error:
            raise _unscored(prompt, error) from error

    with ThreadPool(REQUESTS) as pool:
        yield from pool.imap_unordered(play, range(len(exam.prompts)))


def _unscored(prompt: Prompt, error: Exception) -> UserError:
    return UserError(f"The prompt {str(prompt['prompt'])[:60]!r} cannot be scored: {brief(error)}. Mend that first.")


def trace_lines(model: str, prompts: Sequence[Prompt], groups: Sequence[Sequence[Attempt]]) -> Iterator[bytes]:
    for number, (prompt, group) in enumerate(zip(prompts, groups, strict=True)):
        for sample, each in enumerate(group):
            row = {"model": model, "number": number, "sample": sample, "prompt": prompt["prompt"]}
            row |= {"answer": prompt.get("answer"), "completion": each.turns[-1]["content"], "turns": each.turns}
            yield orjson.dumps(row | {"reward": each.grade.reward, "outcome": each.outcome}) + b"\n"


def lines(results: Sequence[Scores], gap: Estimate | None) -> Iterator[str]:
    for scores in results:
        total = sum(scores.outcomes.values())
        yield printable(scores.model)
        for k, each in scores.pass_at.items():
            yield f"  {f'pass@{k}':9} {each.value:.3f}  (95% interval {each.low:.3f} to {each.high:.3f})"
        yield f"  reward    {scores.reward:.3f}"
        counts = (f"{printable(name)} {count} ({count / total:.0%})" for name, count in scores.outcomes.items())
        yield f"  outcomes  {', '.join(counts)}"
    if gap:
        verdict = "which includes no difference" if gap.low <= 0 <= gap.high else "a real difference"
        yield f"Second less first: {gap.value:+.3f} pass@1  (95% interval {gap.low:+.3f} to {gap.high:+.3f}, {verdict})"
