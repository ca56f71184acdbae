"""Every HTTP request that russet makes itself: JSON calls, webhooks and downloads.

All but those to loopback follow HTTP_PROXY, HTTPS_PROXY and NO_PROXY. They trust either the system's certificate store
or one pinned certificate. requests is slow to import, so a module that every command loads imports this one only where
it is used.
"""

import functools
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import IncompleteRead
from typing import Any

import orjson
import requests
import truststore
import urllib3
from urllib3 import Retry

from russet.errors import UserError, brief
from russet.http.addresses import is_loopback

MAX_RESPONSE_BYTES = 64 << 20
CONNECT_TIMEOUT = 10
WEBHOOK_TIMEOUT = 10
DOWNLOAD_TIMEOUT = 30
LONGEST_RETRY_AFTER = 120
_JSON_HEADERS = {"Content-Type": "application/json", "User-Agent": "russet"}


class _Retry(Retry):
    """Waits for as long as a busy server asks, up to LONGEST_RETRY_AFTER seconds. Otherwise it backs off as usual."""

    def get_retry_after(self, response: urllib3.BaseHTTPResponse) -> float | None:
        """Return the seconds that a response asks for, up to the longest, or None if it names no wait."""
        try:
            if milliseconds := response.headers.get("Retry-After-Ms"):  # OpenAI's and Azure's.
                seconds = float(milliseconds) / 1000
            else:
                text = response.headers.get("Retry-After", "").strip()
                seconds = float(text) if text.replace(".", "", 1).isdecimal() else self.parse_retry_after(text)
        except (ValueError, urllib3.exceptions.InvalidHeader):
            return None
        return min(seconds, LONGEST_RETRY_AFTER) if seconds >= 0 else None


RETRY_ONCE = _Retry(total=1, allowed_methods=None, respect_retry_after_header=False, raise_on_status=False)
"""Sends a request again if its connection fails, since the server may have closed one that was kept alive."""
_RETRY_BUSY = RETRY_ONCE.new(status_forcelist=(429, 500, 502, 503, 504), respect_retry_after_header=True)
RETRY_WHILE_BUSY = _RETRY_BUSY.new(total=5, connect=1, read=1, other=1, status=4, backoff_factor=1.5)
"""Also makes up to five tries, while the server is overloaded or rate-limiting: over 20 seconds, or as it asks."""
_RETRY_WEBHOOK = _RETRY_BUSY.new(total=3, backoff_factor=0.5)


class RequestFailed(UserError):
    """A request got no usable response. The message has no key, URL path or signature beyond a server's base URL."""


@functools.cache
def _tls_context(certificate: str | None) -> ssl.SSLContext:
    """Return a context that trusts only the certificate in the given file, or the system's store if there is none."""
    if not certificate:
        return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # python.org's builds for macOS ship no certificates.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(certificate)
    return context


class _Adapter(requests.adapters.HTTPAdapter):
    """A thread-safe connection pool that verifies servers with `_tls_context` in place of certifi's authorities."""

    def __init__(self, retry: Retry, certificate: str | None) -> None:
        super().__init__(pool_maxsize=32, max_retries=retry)
        self._certificate = certificate

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
        """Make requests open its connections with this adapter's TLS context."""
        host, _ = super().build_connection_pool_key_attributes(request, verify, cert)
        return host, {"ssl_context": _tls_context(self._certificate)}

    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        """Do nothing. The base class would add certifi's authorities to the context, even to a pinned one."""


class _Session(requests.Session):
    """Sends requests with one retry policy and one source of trust. Any number of threads may share it."""

    def __init__(self, retry: Retry, certificate: str | None = None, follow_redirects: bool = False) -> None:
        super().__init__()
        self._follow_redirects = follow_redirects
        for scheme in ("http://", "https://"):
            self.mount(scheme, _Adapter(retry, certificate))

    def get_redirect_target(self, resp: requests.Response) -> str | None:
        """Return the URL to go to next, if any. `allow_redirects=False` would read a redirect's body without limit."""
        return super().get_redirect_target(resp) if self._follow_redirects else None

    @contextmanager
    def open(
        self, url: str, headers: dict[str, str], body: bytes | None, timeout: float | tuple[float, float]
    ) -> Iterator[urllib3.HTTPResponse]:
        """POST `body`, or GET if it is None, and yield the unread response. A network error raises RequestFailed."""
        try:
            # Not `self.request`, which would add cookies, ask for gzip, and replace the key with a login from ~/.netrc.
            request = requests.Request("GET" if body is None else "POST", url, headers, data=body).prepare()
            # A proxy would take a loopback address for its own.
            proxies = {} if is_loopback(url) else requests.utils.resolve_proxies(request, {})
            with self.send(request, stream=True, timeout=timeout, proxies=proxies) as response:
                yield response.raw
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise RequestFailed(_describe(error)) from None


