"""JSON calls, webhooks and downloads, against real servers on loopback."""

import gzip
import os
import socket
import ssl
import subprocess
import sys
import threading
import traceback
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from russet.host.redis_server import free_port
from russet.http import client
from russet.http.client import RETRY_WHILE_BUSY, JsonClient, RequestFailed, post_webhook
from russet.remote.listening import certificate_file
from russet.weights.downloads import Missing, download
from russet.weights.stores import StoreError


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@contextmanager
def scripted(*responses, identity=None):
    """Serve each (status, headers, body) in turn, and the last for ever. Yield the URL and the requests received."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def respond(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = responses[min(len(received), len(responses) - 1)]
            received.append({"path": self.path, "port": self.client_address[1], **self.headers})
            self.close_connection = status is None or "Content-Length" in headers
            if status:
                self.send_response(status)
                for name, value in ({"Content-Length": len(body)} | headers).items():
                    self.send_header(name, value)
                self.end_headers()
                with suppress(ConnectionError):
                    self.wfile.write(body)

        do_GET = do_POST = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if identity:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(identity)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"{'https' if identity else 'http'}://127.0.0.1:{server.server_port}", received
        finally:
            server.shutdown()


OK = (200, {}, b'{"a": 1}')
HANG_UP = (None, {}, b"")


def test_calls_share_a_connection_and_one_that_is_dropped_is_tried_once_more():
    with scripted(OK, OK, HANG_UP, OK, HANG_UP) as (url, received):
        api = JsonClient(url, None, 30)
        assert [api.call("x", {}) for _ in range(3)] == [(200, {"a": 1})] * 3
        assert received[0]["port"] == received[1]["port"]
        with pytest.raises(RequestFailed, match="Cannot reach"):
            api.call("x", {})
    assert len(received) == 6


def test_a_busy_server_is_tried_five_times_only_by_a_client_that_asks_for_it(monkeypatch):
    waits = []
    monkeypatch.setattr("urllib3.util.retry.time", SimpleNamespace(sleep=waits.append))
    with scripted((429, {"Retry-After": 9999}, b"")) as (url, received):
        assert (JsonClient(url, None, 30).call("x", {}), len(received)) == ((429, {}), 1)
        patient = JsonClient(url, None, 30, RETRY_WHILE_BUSY.new(backoff_factor=0))
        assert (patient.call("x", {}), len(received)) == ((429, {}), 6)
    assert waits == [120] * 4


def test_a_redirect_is_followed_by_a_download_but_never_with_a_key_or_a_notice(tmp_path):
    with scripted(OK) as (elsewhere, received), scripted((307, {"Location": elsewhere}, b"")) as (url, _):
        assert JsonClient(url, "key", 30).call("x", {}) == (307, {})
        with pytest.raises(RequestFailed, match="307"):
            post_webhook(url, b"{}")
        assert received == []
        download(url, tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == OK[2]


def test_a_netrc_login_replaces_no_key_and_spoils_no_signed_url(tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login ada password made-up\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with scripted(OK) as (url, received):
        JsonClient(url, "key", 30).call("x")
        download(f"{url}/a%20b?signature=x%2Fy%2B", tmp_path / "file")
    assert [request.get("Authorization") for request in received] == ["Bearer key", None]
    assert (received[1]["path"], received[1]["Accept-Encoding"]) == ("/a%20b?signature=x%2Fy%2B", "identity")


@pytest.mark.parametrize("compressed", [False, True])
def test_an_oversized_response_is_refused(monkeypatch, compressed):
    body = b'{"a": "%s"}' % (b"x" * 10**5)
    response = (200, {"Content-Encoding": "gzip"}, gzip.compress(body)) if compressed else (200, {}, body)
    with scripted(response) as (url, _):
        api = JsonClient(url, None, 30)
        assert len(api.call("x")[1]["a"]) == 10**5
        monkeypatch.setattr(client, "MAX_RESPONSE_BYTES", 1000)
        with pytest.raises(RequestFailed, match="did not answer with JSON"):
            api.call("x")


@pytest.fixture
def remote_host(monkeypatch):
    """Return a host name that does not look like this machine's. Every name then resolves to loopback."""
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **options: resolve("127.0.0.1", *rest, **options))
    return "server.test"


def send_one_of_each(url, folder):
    JsonClient(url, None, 30).call("call")
    post_webhook(f"{url}/hook", b"{}")
    download(f"{url}/object", folder / "file")


