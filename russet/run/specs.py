"""From a recipe and a model's files to the spec that workers follow, and the head that carries it."""

import heapq
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import orjson

from russet.environments.chat import Tokenizer
from russet.environments.protocol import BadPrompt
from russet.environments.retrieval.index_cache import is_digest
from russet.environments.token_env import TokenEnv, TokenLimits
from russet.models.source import read_limits
from russet.queues.batches import Ending
from russet.queues.messages import INDEX_KEY, Head, ProxyAddress, Reference
from russet.queues.text import TextSpec
from russet.remote.tls_proxy import signed_path
from russet.run.indexes import FOLDER, Published, api_key, publish
from russet.run.preflight import Plan
from russet.weights.chain import BaseWeights, StoredObject, model_key
from russet.weights.downloads import file_digests
from russet.weights.stores import Store, open_store

UNKNOWN_PROMPT = 256
"""The length that the smoke step allows for in a run that has no prompts yet."""


def make_spec(plan: Plan, description: Path, tokenizer: Tokenizer) -> TextSpec:
    """Publishes the run's index, if it has one that the store lacks."""
    recipe, model, env = plan.recipe, read_limits(description, tokenizer.size, tokenizer.eos_id), plan.recipe.env
    if (index := _index(plan)) and env.index and not is_digest(env.index):
        publish(Path(env.index).expanduser(), plan.location)
    return TextSpec(
        run=plan.run_file.run,
        model=plan.source.name,
        revision=plan.source.revision,
        files=file_digests(description),
        plane=recipe.form.plane,
        lora_rank=recipe.form.lora_rank,
        lora_alpha=recipe.form.lora_alpha,
        vocabulary=model.vocabulary,
        context=model.context,
        stop_ids=sorted(model.stop_ids),
        env=env.model_dump(exclude={"path", "index"}),
        env_info=plan.environment.info.model_dump(),
        index_bytes=index.size() if index else 0,
        probe=tokenizer.probe()[: model.context - 1],
        **recipe.rollout.model_dump(exclude={"max_prompt_tokens"}),
    )


def make_token_env(plan: Plan, spec: TextSpec, tokenizer: Tokenizer) -> TokenEnv:
    bounds = TokenLimits(spec.vocabulary, spec.context, frozenset(spec.stop_ids), plan.recipe.rollout.max_prompt_tokens)
    return TokenEnv(plan.environment, tokenizer, bounds, tags=plan.recipe.env.tool_format == "tags")


def longest_prompt(plan: Plan, token_env: TokenEnv, held_out: Sequence[int]) -> int:
    """In tokens: the recipe's limit, or else the longest in sight."""
    if limit := plan.recipe.rollout.max_prompt_tokens:
        return min(limit, token_env.bounds.context - 1)
    rows = [orjson.loads(line) for line in heapq.nlargest(16, plan.prompts, key=len)]
    lengths = list(held_out)
    for row in rows or map(plan.backlog.prompt, range(min(64, len(plan.backlog)))):
        with suppress(BadPrompt):
            lengths.append(len(token_env.prompt_tokens(row)))
    return min(max(lengths, default=UNKNOWN_PROMPT), token_env.bounds.context - 1)


def make_head_writer(
    plan: Plan, term: int, spec: TextSpec, gate: ProxyAddress | None, secret: str | None
) -> "HeadWriter":
    key = api_key() if plan.recipe.env.url or plan.recipe.env.retriever_url else None
    return HeadWriter(Head(term=term, spec=spec, gate=gate, api_key=key), plan.store, secret, _index(plan))


def _index(plan: Plan) -> Published | None:
    digest = plan.environment.info.index
    return Published(plan.location, digest) if digest and not plan.recipe.env.url else None


class HeadWriter:
    """Makes the head afresh on each call, with newly signed URLs."""

    def __init__(self, head: Head, store: Store, secret: str | None = None, index: Published | None = None) -> None:
        """With a `secret`, the gate serves the store too."""
        self._store, self._head, self._links = store, head, list[StoredObject]()
        self._index = (open_store(index.location, FOLDER), index.key) if index else None
        self._secret, self._references = secret, dict[int, Reference]()
        self._lock = threading.Lock()

    def set_reference(self, version: int, reference: Reference) -> None:
        with self._lock:
            self._references[version] = reference

    def set_base(self, base: BaseWeights) -> None:
        with self._lock:
            self._head = self._head.model_copy(update={"base": base.model_dump()})

    def set_version(self, version: int, links: list[StoredObject]) -> None:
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
        objects = [*links, *([BaseWeights.model_validate(head.base)] if head.base else [])]
        keys = {key: key for key in (*map(model_key, head.spec.files), *(each.key for each in objects))}
        urls = {key: self._store.url(key) for key in keys}
        if self._index:
            store, key = self._index
            urls[INDEX_KEY], keys[INDEX_KEY] = store.url(key), f"../{FOLDER}/{key}"
        paths = {name: signed_path(self._secret, key) for name, key in keys.items()} if self._secret else {}
        return head.model_copy(update={"links": [link.model_dump() for link in links], "urls": urls, "paths": paths})
