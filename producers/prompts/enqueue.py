"""Adding prompts to a live run: all of them, or none."""

import itertools
import secrets
import tempfile
from collections.abc import Iterable, Iterator

import orjson

from russet.errors import UserError, brief
from russet.producers.prompts.backlog import Backlog, Manifest, segments
from russet.queues.client_channel import ClientChannel
from russet.queues.messages import PromptChunk, Reply
from russet.weights.stores import StoreError


def spooled(lines: Iterable[bytes]) -> Iterator[bytes]:
    """The lines, each with its newline, once all have been read: a bad row is found before any is used."""
    try:
        with tempfile.TemporaryFile() as spool:
            spool.writelines(line + b"\n" for line in lines)
            spool.seek(0)
            yield from spool
    except OSError as error:
        raise UserError(f"Cannot write a temporary file: {brief(error)}. Free some space, or set TMPDIR.") from error


def enqueue(port: ClientChannel, lines: Iterable[bytes]) -> int:
    """Returns the number of prompts, once they are in the run's store."""
    batch, sizes = secrets.token_hex(8), []
    for index, (segment, following) in enumerate(itertools.pairwise(itertools.chain(segments(spooled(lines)), [[]]))):
        sizes.append(len(segment))
        prompts = [orjson.loads(line) for line in segment]
        port.deliver(PromptChunk(batch=batch, index=index, prompts=prompts, sizes=None if following else sizes))
    return sum(sizes)


class Inbox:
    """The trainer's half. A chunk that comes twice is stored once, and gets the same answer."""

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self._refused: dict[str, str] = {}

    def store(self, chunk: PromptChunk) -> Reply:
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
