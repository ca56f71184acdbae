"""A real `rq worker`, facing a run that it cannot serve or cannot reach."""

import os
import subprocess

import pytest

import russet
from russet.consumers.identity import claim_identity
from russet.consumers.text.engines import choice
from russet.host.redis_server import RedisServer, choose_url
from russet.queues.compatibility import upgrade_notice
from russet.queues.connection import FIELD, connect
from russet.queues.keys import Keys
from russet.queues.messages import Head, Spec
from russet.queues.summary import Summary
from russet.queues.trainer_channel import Outgoing, TrainerChannel
from tests.support.messages import SPEC
from tests.support.runs import BIN, ROOT, until


def start(url, *arguments, worker="russet.Worker", **variables):
    command = [BIN / "rq", "worker", "-w", worker, "-u", url, *arguments]
    return subprocess.Popen(
        command, cwd=ROOT, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def outcome(process):
    """Wait for a worker to exit with no traceback, and return its exit status and output."""
    try:
        output = process.communicate(timeout=100)[0]
    finally:
        process.kill()
    assert "Traceback" not in output
    return process.returncode, output


def publish(url, run, head):
    """Announce a run as its trainer would, and return the trainer's channel."""
    channel = TrainerChannel(connect(url), run, head.term)
    channel.claim()
    channel.send(Outgoing(head=head, summary=Summary(run=run)))
    return channel


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env_info": SPEC.env_info | {"version": "99"}}, "version 99 of quickstart"),
        ({"env": {"name": "chess"}}, "chess"),
        ({"plane": "fp4"}, "fp4"),
    ],
)
def test_a_worker_that_cannot_honour_the_spec_says_why_to_both_sides(redis_url, run_id, changes, message):
    channel = publish(redis_url, run_id, Head(term=1, spec=SPEC.model_copy(update=changes)))
    status, output = outcome(start(redis_url, run_id, "--name", "a b"))
    (beat,) = channel.receive([]).heartbeats.values()
    assert (status, beat.slots, beat.leaving, beat.name) == (2, 0, True, "a b")
    assert message in output
    assert message in beat.problem


@pytest.mark.parametrize(
    ("fields", "feature", "engine"),
    [
        ({"top_p": 0.9}, "top_p", "torch"),
        ({"env": SPEC.env | {"judge": "strict"}}, "env.judge", "torch"),
        ({"workload": "chess"}, "workload=chess", ""),
    ],
)
def test_a_worker_that_lacks_a_feature_names_it_and_the_cure_before_any_download(
    redis_url, run_id, fields, feature, engine
):
    # The head has no URL for this file, so a download would end in a traceback.
    spec = Spec.model_validate(SPEC.model_dump() | fields | {"files": {"config.json": "0" * 32}})
    channel = publish(redis_url, run_id, Head(term=1, spec=spec))
    status, output = outcome(start(redis_url, run_id))
    (beat,) = channel.receive([]).heartbeats.values()
    notice = upgrade_notice([feature], russet.__version__, engine)
    assert (status, beat.engine, beat.leaving) == (2, engine, True)
    assert notice in output
    assert notice in beat.problem


def test_a_missing_engine_is_reported_before_any_download(redis_url, run_id):
    publish(redis_url, run_id, Head(term=1, spec=SPEC.model_copy(update={"files": {"config.json": "0" * 32}})))
    status, output = outcome(start(redis_url, run_id, worker="tests.support.faulty.Worker", RUSSET_ENGINE="torch"))
    assert status == 2
    assert "The torch engine is not installed" in output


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
