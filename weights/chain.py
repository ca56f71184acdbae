"""The version chain: which objects exist, the cheapest route through them, and which may go."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

PREFIX, BASE_PREFIX = "weights/", "base/"
DISK_ADVANTAGE = 20
"""How many bytes from a worker's own disk cost as much as one from the store."""
_KEY = re.compile(rf"{PREFIX}(\d+)-([0-9a-f]{{32}})(?:-from-([0-9a-f]{{32}}))?\.safetensors")
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]


class StoredObject(BaseModel):
    """One stored object. Its key says all but its size, so a listing of the store gives the chain."""

    model_config = ConfigDict(frozen=True)

    version: int
    digest: Digest
    base: Digest | None = None
    """The digest that a delta applies to; None for an anchor."""
    bytes: int

    @property
    def kind(self) -> Literal["anchor", "delta"]:
        return "delta" if self.base else "anchor"

    @property
    def key(self) -> str:
        return f"{PREFIX}{self.version:08d}-{self.digest}{f'-from-{self.base}' if self.base else ''}.safetensors"


class BaseWeights(StoredObject):
    """The starting model, stored once as an anchor. With LoRA, versions hold only the adapters that go on it."""

    version: int = 0

    @property
    def key(self) -> str:
        return f"{BASE_PREFIX}{self.digest}.safetensors"


def base_from_listing(sizes: dict[str, int]) -> BaseWeights | None:
    matches = ((re.fullmatch(rf"{BASE_PREFIX}([0-9a-f]{{32}})\.safetensors", key), size) for key, size in sizes.items())
    return next((BaseWeights(digest=found[1], bytes=size) for found, size in matches if found), None)


def model_key(name: str) -> str:
    """Where the store keeps one of the model's config and tokenizer files."""
    return f"model/{name}"


def in_order(links: Iterable[StoredObject]) -> list[StoredObject]:
    return sorted(set(links), key=lambda link: (link.version, link.kind))


def from_listing(sizes: dict[str, int]) -> list[StoredObject]:
    matches = ((_KEY.fullmatch(key), size) for key, size in sizes.items())
    return in_order(StoredObject(version=int(m[1]), digest=m[2], base=m[3], bytes=size) for m, size in matches if m)


def route(
    links: Sequence[StoredObject],
    held: str | None,
    version: int,
    cached: Callable[[StoredObject], bool] = lambda _: False,
) -> list[StoredObject] | None:
    """The fewest bytes that take weights with digest `held` to `version`; None if nothing does."""
    best: dict[str | None, tuple[int, list[StoredObject]]] = {None: (0, []), held: (0, [])}
    target = None
    for link in in_order(links):
        if link.version == version:
            target = link.digest
        if link.version <= version and link.base in best:
            cost, path = best[link.base]
            cost += link.bytes // DISK_ADVANTAGE if cached(link) else link.bytes
            if link.digest not in best or cost < best[link.digest][0]:
                best[link.digest] = (cost, [*path, link])
    return best[target][1] if target and target in best else None


def anchor_due(links: Sequence[StoredObject], every: int) -> bool:
    """Whether a new worker's route has grown long or heavy enough to be worth another anchor."""
    anchor = max((link for link in links if link.kind == "anchor"), key=lambda link: link.version)
    since = [link.bytes for link in links if link.version > anchor.version]
    return max(link.version for link in links) - anchor.version >= every or sum(since) > anchor.bytes


def obsolete(links: Sequence[StoredObject], keep_anchors: int) -> list[StoredObject]:
    """What comes before the oldest anchor that is kept."""
    kept = sorted(link.version for link in links if link.kind == "anchor")[-keep_anchors:]
    return [link for link in links if kept and link.version < kept[0]]
