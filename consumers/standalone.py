"""A model on this machine's engine, playing an environment with no run."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from russet.consumers.engines.choice import engine_name, load_engine, machine_for
from russet.consumers.engines.plain import weights_in
from russet.consumers.episodes import Episodes
from russet.consumers.rollouts import Rollout, Rollouts
from russet.environments.chat import Tokenizer
from russet.environments.protocol import Environment, Prompt
from russet.environments.referee import Bounds, Referee
from russet.models.source import describe, limits
from russet.queues.messages import Task
from russet.weights.planes import Bits, Form
from russet.weights.updates import Patch

ROWS_IN_A_GROUP = 8


@dataclass(frozen=True)
class Model:
    description: Path
    tensors: Iterable[tuple[str, Bits]]
    form: Form = field(default_factory=Form)


def model_in(source: Path, scratch: Path) -> Model:
    describe(source, description := scratch / "description")
    return Model(description, weights_in(engine_name(), source, description))


class Standalone:
    def __init__(self, weights: Model, environment: Environment, max_new_tokens: int, tags: bool) -> None:
        self.name, self.description, self._max_new_tokens = engine_name(), weights.description, max_new_tokens
        self.tokenizer = Tokenizer(self.description)
        model = limits(self.description, self.tokenizer.size, self.tokenizer.eos_id)
        bounds = Bounds(model.vocabulary, model.context, model.stop_ids)
        self.referee = Referee(environment, self.tokenizer, bounds, tags)
        self.engine = load_engine(self.name, self.description, model.vocabulary, weights.form)
        unwritten = set(self.engine.shapes)
        for tensor, bits in weights.tensors:
            self.engine.write(Patch(tensor, None, bits.reshape(-1)))
            unwritten.remove(tensor)
        assert not unwritten

    def task(self, number: int, prompt: Prompt, samples: int, seed: int) -> Task:
        tokens = self.referee.opening(prompt)
        limit = min(self._max_new_tokens, self.referee.bounds.context - len(tokens))
        return Task(lease=number, tokens=tokens, prompt=prompt, samples=samples, max_new_tokens=limit, seed=seed)

    def play(self, tasks: Sequence[Task], temperature: float, rows: int | None = None) -> Iterator[Rollout]:
        """Each task's rollout, as it finishes. A temperature of 0 is greedy."""
        rows, answered = rows or machine_for(self.name).most_groups * ROWS_IN_A_GROUP, threading.Event()
        rollouts = Rollouts(self.engine, self.referee.ends_turn, temperature, rows, self.referee.multi_turn)
        rollouts.add(tasks)
        with closing(Episodes(rollouts, self.referee, answered.set)) as episodes:
            while rollouts.busy:
                answered.clear()
                yield from episodes.advance(0)
                if rollouts.busy and rollouts.blocked:
                    answered.wait(0.2)
        self.engine.keep([])
