"""From a recipe and a model's files to the spec that workers follow, and the head that carries it."""

import threading
from pathlib import Path

from russet.environments.chat import Tokenizer
from russet.environments.protocol import BadPrompt, Environment, Prompt
from russet.models.source import limits
from russet.preflight import Plan
from russet.queues.batches import Ending
from russet.queues.messages import Head, Spec
from russet.weights.chain import Link, model_key
from russet.weights.downloads import file_digest
from russet.weights.stores import Store


def make_spec(plan: Plan, description: Path, tokenizer: Tokenizer) -> Spec:
    recipe, model = plan.recipe, limits(description)
    return Spec(
        run=plan.run_file.run,
        model=plan.source.name,
        revision=plan.source.revision,
        files={path.name: file_digest(path) for path in sorted(description.glob("[!.]*"))},
        plane=recipe.weights.plane,
        vocabulary=min(model.logits, tokenizer.size),
        context=model.context,
        stop_ids=sorted(model.stop_ids | ({tokenizer.eos_id} if tokenizer.eos_id is not None else set())),
        env=recipe.env.model_dump(),
        env_version=plan.environment.version,
        **recipe.rollout.model_dump(),
    )


def prompt_tokens(environment: Environment, tokenizer: Tokenizer, spec: Spec, prompt: Prompt) -> list[int]:
    tokens = tokenizer.encode(environment.chat(prompt))
    if not 0 < len(tokens) < spec.context:
        raise BadPrompt(f"the prompt has {len(tokens)} tokens, and the model's context holds {spec.context}")
    if max(tokens) >= spec.vocabulary:
        raise BadPrompt(f"the prompt has token {max(tokens)}, for which the model has no embedding")
    return tokens


class HeadWriter:
    """Makes the head afresh on each call, with newly signed URLs."""

    def __init__(self, term: int, spec: Spec, store: Store) -> None:
        self._store, self._head, self._links = store, Head(term=term, spec=spec), list[Link]()
        self._lock = threading.Lock()

    def move(self, version: int, links: list[Link]) -> None:
        with self._lock:
            self._head, self._links = self._head.model_copy(update={"version": version}), links

    def end(self, ending: Ending) -> None:
        with self._lock:
            self._head = self._head.model_copy(update={"state": ending.state, "reason": ending.reason})

    def __call__(self) -> Head:
        with self._lock:
            head, links = self._head, self._links
        keys = [*map(model_key, head.spec.files), *(link.key for link in links)]
        urls = {key: self._store.url(key) for key in keys}
        return head.model_copy(update={"links": [link.model_dump() for link in links], "urls": urls})
