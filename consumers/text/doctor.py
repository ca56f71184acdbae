"""`russet doctor`: all that a worker does, once, with no trainer."""

import io
import itertools
import secrets
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from redis import Redis

from russet.consumers.text.engines import reference
from russet.consumers.text.engines.choice import engine_name, machine_for
from russet.consumers.text.episodes import make_record
from russet.consumers.text.memory import GB, usable
from russet.consumers.text.self_check import check_engine
from russet.consumers.text.standalone import Standalone, model_in
from russet.environments.builtin.quickstart import Quickstart
from russet.errors import UserError
from russet.models.source import ModelSource
from russet.queues.keys import Keys
from russet.queues.messages import Heartbeat
from russet.queues.text import PROBE_TOP_K, PROBED_POSITIONS, TextRecord, unpack_samples
from russet.queues.trainer_channel import TrainerChannel
from russet.queues.worker_channel import WorkerChannel
from russet.weights.downloads import download
from russet.weights.stores import Store, StoreError

SAMPLES, NEW_TOKENS = 8, 16


def examine(source: ModelSource, client: Redis, store: Store) -> Iterator[str]:
    """Yields a line for each check passed. Raises UserError at the first that fails."""
    name = engine_name()
    machine = machine_for(name)
    spare = usable(machine.memory, machine.card) / GB
    yield f"The {name} engine is installed, and may use {spare:.1f} of {machine.memory / GB:.1f} GB."
    with tempfile.TemporaryDirectory() as scratch:
        original, environment = source.fetch(), Quickstart()
        _round_trip_object(store, Path(scratch, "object"))
        yield f"An object went to {store} and came back by its URL."
        model = Standalone(model_in(original, Path(scratch)), environment, NEW_TOKENS, tags=False)
        yield f"{source.name} is loaded."
        probe = model.tokenizer.probe()
        logits = reference.logits(name, original, model.description, probe)

    rows = logits[-PROBED_POSITIONS:, : model.token_env.bounds.vocabulary].astype(np.float64)
    rows -= np.logaddexp.reduce(rows, axis=1, keepdims=True)
    expected = [{int(token): float(row[token]) for token in np.argsort(-row)[:PROBE_TOP_K]} for row in rows]
    distance = check_engine(model.engine, probe, expected)
    yield f"Its log-probabilities are on average {distance:.1g} nats from a plain float32 pass."

    prompts = itertools.islice(environment.generate(True, 0), machine.most_groups)
    tasks = [model.task(number, prompt, SAMPLES, seed=number) for number, prompt in enumerate(prompts)]
    began = time.monotonic()
    finished = list(model.play(tasks, 1.0))
    seconds = time.monotonic() - began
    records = [make_record(rollout, "doctor") for rollout in finished]
    if failed := [record for record, _ in records if record.failure]:
        raise UserError(f"A group could not be made: {failed[0].detail}. Try a smaller --model.")
    samples = [sample for record in records for sample in unpack_samples(*record)]
    reward = np.mean([sample.reward for sample in samples])
    yield f"{len(samples)} samples were generated and graded, with a mean reward of {reward:.2f}."

    _round_trip_record(client, records[0])
    yield "A record went through Redis and came back the same."
    speed = sum(len(sample.tokens) for sample in samples) / seconds
    yield f"Speed: {speed:,.0f} tokens a second, prompts included, with {len(samples)} samples at once."


def _round_trip_object(store: Store, path: Path) -> None:
    data = secrets.token_bytes(1 << 16)
    try:
        store.put("doctor/object", io.BytesIO(data))
        download(store.url("doctor/object"), path)
    finally:
        with suppress(StoreError):
            store.delete("doctor/object")
    if path.read_bytes() != data:
        raise UserError(f"An object came back changed from {store}. Check what stands between it and this machine.")


def _round_trip_record(client: Redis, record: tuple[TextRecord, bytes]) -> None:
    run = f"doctor-{secrets.token_hex(4)}"
    try:
        WorkerChannel(client, run, "doctor").send([record], Heartbeat(term=0, worker="doctor", boot="0", name="doctor"))
        returned = TrainerChannel(client, run, 0).receive(["doctor"]).records
    finally:
        client.delete(Keys(run).records("doctor"), Keys(run).heartbeats())
    if returned != [("doctor", record[0].encode(), record[1])]:
        raise UserError("A record came back changed from Redis. Check what stands between it and this machine.")
