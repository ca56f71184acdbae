"""Downloading anchors, and the cache that keeps them."""

import io
from contextlib import closing
from http.server import BaseHTTPRequestHandler

import pytest

from russet.consumers.fetcher import Fetcher, TLSProxy
from russet.host.redis_server import free_port
from russet.queues.messages import Head
from russet.remote.listening import Listening, certificate_file, start_proxy
from russet.remote.tls_proxy import signed_path
from russet.weights.chain import StoredObject
from russet.weights.planes import Mismatch
from russet.weights.stores import FolderStore, StoreError
from tests.support.messages import SPEC
from tests.support.runs import until
from tests.support.s3 import serving


def anchor(number):
    return StoredObject(version=number, digest=f"{number:032x}", bytes=1000)


@pytest.fixture
def flaky():
    """Yields a head whose store cuts its first answer short, and the offset from which each request asked."""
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
    with fetcher.anchor_file(head, anchor(number)) as path:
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
    with pytest.raises(Mismatch), (fetcher := Fetcher(tmp_path, 10**6)).anchor_file(head, anchor(0)):
        raise Mismatch
    assert not fetcher.is_cached(anchor(0))


def test_the_cache_keeps_to_its_size_and_spares_what_is_in_use(flaky, tmp_path):
    head, asked = flaky
    fetcher = Fetcher(tmp_path, 2500)
    asked.append(0)  # Uses up the answer that is cut short.
    with fetcher.anchor_file(head, anchor(0)):
        for number in (1, 2):
            fetched(fetcher, head, number)
    assert [fetcher.is_cached(anchor(number)) for number in range(3)] == [True, False, True]
    fetched(fetcher, head, 3)
    assert [fetcher.is_cached(anchor(number)) for number in range(4)] == [False, False, True, True]


def test_the_runs_proxy_resumes_a_download(tmp_path):
    (tmp_path / "logs").mkdir()
    address = f"127.0.0.1:{free_port()}"
    stored = anchor(1)
    FolderStore(tmp_path / "store").put(stored.key, io.BytesIO(b"a" * 1000))
    (tmp_path / f"{stored.digest}.part").write_bytes(b"b" * 300)
    head = Head(term=1, spec=SPEC, paths={stored.key: signed_path("secret", stored.key)})
    fetcher = Fetcher(tmp_path, 10**6, TLSProxy(address, str(certificate_file(tmp_path, address))))

    def attempt():
        try:
            return fetched(fetcher, head, 1)
        except StoreError:
            return None

    listening = Listening(listen=address, advertise=address, secret="secret")
    with closing(start_proxy(listening, tmp_path, "redis://127.0.0.1:1", tmp_path / "store")):
        assert until(attempt, 30) == b"b" * 300 + b"a" * 700
