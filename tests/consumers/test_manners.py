"""Memory tiers, the weight cache, and pausing."""

import io
import os
import signal
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler

import pytest

from russet.consumers.fetcher import Fetcher, TLSProxy
from russet.consumers.prefetch import PrefetchDepth
from russet.consumers.text.memory import GB, Machine, groups_that_fit
from russet.errors import UserError
from russet.host.redis_server import free_port
from russet.queues.messages import Head
from russet.remote.listening import Listening, certificate_file, start_proxy
from russet.remote.tls_proxy import signed_path
from russet.weights.chain import StoredObject
from russet.weights.planes import Mismatch
from russet.weights.stores import FolderStore, StoreError
from tests.support.messages import SPEC
from tests.support.runs import FAULTY, until
from tests.support.s3 import serving

LFM = {
    "layer_types": ["conv"] * 18 + ["full_attention"] * 6,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128_000,
}
INT8 = int(8.47e9 * (1 + 4 / 64))
"""A byte for each parameter, and a scale and a bias for each 64."""


def tier(gigabytes, samples=8):
    return groups_that_fit(Machine(gigabytes * GB, 2, 8), INT8, LFM, samples, 10_240)


def test_the_tiers_for_an_8b_mixture_are_the_known_good_ones():
    sizes = [15, 16, 17, 18, 23, 24, 32, 36, 43, 44, 48, 192]
    assert [tier(size) for size in sizes] == [1, 1, 1, 2, 2, 4, 4, 4, 4, 8, 8, 8]
    for size, samples in ((14, 8), (8, 8), (16, 16)):
        with pytest.raises(UserError, match="can spare"):
            tier(size, samples)


def anchor(number):
    return StoredObject(version=number, digest=f"{number:032x}", bytes=1000)


@pytest.fixture
def flaky():
    """A head whose store cuts its first answer short. Yields it, and the ranges asked for."""
    asked = []

    class Store(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(start := int(self.headers.get("Range", "=0-").split("=")[1][:-1]))
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(1000 - start))
            self.end_headers()
            self.wfile.write((bytes(range(250)) * 4)[start : 400 if len(asked) == 1 else None])

    with serving(Store) as url:
        yield Head(term=1, spec=SPEC, urls={anchor(number).key: url for number in range(5)}), asked


def fetched(fetcher, head, number):
    with fetcher.anchor(head, anchor(number)) as path:
        return path.read_bytes()


def test_a_download_resumes_and_is_kept_for_the_next_process_unless_it_is_bad(flaky, tmp_path):
    head, asked = flaky
    with pytest.raises(StoreError, match="closed early"):
        fetched(Fetcher(tmp_path, 10**6), head, 0)
    assert (
        fetched(Fetcher(tmp_path, 10**6), head, 0)
        == fetched(Fetcher(tmp_path, 10**6), head, 0)
        == bytes(range(250)) * 4
    )
    assert asked == [0, 400]
    with pytest.raises(Mismatch), (fetcher := Fetcher(tmp_path, 10**6)).anchor(head, anchor(0)):
        raise Mismatch
    assert not fetcher.has(anchor(0))


def test_the_cache_keeps_to_its_size_and_spares_what_is_in_use(flaky, tmp_path):
    (head, asked), fetcher = flaky, Fetcher(tmp_path, 2500)
    asked.append(0)
    with fetcher.anchor(head, anchor(0)):
        for number in (1, 2):
            fetched(fetcher, head, number)
    assert [fetcher.has(anchor(number)) for number in range(3)] == [True, False, True]
    fetched(fetcher, head, 3)
    assert [fetcher.has(anchor(number)) for number in range(4)] == [False, False, True, True]


def test_the_runs_listener_resumes_a_download(tmp_path):
    (tmp_path / "logs").mkdir()
    address, link = f"127.0.0.1:{free_port()}", anchor(1)
    FolderStore(tmp_path / "store").put(link.key, io.BytesIO(b"a" * 1000))
    (tmp_path / f"{link.digest}.part").write_bytes(b"b" * 300)
    head = Head(term=1, spec=SPEC, paths={link.key: signed_path("secret", link.key)})
    fetcher = Fetcher(tmp_path, 10**6, TLSProxy(address, str(certificate_file(tmp_path, address))))

    def attempt():
        try:
            return fetched(fetcher, head, 1)
        except StoreError:
            return None

    listening = Listening(listen=address, advertise=address, secret="secret")
    with closing(start_proxy(listening, tmp_path, "redis://127.0.0.1:1", tmp_path / "store")):
        assert until(attempt, 30) == b"b" * 300 + b"a" * 700


def test_a_worker_pauses_on_battery_and_carries_on_after_sleep(run):
    def one(condition):
        return run.wait_for(lambda summary: summary.workers and condition(summary.workers[0])).workers[0]

    run.train("--workers", 0, data__path=run.prompts(100), data__epochs=10_000, queue__worker_timeout=2)
    battery = run.root / "battery"
    power = {"RUSSET_ON_BATTERY": "pause", "BATTERY_FILE": str(battery), "RUSSET_PATIENCE": "2"}
    worker = run.worker("laptop", "mlx", **FAULTY, **power)
    one(lambda worker: worker.groups)
    battery.touch()
    paused = one(lambda worker: "battery" in (worker.problem or "") and not worker.leases)
    time.sleep(1)
    assert one(lambda _: True).tokens == paused.tokens
    battery.unlink()
    one(lambda worker: worker.tokens > paused.tokens and not worker.problem)

    os.kill(worker.pid, signal.SIGSTOP)
    asleep = one(lambda worker: not worker.present)
    os.kill(worker.pid, signal.SIGCONT)
    one(lambda worker: worker.present and worker.tokens > asleep.tokens)
    assert worker.poll() is None


def test_a_quick_worker_keeps_a_longer_line_until_it_slows():
    line = PrefetchDepth()
    for tenth in range(10):
        line.note_finished(8, tenth / 10)
    assert [line.slots(16, 8, now) for now in (0.95, 5)] == [16 + 80, 16 + 8]
