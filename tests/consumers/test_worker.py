"""A real `rq worker`, facing a run that it cannot serve or cannot reach."""

import os
import subprocess

import pytest

from russet.consumers.identity import claim_identity
from russet.consumers.text.engines import choice
from russet.host.redis_server import RedisServer, choose_url
from russet.queues.connection import FIELD, connect
from russet.queues.keys import Keys
from russet.queues.messages import Head
from russet.queues.summary import Summary
from russet.queues.trainer_channel import Outgoing, TrainerChannel
from tests.support.messages import SPEC
from tests.support.runs import BIN, until


def start(url, *arguments, **variables):
    command = [BIN / "rq", "worker", "-w", "russet.Worker", "-u", url, *arguments]
    return subprocess.Popen(
        command, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def outcome(process):
    try:
        output = process.communicate(timeout=100)[0]
    finally:
        process.kill()
    assert "Traceback" not in output
    return process.returncode, output


def publish(url, run, head):
    port = TrainerChannel(connect(url), run, head.term)
    port.claim()
    port.send(Outgoing(head=head, summary=Summary(run=run)))
    return port


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env_info": SPEC.env_info | {"version": "99"}}, "version 99 of quickstart"),
        ({"env": {"name": "chess"}}, "chess"),
        ({"plane": "fp4"}, "fp4"),
    ],
)
def test_a_worker_that_cannot_honour_the_spec_says_why_to_both_sides(redis_url, run_id, changes, message):
    port = publish(redis_url, run_id, Head(term=1, spec=SPEC.model_copy(update=changes)))
    status, output = outcome(start(redis_url, run_id, "--name", "a b"))
    (beat,) = port.receive([]).heartbeats.values()
    assert (status, beat.slots, beat.leaving, beat.name) == (2, 0, True, "a b")
    assert message in output
    assert message in beat.problem


def test_a_worker_refuses_a_later_format(redis_url, run_id):
    connect(redis_url).xadd(Keys(run_id).head, {FIELD: b'{"format": 2}'})
    status, output = outcome(start(redis_url, run_id))
    assert status == 2
    assert "format 2" in output


def test_a_worker_that_loses_redis_says_so_and_gives_up(tmp_path, run_id):
    url = choose_url(None)
    server = RedisServer(url, tmp_path / "log")
    try:
        worker = start(url, run_id, RUSSET_PATIENCE="3")
        until(lambda: connect(url).exists(Keys(run_id).heartbeats()))
    finally:
        server.close()
    status, output = outcome(worker)
    assert status == 1
    assert "Trying for up to 3 s" in output
    assert "Redis is out of reach" in output.splitlines()[-1]


def test_an_id_is_kept_across_restarts_and_never_shared():
    with claim_identity("a/b c") as first, claim_identity("a/b c") as second:
        assert first.id != second.id
    with claim_identity("a/b c") as again:
        assert (again.id, again.name) == (first.id, "a/b c")


@pytest.mark.parametrize(("system", "machine", "engine"), [("darwin", "arm64", "mlx"), ("linux", "aarch64", "torch")])
def test_mlx_is_the_default_on_apple_silicon_alone(monkeypatch, system, machine, engine):
    with monkeypatch.context() as patch:
        patch.setattr(choice.sys, "platform", system)
        patch.setattr(choice.platform, "machine", lambda: machine)
        chosen = choice.engine_name()
    assert chosen == engine
