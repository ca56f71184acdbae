"""A real S3 server, a proxy for it that is as strict as R2, and a loopback server for any HTTP handler."""

import http.client
import secrets
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import boto3
import orjson
from botocore.config import Config

from russet.host.programs import install
from russet.host.redis_server import free_port
from tests.support.runs import until

BUCKET = "russet"
CHECKSUM_HEADERS = ("x-amz-trailer", "x-amz-checksum", "x-amz-sdk-check")


@contextmanager
def seaweed(folder):
    """Run SeaweedFS on loopback, create `BUCKET`, and yield the AWS_* variables that reach it."""
    key = secrets.token_hex(8)
    secret = secrets.token_hex(16)
    identity = {"name": "test", "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    (folder / "s3.json").write_bytes(orjson.dumps({"identities": [identity]}))
    names = [f"{part}.port{grpc}" for part in ("master", "volume", "filer", "s3") for grpc in ("", ".grpc")]
    distinct = set()
    while len(distinct) < len(names):
        distinct.add(free_port())
    ports = dict(zip(names, distinct, strict=True))
    command = [
        *(install("seaweedfs", "", "weed"), "server", "-s3", f"-dir={folder}", f"-s3.config={folder / 's3.json'}"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-s3.port.iceberg=0", "-master.volumeSizeLimitMB=512", "-volume.max=50", "-volume.minFreeSpace=0"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    config = Config(retries={"total_max_attempts": 1}, read_timeout=10, request_checksum_calculation="when_required")
    client = boto3.client(
        "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id=key, aws_secret_access_key=secret, config=config
    )

    def ready():
        assert process.poll() is None, (folder / "log").read_text()
        with suppress(Exception):
            client.create_bucket(Bucket=BUCKET)
        with suppress(Exception):
            return client.put_object(Bucket=BUCKET, Key="ready", Body=b"1")

    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
    try:
        until(ready)
        yield {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret}
    finally:
        process.kill()
        process.wait()


@contextmanager
def serving(handler):
    """Serve a `BaseHTTPRequestHandler` class on loopback from background threads, and yield the server's URL."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    handler.log_message = lambda *_: None
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


def strict_front(endpoint, events):
    """Return a handler class that proxies to the S3 server at `endpoint`, under R2's stricter rules.

    It rejects checksum headers and multipart uploads with unequal parts, and answers its first two writes with 429.
    Each refusal and each completed multipart upload appends its name to `events`.
    """
    parts = {}

    class Front(BaseHTTPRequestHandler):
        """Refuses a request as R2 would, or else forwards it."""

        protocol_version = "HTTP/1.1"

        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            query = parse_qs(urlsplit(self.path).query)
            if any(name.lower().startswith(CHECKSUM_HEADERS) for name in self.headers):
                return self.answer(501, "checksum")
            if self.command == "PUT" and events.count("throttled") < 2:
                return self.answer(429, "throttled")
            if "partNumber" in query:
                parts[int(query["partNumber"][0])] = len(body)
            elif "uploadId" in query and self.command == "POST":
                sizes = [size for _, size in sorted(parts.items())][:-1]
                if len(set(sizes)) != 1 or sizes[0] < 5 << 20:
                    return self.answer(400, "unequal")
                events.append("completed")
            upstream = http.client.HTTPConnection(urlsplit(endpoint).netloc, timeout=30)
            upstream.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            response = upstream.getresponse()
            self.answer(response.status, None, response.read(), response.getheader("ETag"))
            return upstream.close()

        def answer(self, status, event, body=b"", etag=None):
            if event:
                events.append(event)
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            if etag:
                self.send_header("ETag", etag)
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_PUT = do_POST = do_DELETE = forward

    return Front
