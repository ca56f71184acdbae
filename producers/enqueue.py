"""Adding prompts to a live run: all of them, or none."""

import secrets
import tempfile
from collections.abc import Iterable

import orjson

from russet.producers.backlog import Backlog, Manifest, segments
from russet.queues.client_port import ClientPort
from russet.queues.messages import Chunk, ChunkReply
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


def store_chunk(backlog: Backlog, chunk: Chunk) -> ChunkReply:
    """The trainer's half. A chunk that comes twice is stored once."""
    try:
        if chunk.batch not in backlog:
            backlog.put_segment(chunk.batch, chunk.index, [orjson.dumps(prompt) for prompt in chunk.prompts])
            if chunk.sizes:
                backlog.commit(Manifest(batch=chunk.batch, sizes=chunk.sizes))
    except StoreError as error:
        return ChunkReply(index=chunk.index, error=str(error))
    return ChunkReply(index=chunk.index)
