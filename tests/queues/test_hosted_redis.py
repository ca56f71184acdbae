"""Redis as hosts run it: in cluster mode, as a replica or a Sentinel, or with a charge for each command."""

import subprocess
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
import rq

from russet.errors import UserError
from russet.host.programs import install
from russet.host.redis_server import free_port
from russet.queues.client_channel import ClientChannel
from russet.queues.connection import OUTAGE_ERRORS, connect, connect_checked
from russet.queues.rq_view import Registry
from russet.queues.summary import Summary, WorkerSummary
from russet.queues.trainer_channel import ALIVE_TTL, Incoming, TrainerChannel
from tests.support.runs import until


@contextmanager
def redis_with(folder, setting, *flags):
    port = free_port()
    (folder / "redis.conf").write_text(f"bind 127.0.0.1\nport {port}\n{setting}\n")
    command = [install("redis-server", "=7.0", "redis-server"), "redis.conf", *flags]
    server = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    url = f"redis://127.0.0.1:{port}"

    def answers():
        assert server.poll() is None
        with suppress(*OUTAGE_ERRORS), connect(url) as client:
            return client.ping()

    try:
        until(answers)
        yield url
    finally:
        server.kill()
        server.wait()


@pytest.mark.parametrize(
    ("setting", "flags", "message"),
    [
        ("cluster-enabled yes\ncluster-port {port}", [], "in cluster mode"),
        ("", ["--sentinel"], "is a Sentinel"),
        ("replicaof 127.0.0.1 {port}", [], "is a replica"),
    ],
)
def test_a_redis_that_cannot_hold_a_run_is_refused_by_name(tmp_path, setting, flags, message):
    with redis_with(tmp_path, setting.format(port=free_port()), *flags) as url, pytest.raises(UserError, match=message):
        connect_checked(url, writable=True)


def test_a_request_to_stop_ends_the_trainers_blocking_reads(redis_url, run_id):
    channel = TrainerChannel(connect(redis_url), run_id, 1)
    channel.claim()
    for _ in range(2):
        ClientChannel(channel.client, run_id).request_stop(drain=True)
        # These reads have no time limit, so they would end in the socket's TimeoutError.
        assert (channel.receive_inbox(block_ms=0), channel.receive([], block_ms=0)) == ([], Incoming())


@pytest.mark.parametrize("workers", [0, 2])
def test_an_idle_trainer_sends_under_two_commands_a_second_and_stays_alive(run, workers):
    run.train("--workers", workers, data__epochs=0)
    run.wait_for(lambda summary: sum(each.version is not None for each in summary.workers) == workers)
    summary = run.wait_for(lambda summary: summary.activity == "waiting for groups" and summary.versions)
    client = connect(run.worker_env()["RQ_REDIS_URL"])
    channel = ClientChannel(client, summary.run)
    until(lambda: (sent := channel.summary()).versions and sent.activity == summary.activity)
    first, began = channel.summary().updated_at, time.monotonic()
    senders = []
    with client.monitor() as monitor:
        while time.monotonic() - began < ALIVE_TTL:  # Two whole periods of the idle summary.
            senders.append(monitor.next_command()["client_port"])
    trainers = {str(each.laddr.port) for each in psutil.Process(run.trainer.pid).net_connections()}
    assert 0 < sum(port in trainers for port in senders) / (time.monotonic() - began) < 2
    until(lambda: channel.summary().updated_at != first, ALIVE_TTL)
    assert channel.summary().state == "running"
    run.command("stop")
    assert run.finish().state == "stopped"


def test_rqs_registry_is_sent_only_changes_and_renewals(tmp_path):
    with redis_with(tmp_path, "") as url, connect(url) as client:
        registry = Registry(client)
        first, second = workers = [WorkerSummary(id=name, name=name, present=True) for name in "ab"]

        def update(now, state="running"):
            client.config_resetstat()
            registry.update(Summary(run="r", state=state, workers=workers), now)
            sent = {name.removeprefix("cmdstat_"): each["calls"] for name, each in client.info("commandstats").items()}
            del sent["config|resetstat"]
            return sent, {each.name: each.get_state() for each in rq.Worker.all(queue=rq.Queue("r", client))}

        both = {"a": "idle", "b": "idle"}
        assert update(0)[1] == both
        assert update(10) == ({}, both)
        assert update(70) == ({"sadd": 1, "expire": 2}, both)
        client.delete("rq:worker:a", "rq:worker:b")  # They expired while the trainer was frozen.
        assert update(500)[1] == both
        client.delete("rq:worker:a")  # It was evicted.
        update(570)
        assert update(571)[1] == both
        first.leases, second.present = 1, False
        assert update(572) == ({"hset": 1, "srem": 2}, {"a": "busy"})
        assert 70 < client.ttl("rq:worker:a") <= 100
        assert update(573, "stopped")[1] == {}
        assert rq.Queue.all(client) == []
