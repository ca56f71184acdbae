"""The one port that `--listen` opens: TLS, then either the run's Redis or a signed read of its folder store.

It is a process of its own, so that strangers' traffic takes no time from the trainer.
"""

import asyncio
import hmac
import re
import ssl
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from pydantic import BaseModel

LIFETIME = 24 * 3600
GREETING_TIMEOUT = 20
BLOCK = 1 << 18
_REQUEST = re.compile(rb"/store/([^?\s]+)\?until=(\d{1,12})&signature=(\w+) HTTP/1\.[01]\r\n")
_RANGE = re.compile(rb"\r\nrange: bytes=(\d{1,18})-\r\n", re.IGNORECASE)


class ProxyConfig(BaseModel):
    host: str
    port: int
    identity: Path
    """The certificate and its key."""
    redis_port: int
    store: Path | None
    secret: str


def _signature(secret: str, key: str, until: int) -> str:
    return hmac.new(secret.encode(), f"{until} {key}".encode(), "sha256").hexdigest()[:32]


def signed_path(secret: str, key: str) -> str:
    until = int(time.time()) + LIFETIME
    return f"/store/{quote(key)}?until={until}&signature={_signature(secret, key, until)}"


async def _copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await source.read(BLOCK):
            sink.write(data)
            await sink.drain()
    sink.close()


async def _serve_object(config: ProxyConfig, request: bytes, writer: asyncio.StreamWriter) -> None:
    def begin(status: str, length: int = 0) -> None:
        writer.write(f"HTTP/1.1 {status}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n".encode())

    if not (asked := _REQUEST.match(request)) or not config.store:
        return begin("403 Forbidden")
    key, until = unquote(asked[1].decode(errors="replace")), int(asked[2])
    if until < time.time() or not hmac.compare_digest(asked[3], _signature(config.secret, key, until).encode()):
        return begin("403 Forbidden")
    try:
        file = (config.store / key).open("rb")
    except FileNotFoundError:
        return begin("404 Not Found")
    with file:
        size, wanted = file.seek(0, 2), _RANGE.search(request)
        start = file.seek(min(size, int(wanted[1])) if wanted else 0)
        begin("206 Partial Content" if wanted else "200 OK", size - start)
        while block := file.read(BLOCK):
            writer.write(block)
            await writer.drain()
            await asyncio.sleep(0)  # A fast download must not hold up heartbeats.
    return None


async def _serve(config: ProxyConfig) -> None:
    async def welcome(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError, asyncio.LimitOverrunError):
            async with asyncio.timeout(GREETING_TIMEOUT):
                opening = await reader.readexactly(4)
                request = await reader.readuntil(b"\r\n\r\n") if opening == b"GET " else None
            if request:
                await _serve_object(config, request, writer)
            else:
                answers, redis = await asyncio.open_connection("127.0.0.1", config.redis_port)
                redis.write(opening)
                await asyncio.gather(_copy(reader, redis), _copy(answers, writer))
        writer.close()

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(config.identity)
    server = await asyncio.start_server(
        welcome, config.host, config.port, ssl=context, ssl_handshake_timeout=GREETING_TIMEOUT, backlog=1024
    )
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(ProxyConfig.model_validate_json(sys.stdin.read())))