def _describe(error: BaseException) -> str:
    """Word a network error by its root cause. The errors that wrap it quote the URL, which may hold a secret."""
    if isinstance(error, requests.exceptions.InvalidURL | requests.exceptions.MissingSchema):
        return "its URL, or its proxy's, is not valid"
    where = " (at the proxy; NO_PROXY lists hosts to reach directly)"
    suffix = where if isinstance(error, requests.exceptions.ProxyError) else ""
    while not (isinstance(error, OSError) and error.errno) and (cause := error.__cause__ or error.__context__):
        error = cause
    return ("the connection closed early" if isinstance(error, IncompleteRead) else brief(error)) + suffix


class JsonClient:
    """Calls the JSON API at one base URL, with an optional bearer key. It owns a connection pool, and is thread-safe.

    It follows no redirect, since that would carry the key elsewhere.
    """

    def __init__(self, url: str, key: str | None, timeout: float, retry: Retry = RETRY_ONCE) -> None:
        try:
            parts = urllib3.util.parse_url(url)
        except ValueError:
            parts = urllib3.util.Url()
        if parts.scheme not in ("http", "https") or not parts.host or parts.auth or parts.query:
            raise UserError("A server's URL is written http://HOST:PORT or https://HOST/PATH, with no key in it.")
        if key and not (key.isascii() and key.isprintable()):
            raise UserError("An API key is plain ASCII on one line. Correct it.")
        self._url = url.rstrip("/")
        self._headers = _JSON_HEADERS | ({"Authorization": f"Bearer {key}"} if key else {})
        self._timeout = (CONNECT_TIMEOUT, timeout)
        self._session = _Session(retry)

    def __str__(self) -> str:
        return self._url

    def call(self, route: str, request: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        """POST `request` to a route, or GET the route if it is None. Return the status and the response's JSON object.

        An error status that comes without JSON gives an empty object. Any other failure raises RequestFailed.
        """
        body = None if request is None else orjson.dumps(request)
        try:
            with self._session.open(f"{self._url}/{route}", self._headers, body, self._timeout) as response:
                data = response.read(MAX_RESPONSE_BYTES + 1, decode_content=True)
        except RequestFailed as error:
            raise RequestFailed(f"Cannot reach {self}: {error}.") from None
        try:
            return response.status, dict(orjson.loads(data))
        except (ValueError, TypeError):
            if response.status == 200:
                raise RequestFailed(f"{self} did not answer with JSON.") from None
            return response.status, {}


def post_webhook(url: str, body: bytes) -> None:
    """POST a JSON body, with a few retries, or raise RequestFailed. The URL may be a secret, so errors leave it out."""
    try:
        with _Session(_RETRY_WEBHOOK) as session, session.open(url, _JSON_HEADERS, body, WEBHOOK_TIMEOUT) as response:
            status = response.status
    except (RequestFailed, ValueError):
        raise RequestFailed("its server cannot be reached") from None
    if status >= 300:
        raise RequestFailed(f"its server answered {status}")


@contextmanager
def open_download(url: str, offset: int, certificate: str | None) -> Iterator[urllib3.HTTPResponse]:
    """GET a URL from byte `offset` on, and yield the unread response. Its status is 206 if the server skipped ahead.

    It makes one try, and raises RequestFailed if the connection fails or is cut.
    """
    headers = {"Range": f"bytes={offset}-"} if offset else {}
    with (
        _Session(RETRY_ONCE.new(total=0), certificate, follow_redirects=True) as session,
        session.open(url, headers, None, DOWNLOAD_TIMEOUT) as response,
    ):
        yield response
