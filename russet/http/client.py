"""Calling a JSON API over HTTP, from any number of threads."""

import ssl
from typing import Any

import orjson
import truststore
import urllib3

from russet.errors import UserError, brief

LARGEST_ANSWER = 64 << 20


class NoAnswer(UserError):
    """The server could not be reached, or did not send JSON."""


class JsonClient:
    def __init__(self, url: str, key: str | None, timeout: float) -> None:
        try:
            parts = urllib3.util.parse_url(url)
        except ValueError:
            parts = urllib3.util.Url()
        if parts.scheme not in ("http", "https") or not parts.host or parts.auth or parts.query:
            raise UserError("A server's URL is written http://HOST:PORT or https://HOST/PATH, with no key in it.")
        if key and not (key.isascii() and key.isprintable()):
            raise UserError("An API key is plain ASCII on one line. Correct it.")
        self._url = url.rstrip("/")
        self._pool = urllib3.PoolManager(
            maxsize=32,
            headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=urllib3.Timeout(connect=10, read=timeout),
            # Once more, since a kept connection may have been closed. A redirect would carry the key elsewhere.
            retries=urllib3.Retry(total=1, allowed_methods=None, redirect=False, respect_retry_after_header=False),
            ssl_context=truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        )

    def __str__(self) -> str:
        return self._url

    def ask(self, route: str, request: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        """POST the request, or GET with none. Returns the status, and the answer if it is a JSON object."""
        method, body = ("GET", None) if request is None else ("POST", orjson.dumps(request))
        try:
            response = self._pool.request(
                method, f"{self._url}/{route}", body=body, redirect=False, preload_content=False
            )
            if len(data := response.read(LARGEST_ANSWER + 1)) > LARGEST_ANSWER:
                response.close()
        except (urllib3.exceptions.HTTPError, OSError) as error:
            cause = brief(getattr(error, "reason", None) or error).rpartition("): ")[2]
            raise NoAnswer(f"Cannot reach {self}: {cause}.") from error
        try:
            return response.status, dict(orjson.loads(data))
        except (ValueError, TypeError):
            if response.status == 200:
                raise NoAnswer(f"{self} did not answer with JSON.") from None
            return response.status, {}


def post(url: str, body: bytes) -> None:
    """With a few tries. The URL may be a secret, and stays out of the error."""
    retries = urllib3.Retry(
        3,
        backoff_factor=0.5,
        allowed_methods=None,
        status_forcelist=(429, 500, 502, 503, 504),
        respect_retry_after_header=False,
        raise_on_status=False,
    )
    try:
        with urllib3.PoolManager(ssl_context=truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)) as pool:
            headers = {"Content-Type": "application/json"}
            status = pool.request(
                "POST", url, body=body, headers=headers, timeout=10, retries=retries, redirect=False
            ).status
    except (urllib3.exceptions.HTTPError, OSError, ValueError):
        raise NoAnswer("its server cannot be reached") from None
    if status >= 300:
        raise NoAnswer(f"its server answered {status}")
