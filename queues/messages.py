"""The JSON messages between a run and its workers."""

from typing import Annotated, Any, Literal, Self

import orjson
import xxhash
from pydantic import BaseModel, ConfigDict, Field

from russet.errors import brief
from russet.queues.verdicts import Verdict

FORMAT = 1
TERM_SPAN = 10**12
"""Lease and job numbers start at the term times this, so each says which term issued it."""

State = Literal["running", "finished", "stopped", "failed", "interrupted"]
Identifier = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,80}$")]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Note = Annotated[str, Field(max_length=1000)]

Reference = list[dict[int, float]]
"""At each of the probe's last positions: the likeliest tokens, with their log-probabilities."""
PROBED, TOP = 8, 16
INDEX_KEY = "index"
"""The index's name among the head's URLs."""
LARGEST_FROM_WORKER = 1 << 19
"""Bytes in a heartbeat or a record's header."""


class Unreadable(ValueError):
    """Bytes that are not the message that was expected."""


class Message(BaseModel):
    """Unknown fields are ignored, so a later release can add some without a new format."""

    model_config = ConfigDict(frozen=True)

    format: int = FORMAT

    def encode(self) -> bytes:
        return orjson.dumps(self.model_dump(), option=orjson.OPT_NON_STR_KEYS)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        try:
            fields = orjson.loads(data)
            if isinstance(fields, dict) and fields.get("format") != FORMAT:
                raise ValueError(f"it has format {fields.get('format')!r}, and this russet reads format {FORMAT}")
            return cls.model_validate(fields)
        except ValueError as error:
            raise Unreadable(f"cannot read a {cls.__name__.lower()}: {brief(error)}") from error


class Spec(Message):
    """Everything that decides what a sample is. Workers take it from here and have no say in it."""

    run: str
    model: str
    revision: str
    files: dict[str, str]
    """The model's config and tokenizer: file name to digest."""
    plane: str
    lora_rank: int = 0
    lora_alpha: float = 0.0
    vocabulary: int
    """Ids from here up have logits but no token. Both sides leave them out of the softmax."""
    context: int
    stop_ids: list[int]
    group_size: int
    max_new_tokens: int
    temperature: float
    env: dict[str, Any]
    env_info: dict[str, Any]
    """What the environment says of itself. A worker's copy must say the same."""
    index_bytes: int = 0
    """Of the environment's index, if the store has it."""
    probe: list[int]
    """The tokens on which a worker checks its engine against the head's reference."""

    @property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.encode())

    def limit(self, prompt: list[int]) -> int:
        """Most tokens after this prompt, tool output included."""
        return min(self.max_new_tokens, self.context - len(prompt))


class GateAddress(BaseModel):
    address: str
    certificate: str


class Head(Message):
    """Where a run stands for its workers: the spec, the newest weights and how to fetch them."""

    term: int
    spec: Spec
    state: State = "running"
    reason: str | None = None
    version: int | None = None
    """None until the term's first anchor is uploaded."""
    links: list[dict[str, Any]] = Field(default_factory=list)
    """The retained anchors and deltas."""
    base: dict[str, Any] | None = None
    """With LoRA, the anchor that the adapters go on."""
    urls: dict[str, str] = Field(default_factory=dict)
    """Where to read each object of the store that a worker may need, by key."""
    paths: dict[str, str] = Field(default_factory=dict)
    """The same at the run's own listener, if it serves its store."""
    gate: GateAddress | None = None
    reference: Reference = Field(default_factory=list)
    """At `version`."""
    api_key: str | None = Field(None, repr=False)
    """For the run's task server or shared retriever."""


class Task(BaseModel):
    """One leased prompt."""

    lease: int
    tokens: list[int]
    prompt: dict[str, Any]
    samples: int
    max_new_tokens: int
    seed: int
    evaluation: bool = False
    """Decode greedily, ahead of other work."""


class Job(Message):
    """A batch of prompts for one worker process, and the leases that it should give up."""

    number: int
    boot: str
    tasks: list[Task] = Field(default_factory=list)
    withdrawn: dict[int, str] = Field(default_factory=dict)
    """Lease to reason."""
    refusal: str | None = None
    """Why this worker will get no more work."""


class Heartbeat(Message):
    """A worker's whole state, so that any one heartbeat repairs the loss of earlier messages."""

    term: Count
    worker: Identifier
    boot: Identifier
    """New for each process. A worker whose boot changes has lost what it held."""
    name: Annotated[str, Field(max_length=200)]
    host: Annotated[str, Field(max_length=255)] = ""
    pid: Count = 0
    engine: Annotated[str, Field(max_length=40)] = ""
    spec: Annotated[str, Field(max_length=40)] = ""
    """Digest of the spec that the worker has loaded."""
    version: Count | None = None
    slots: Annotated[int, Field(ge=0, le=1 << 20)] = 0
    """Samples that it will hold at once, decoding or next in line."""
    last_job: Count = 0
    holding: dict[Count, Count | None] = Field(default_factory=dict, max_length=8192)
    """Lease to the version that its decoding began with, or None before it begins."""
    pulse: Count = 0
    """Grows while the decoding thread runs."""
    memory: Count | None = None
    needs_anchor: bool = False
    problem: Note | None = None
    leaving: bool = False


class Receipt(Message):
    lease: int | None
    prompt: int | None
    verdict: Verdict
    detail: str = ""


class Chunk(Message):
    """Part of an enqueued batch. The batch counts once its last chunk is stored."""

    batch: Identifier
    index: Count
    prompts: list[dict[str, Any]]
    sizes: list[int] | None = None
    """On the last chunk only: the number of prompts in each."""


class Order(Message):
    """Make or replace an invite, or with no hash, revoke it."""

    id: Identifier
    name: Identifier
    hashed: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")] | None = None


class Reply(Message):
    index: int = 0
    error: str | None = None