def test_every_kind_of_request_uses_the_proxy_unless_no_proxy_names_its_host(tmp_path, monkeypatch, remote_host):
    with scripted(OK) as (proxy, proxied), scripted(OK) as (url, direct):
        url = url.replace("127.0.0.1", remote_host)
        monkeypatch.setenv("HTTP_PROXY", proxy)
        send_one_of_each(url, tmp_path)
        monkeypatch.setenv("NO_PROXY", remote_host)
        send_one_of_each(url, tmp_path)
    assert [request["path"] for request in proxied] == [f"{url}/call", f"{url}/hook", f"{url}/object"]
    assert [request["path"] for request in direct] == ["/call", "/hook", "/object"]


@pytest.mark.parametrize("host", ["127.0.0.1", "LocalHost"])
def test_a_request_to_this_machine_never_uses_the_proxy(tmp_path, monkeypatch, host):
    with scripted(OK) as (proxy, proxied), scripted(OK) as (url, direct):
        monkeypatch.setenv("HTTP_PROXY", proxy)
        send_one_of_each(url.replace("127.0.0.1", host), tmp_path)
    assert proxied == []
    assert [request["path"] for request in direct] == ["/call", "/hook", "/object"]


def test_a_proxy_that_is_down_is_named_without_its_password(monkeypatch, remote_host):
    monkeypatch.setenv("HTTP_PROXY", f"http://ada:hunter2@127.0.0.1:{free_port()}")
    with pytest.raises(RequestFailed, match=r"Connection refused .*NO_PROXY") as raised:
        JsonClient(f"http://{remote_host}:{free_port()}", None, 30).call("x")
    assert "hunter2" not in str(raised.value)


def test_a_failed_download_gives_its_cause_and_not_its_signature(tmp_path):
    query = "?signature=hunter2"
    with scripted((403, {}, b""), HANG_UP, (200, {"Content-Length": 9}, b"cut"), (404, {}, b"")) as (url, _):
        for base, kind, cause in [
            (url, StoreError, "403"),
            (url, StoreError, "closed connection"),
            (url, StoreError, "closed early"),
            (url, Missing, "is missing"),
            (f"http://127.0.0.1:{free_port()}", StoreError, "Connection refused"),
            ("http://127.0.0.1:port", StoreError, "not valid"),
            ("ftp://127.0.0.1", StoreError, "only https"),
        ]:
            with pytest.raises(kind, match=cause) as raised:
                download(f"{base}/object{query}", tmp_path / "file")
            assert "hunter2" not in "".join(traceback.format_exception(raised.value))


def test_a_cut_download_resumes_or_starts_again_if_the_server_ignores_the_range(tmp_path):
    path = tmp_path / "file"
    with scripted((200, {"Content-Length": 6}, b"abc"), (206, {}, b"def"), (200, {}, b"whole")) as (url, received):
        with pytest.raises(StoreError):
            download(url, path, resume=True)
        download(url, path, resume=True)
        assert path.read_bytes() == b"abcdef"
        download(url, path, resume=True)
    assert path.read_bytes() == b"whole"
    assert [request.get("Range") for request in received] == [None, "bytes=3-", "bytes=6-"]


def test_a_file_url_is_copied_whatever_its_name(tmp_path):
    source = tmp_path / "a b%20é?#"
    with pytest.raises(Missing):
        download(source.as_uri(), tmp_path / "copy")
    source.write_bytes(b"data")
    download(source.as_uri(), tmp_path / "copy", resume=True)
    assert (tmp_path / "copy").read_bytes() == b"data"


def test_a_pinned_certificate_is_the_only_one_trusted(tmp_path, monkeypatch):
    for name in ("ours", "other"):
        (tmp_path / name).mkdir()
    ours, other = (str(certificate_file(tmp_path / name, "127.0.0.1:1")) for name in ("ours", "other"))
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", ours)
    with scripted(OK, identity=ours) as (url, received):
        download(url, tmp_path / "file", certificate=ours)
        for certificate in (other, None):
            with pytest.raises(StoreError, match="certificate"):
                download(url, tmp_path / "file", certificate=certificate)
    assert len(received) == 1
    assert client._tls_context(ours).cert_store_stats()["x509"] == 1


def test_commands_and_workers_start_without_importing_an_http_library():
    code = "import sys, russet.cli, russet.consumers.worker; print({'aiohttp', 'requests'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
