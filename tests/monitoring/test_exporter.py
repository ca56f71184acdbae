from urllib.request import Request, urlopen

import pytest

from russet.errors import UserError
from russet.host.redis_server import free_port
from russet.monitoring.exporter import MAX_WORKERS, WORKER_EXPIRY, metric_families, serve_metrics
from russet.queues.client_channel import Snapshot, snapshot
from russet.queues.connection import connect
from russet.queues.keys import Keys
from russet.queues.summary import Summary, Work, WorkerSummary
from russet.queues.trainer_channel import Outgoing, TrainerChannel


def samples(taken, name, now=0.0):
    return [
        sample for family in metric_families(taken, now) for sample in family.samples if sample.name == f"russet_{name}"
    ]


def test_a_departed_workers_series_expire_and_its_work_stays_in_the_totals():
    workers = [
        WorkerSummary(id="here", name="n", present=True),
        WorkerSummary(id="gone", name="n", tokens=7, seen_at=50),
    ]
    taken = Snapshot([Summary(run="r", workers=workers, work=Work(tokens=7))])
    for now, expected in ((49 + WORKER_EXPIRY, ["here", "gone"]), (51 + WORKER_EXPIRY, ["here"])):
        assert [sample.labels["worker"] for sample in samples(taken, "worker_tokens_total", now)] == expected
        assert [sample.value for sample in samples(taken, "tokens_total", now)] == [7]


def test_labels_are_bounded_in_number_and_length():
    workers = [WorkerSummary(id=str(number), name="n" * 200, present=True) for number in range(MAX_WORKERS + 5)]
    taken = Snapshot([Summary(run="r", workers=workers)])
    assert [len(sample.labels["name"]) for sample in samples(taken, "worker_info")] == [80] * MAX_WORKERS
    assert samples(taken, "workers")[0].value == MAX_WORKERS + 5


def test_a_dead_trainers_counters_are_still_served_from_redis(redis_url, run_id):
    client = connect(redis_url)
    channel = TrainerChannel(client, run_id, 1)
    channel.claim()
    channel.send(Outgoing(summary=Summary(run=run_id, work=Work(tokens=9))))
    client.delete(Keys(run_id).alive)
    taken = snapshot(client)
    states = [each.labels for each in samples(taken, "run_state") if each.value and each.labels["run"] == run_id]
    assert states == [{"run": run_id, "state": "interrupted"}]
    assert [sample.value for sample in samples(snapshot(client, run=run_id), "tokens_total")] == [9]


def test_a_scrape_says_when_redis_is_down():
    taken = snapshot(connect(f"redis://127.0.0.1:{free_port()}"))
    assert [sample.value for sample in samples(taken, "redis_up")] == [0]


def test_a_scrape_is_in_the_plain_text_format_whatever_it_accepts():
    headers = {"Accept": "application/openmetrics-text;version=1.0.0", "Accept-Encoding": "gzip"}
    with (
        serve_metrics(lambda: Snapshot([Summary(run="r", steps=3)]), "127.0.0.1:0") as url,
        urlopen(Request(url, headers=headers), timeout=30) as response,
    ):
        assert response.headers["Content-Type"] == "text/plain; version=0.0.4; charset=utf-8"
        assert b'\nrusset_step{run="r"} 3.0\n' in response.read()


def test_a_taken_port_is_an_error_only_if_it_was_asked_for():
    with serve_metrics(lambda: Snapshot([]), "127.0.0.1:0") as url:
        address = url.split("/")[2]
        with serve_metrics(lambda: Snapshot([]), address, or_any_port=True) as other:
            assert other != url
        for bad, message in ((address, "Cannot serve metrics"), ("localhost", "HOST:PORT")):
            with pytest.raises(UserError, match=message), serve_metrics(lambda: Snapshot([]), bad):
                pass
