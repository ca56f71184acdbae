"""Adding prompts to a live run: all of them, or none."""

import secrets
import tempfile
from collections.abc import Iterable

import orjson

from russet.producers.backlog import Backlog, Manifest, segments
from russet.queues.client_port import ClientPort
from russet.queues.messages import Chunk, Reply
from russet.weights.stores import StoreError


def enqueue(port: ClientPort, lines: Iterable[bytes]) -> int:
    """Returns the number of prompts, once they are in the run's store."""
    batch, sizes = secrets.token_hex(8), []
    with tempfile.TemporaryFile() as spool:
        # Everything is read before anything is sent, so a bad row is found without troubling the run.
        for segment in segments(lines):
            spool.write(b"[" + b",".join(segment) + b"]\n")
            sizes.append(len(segment))
        spool.seek(0)
        for index, line in enumerate(spool):
            last = index == len(sizes) - 1
            port.deliver(Chunk(batch=batch, index=index, prompts=orjson.loads(line), sizes=sizes if last else None))
    return sum(sizes)


class Inbox:
    """The trainer's half. A chunk that comes twice is stored once, and gets the same answer."""

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self._refused: dict[str, str] = {}

    def store(self, chunk: Chunk) -> Reply:
        if chunk.batch not in self._backlog and chunk.batch not in self._refused:
            outcome = "Nothing was enqueued"
            try:
                self._backlog.put_segment(chunk.batch, chunk.index, [orjson.dumps(each) for each in chunk.prompts])
                if chunk.sizes:
                    # A write whose answer is lost may have happened, and would be read when the run resumes.
                    outcome = "The prompts are not in the run now, but a resume may find them"
                    self._backlog.commit(Manifest(batch=chunk.batch, sizes=chunk.sizes))
            except StoreError as error:
                self._refused[chunk.batch] = f"{error} {outcome}."
        return Reply(index=chunk.index, error=self._refused.get(chunk.batch))
