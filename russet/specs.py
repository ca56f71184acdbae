"""From a recipe and a model's files to the spec that workers follow, and the head that carries it."""

import threading
from pathlib import Path

from russet.environments.chat import Tokenizer
from russet.environments.protocol import BadPrompt, Environment, Grade, Prompt, checked_grade
from russet.gate import signed_path
from russet.models.source import limits
from russet.preflight import Plan
from russet.queues.batches import Ending
from russet.queues.messages import GateAddress, Head, Reference, Spec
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
        probe=tokenizer.probe()[: model.context - 1],
        **recipe.rollout.model_dump(),
    )


def prompt_tokens(environment: Environment, tokenizer: Tokenizer, spec: Spec, prompt: Prompt) -> list[int]:
    tokens = tokenizer.encode(environment.chat(prompt))
    if not 0 < len(tokens) < spec.context:
        raise BadPrompt(f"the prompt has {len(tokens)} tokens, and the model's context holds {spec.context}")
    if max(tokens) >= spec.vocabulary:
        raise BadPrompt(f"the prompt has token {max(tokens)}, for which the model has no embedding")
    return tokens


def grade_tokens(
    environment: Environment, tokenizer: Tokenizer, spec: Spec, prompt: Prompt, tokens: list[int]
) -> Grade:
    return checked_grade(environment, prompt, tokenizer.decode(tokens[:-1] if tokens[-1] in spec.stop_ids else tokens))


class HeadWriter:
    """Makes the head afresh on each call, with newly signed URLs."""

    def __init__(
        self, term: int, spec: Spec, store: Store, gate: GateAddress | None = None, secret: str | None = None
    ) -> None:
        """With a `secret`, the gate serves the store too."""
        self._store, self._head, self._links = store, Head(term=term, spec=spec, gate=gate), list[Link]()
        self._secret, self._references = secret, dict[int, Reference]()
        self._lock = threading.Lock()

    def expect(self, version: int, reference: Reference) -> None:
        with self._lock:
            self._references[version] = reference

    def move(self, version: int, links: list[Link]) -> None:
        with self._lock:
            self._references = {each: kept for each, kept in self._references.items() if each >= version}
            moved = {"version": version, "reference": self._references.get(version, [])}
            self._head, self._links = self._head.model_copy(update=moved), links

    def end(self, ending: Ending) -> None:
        with self._lock:
            self._head = self._head.model_copy(update={"state": ending.state, "reason": ending.reason})

    def __call__(self) -> Head:
        with self._lock:
            head, links = self._head, self._links
        keys = [*map(model_key, head.spec.files), *(link.key for link in links)]
        urls = {key: self._store.url(key) for key in keys}
        paths = {key: signed_path(self._secret, key) for key in keys} if self._secret else {}
        return head.model_copy(update={"links": [link.model_dump() for link in links], "urls": urls, "paths": paths})
