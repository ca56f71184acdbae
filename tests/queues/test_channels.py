import pytest

from russet.errors import UserError
from russet.queues.client_channel import ClientChannel
from russet.queues.connection import FIELD, connect, connect_checked
from russet.queues.keys import Keys
from russet.queues.messages import Head, Heartbeat, Job, PromptChunk, Receipt
from russet.queues.summary import Summary
from russet.queues.trainer_channel import Outgoing, RunKeysLost, Superseded, TrainerChannel
from russet.queues.worker_channel import WorkerChannel
from tests.support.messages import SPEC, record, sample

BEAT = Heartbeat(term=1, worker="w", boot="b", name="w", holding={7: None})


@pytest.fixture(params=["protocol=2", "protocol=3", ""])
def client(request, redis_url):
    with connect(f"{redis_url}?{request.param}") as made:
        yield made


def claimed(client, run, term):
    channel = TrainerChannel(client, run, term)
    channel.claim()
    return channel


def test_messages_reach_only_their_worker_and_redis_keeps_no_record(client, run_id):
    channel = claimed(client, run_id, 1)
    worker = WorkerChannel(client, run_id, "w")
    other = WorkerChannel(client, run_id, "x")
    head, job, receipt = Head(term=1, spec=SPEC), Job(number=1, boot="b"), Receipt(lease=1, prompt=1, verdict="flat")
    channel.send(Outgoing(head=head, summary=Summary(run=run_id)))
    assert worker.receive() == other.receive() == [Head.decode(head.encode())]
    channel.send(Outgoing(jobs=[("w", job)], receipts=[("w", receipt)]))
    assert (worker.receive(), other.receive()) == ([job, receipt], [])

    made = record([sample()])
    assert worker.send([made], BEAT)
    incoming = channel.receive(["w"])
    assert (incoming.records, incoming.heartbeats) == ([("w", made[0].encode(), made[1])], {"w": BEAT})
    channel.delete_received()
    assert client.xlen(Keys(run_id).records("w")) == client.xlen(Keys(run_id).heartbeats()) == 0
    assert {key.partition(b"}:")[0] for key in client.keys(f"*{run_id}*")} == {b"russet:{" + run_id.encode()}


def test_an_older_trainers_writes_are_refused(client, run_id):
    older, newer = claimed(client, run_id, 1), claimed(client, run_id, 2)
    newer.send(Outgoing(head=Head(term=2, spec=SPEC)))
    for write in (lambda: older.send(Outgoing(head=Head(term=1, spec=SPEC))), older.claim):
        with pytest.raises(Superseded):
            write()
    assert ClientChannel(client, run_id).head().term == 2


def test_a_trainer_notices_that_redis_was_emptied(client, run_id):
    channel = claimed(client, run_id, 1)
    client.delete(Keys(run_id).term)
    with pytest.raises(RunKeysLost):
        channel.send(Outgoing())


def test_a_run_whose_trainer_stopped_writing_reads_interrupted(client, run_id):
    claimed(client, run_id, 1).send(Outgoing(summary=Summary(run=run_id)))
    assert ClientChannel(client, run_id).summary().state == "running"
    client.delete(Keys(run_id).alive)
    assert ClientChannel(client, run_id).summary().state == "interrupted"


def test_a_request_to_stop_does_not_outlive_its_term(client, run_id):
    first = claimed(client, run_id, 1)
    ClientChannel(client, run_id).request_stop(drain=False)
    ClientChannel(client, run_id).request_stop(drain=True)
    assert first.requests() == ("now", False)
    assert claimed(client, run_id, 2).requests() == (None, False)


def test_nor_do_prompts_whose_command_may_have_said_that_they_were_not_enqueued(client, run_id):
    chunk = PromptChunk(batch="b", index=0, prompts=[{"prompt": "?"}], sizes=[1])
    first = claimed(client, run_id, 1)
    client.xadd(Keys(run_id).inbox, {FIELD: chunk.encode()})
    first.claim()  # As after an outage.
    assert first.receive_inbox(block_ms=1) == [chunk]
    client.xadd(Keys(run_id).inbox, {FIELD: chunk.encode()})
    assert claimed(client, run_id, 2).receive_inbox(block_ms=1) == []


def test_a_wrong_password_is_named_and_not_shown(redis_url):
    with pytest.raises(UserError, match="refused the password") as raised:
        connect_checked(redis_url.replace("://:", "://:hunter2"))
    assert "hunter2" not in str(raised.value)
