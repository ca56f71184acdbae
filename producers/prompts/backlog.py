"""Every prompt of a run, numbered in order of arrival, as immutable objects in the store.

A batch's segments are stored first. It joins the backlog, whole, when its manifest is stored.
"""

import bisect
import functools
import io
import itertools
import random
from collections.abc import Iterable, Iterator

import orjson
import zstandard

from russet.environments.protocol import Prompt
from russet.errors import UserError, brief
from russet.queues.messages import Message, Unreadable
from russet.weights.stores import Store

SEGMENT_PROMPTS = 2000
SEGMENT_BYTES = 2 << 20
RECIPE_BATCH = "recipe"
_MANIFESTS = "backlog/batches/"


class Manifest(Message):
    batch: str
    sizes: list[int]
    epochs: int = 1
    seed: int | None = None
    """Shuffles each epoch. None keeps the order of arrival."""


def segments(lines: Iterable[bytes]) -> Iterator[list[bytes]]:
    segment: list[bytes] = []
    size = 0
    for line in lines:
        if len(segment) == SEGMENT_PROMPTS or size >= SEGMENT_BYTES:
            yield segment
            segment, size = [], 0
        segment.append(line)
        size += len(line)
    if segment:
        yield segment


class Backlog:
    """One thread may add batches while another reads."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._manifests: list[Manifest] = []
        self._batches: set[str] = set()
        self._starts = [0]
        self._epoch = functools.lru_cache(4)(self._plan_epoch)
        self._segment = functools.lru_cache(4)(self._load_segment)
        self.refresh()

    def __len__(self) -> int:
        return self._starts[-1]

    def __contains__(self, batch: str) -> bool:
        return batch in self._batches

    def refresh(self) -> None:
        for key in sorted(self._store.sizes(_MANIFESTS))[len(self._manifests) :]:
            try:
                self._admit(Manifest.decode(self._store.get(key)))
            except Unreadable as error:
                raise UserError(f"The store's {key} is damaged: {error}. Restore it from a copy.") from error

    def put_segment(self, batch: str, index: int, lines: list[bytes]) -> None:
        packed = zstandard.ZstdCompressor(write_checksum=True).compress(b"\n".join(lines))
        self._store.put(_segment_key(batch, index), io.BytesIO(packed))

    def commit(self, manifest: Manifest) -> None:
        if manifest.batch not in self:
            self._store.put(f"{_MANIFESTS}{len(self._manifests):08d}.json", io.BytesIO(manifest.encode()))
            self._admit(manifest)

    def add_recipe_prompts(self, lines: list[bytes], epochs: int, seed: int) -> None:
        sizes = []
        for index, segment in enumerate(segments(_shuffled_lines(lines, seed))):
            self.put_segment(RECIPE_BATCH, index, segment)
            sizes.append(len(segment))
        self.commit(Manifest(batch=RECIPE_BATCH, sizes=sizes, epochs=epochs, seed=seed))

    def prompt(self, number: int) -> Prompt:
        place = bisect.bisect_right(self._starts, number) - 1
        total = (self._starts[place + 1] - self._starts[place]) // self._manifests[place].epochs
        epoch, offset = divmod(number - self._starts[place], total)
        order, starts = self._epoch(place, epoch)
        turn = bisect.bisect_right(starts, offset) - 1
        prompt: Prompt = orjson.loads(self._segment(place, epoch, order[turn])[offset - starts[turn]])
        return prompt

    def _admit(self, manifest: Manifest) -> None:
        self._manifests.append(manifest)
        self._batches.add(manifest.batch)
        self._starts.append(len(self) + sum(manifest.sizes) * manifest.epochs)

    def _plan_epoch(self, place: int, epoch: int) -> tuple[list[int], list[int]]:
        """The order of a batch's segments, and where each begins."""
        manifest = self._manifests[place]
        order = list(range(len(manifest.sizes)))
        if manifest.seed is not None:
            order = _permutation(len(order), f"{manifest.seed} {epoch}")
        return order, [0, *itertools.accumulate(manifest.sizes[index] for index in order)]

    def _load_segment(self, place: int, epoch: int, index: int) -> list[bytes]:
        manifest = self._manifests[place]
        key = _segment_key(manifest.batch, index)
        try:
            lines = zstandard.decompress(self._store.get(key)).split(b"\n")
        except zstandard.ZstdError as error:
            raise UserError(f"The store's {key} is damaged: {brief(error)}. Restore it from a copy.") from error
        return lines if manifest.seed is None else _shuffled_lines(lines, f"{manifest.seed} {epoch} {index}")


def _segment_key(batch: str, index: int) -> str:
    return f"backlog/segments/{batch}-{index:08d}.jsonl.zst"


def _permutation(count: int, seed: int | str) -> list[int]:
    # A checkpoint's cursor relies on this order, and `random()` is the one method that Python promises to keep.
    rng = random.Random(seed)
    return sorted(range(count), key=lambda _: rng.random())


def _shuffled_lines(lines: list[bytes], seed: int | str) -> list[bytes]:
    return [lines[index] for index in _permutation(len(lines), seed)]
