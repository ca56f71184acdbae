"""A model on this machine's engine, playing an environment with no run."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from russet.consumers.text.engines.choice import engine_name, load_engine, machine_for
from russet.consumers.text.engines.reference import weights_in
from russet.consumers.text.episodes import Episodes
from russet.consumers.text.rollouts import Rollout, Rollouts
from russet.environments.chat import Tokenizer
from russet.environments.protocol import Environment, Prompt
from russet.environments.token_env import TokenEnv, TokenLimits
from russet.models.source import read_limits, write_description
from russet.queues.text import TextTask
from russet.weights.planes import Bits, WeightFormat
from russet.weights.updates import Patch

ROWS_IN_A_GROUP = 8


@dataclass(frozen=True)
class Model:
    description: Path
    tensors: Iterable[tuple[str, Bits]]
    form: WeightFormat = field(default_factory=WeightFormat)


def model_in(source: Path, scratch: Path) -> Model:
    write_description(source, description := scratch / "description")
    return Model(description, weights_in(engine_name(), source, description))


class Standalone:
    def __init__(self, weights: Model, environment: Environment, max_new_tokens: int, tags: bool) -> None:
        self.name, self.description, self._max_new_tokens = engine_name(), weights.description, max_new_tokens
        self.tokenizer = Tokenizer(self.description)
        model = read_limits(self.description, self.tokenizer.size, self.tokenizer.eos_id)
        bounds = TokenLimits(model.vocabulary, model.context, model.stop_ids)
        self.token_env = TokenEnv(environment, self.tokenizer, bounds, tags)
        self.engine = load_engine(self.name, self.description, model.vocabulary, weights.form)
        unwritten = set(self.engine.shapes)
        for tensor, bits in weights.tensors:
            self.engine.write(Patch(tensor, None, bits.reshape(-1)))
            unwritten.remove(tensor)
        assert not unwritten

    def task(self, number: int, prompt: Prompt, samples: int, seed: int) -> TextTask:
        tokens = self.token_env.prompt_tokens(prompt)
        limit = min(self._max_new_tokens, self.token_env.bounds.context - len(tokens))
        return TextTask(lease=number, tokens=tokens, prompt=prompt, samples=samples, max_new_tokens=limit, seed=seed)

    def play(self, tasks: Sequence[TextTask], temperature: float, rows: int | None = None) -> Iterator[Rollout]:
        """Each task's rollout, as it finishes. A temperature of 0 is greedy."""
        rows, answered = rows or machine_for(self.name).most_groups * ROWS_IN_A_GROUP, threading.Event()
        rollouts = Rollouts(self.engine, self.token_env.ends_turn, temperature, rows, self.token_env.multi_turn)
        rollouts.add(tasks)
        with closing(Episodes(rollouts, self.token_env, answered.set)) as episodes:
            while rollouts.busy:
                answered.clear()
                yield from episodes.advance(0)
                if rollouts.busy and rollouts.blocked:
                    answered.wait(0.2)
        self.engine.keep([])
