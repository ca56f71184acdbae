"""Opening a run to other machines: its address, its certificate and its gate."""

import datetime
import ipaddress
import logging
import secrets
import socket
import sys
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import BaseModel

from russet.errors import UserError, brief
from russet.files.atomic import atomic_write
from russet.host.processes import Child, Supervised
from russet.http.addresses import join_address, split_address
from russet.remote.tls_proxy import ProxyConfig

log = logging.getLogger(__name__)


class Listening(BaseModel):
    """Kept in run.json, so that invites outlive restarts."""

    listen: str
    advertise: str
    secret: str
    """Signs the gate's URLs."""


def resolve_listening(listen: str | None, advertise: str | None, earlier: Listening | None) -> Listening | None:
    if not listen and not earlier:
        if advertise:
            raise UserError("--advertise says how others reach --listen. Give --listen HOST:PORT too.")
        return None
    listen = listen or (earlier.listen if earlier else "")
    host, port = split_address(listen)
    if not port:
        raise UserError("--listen needs a fixed port, since invites carry it. Give one, such as 0.0.0.0:7477.")
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise UserError(f"Cannot listen at {listen}: {brief(error)}. Choose another address.") from error
    if not advertise and earlier and earlier.listen == listen:
        advertise = earlier.advertise
    if advertise:
        advertise = join_address(*split_address(advertise))
    else:
        advertise = join_address(socket.gethostname() if host in ("0.0.0.0", "::") else host, port)
    if earlier and earlier.advertise != advertise:
        log.warning("The run's address is now %s, so earlier invites will not reach it. Make them again.", advertise)
    return Listening(listen=listen, advertise=advertise, secret=earlier.secret if earlier else secrets.token_hex(16))


def certificate_file(folder: Path, advertise: str) -> Path:
    """A self-signed certificate for the advertised host, with its key. Made once."""
    host = split_address(advertise)[0]
    path = folder / f"tls-{''.join(each if each.isalnum() else '-' for each in host)}.pem"
    if not path.exists():
        with atomic_write(path, mode=0o600) as file:
            file.write(_certify(host))
    return path


def _certify(host: str) -> bytes:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    try:
        subject: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        subject = x509.DNSName(host.encode("idna").decode())
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "russet")])
    # It can vouch for no other certificate, so a machine that trusts it trusts this run alone.
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=2))
        .not_valid_after(now + datetime.timedelta(days=3650))
        .add_extension(x509.SubjectAlternativeName([subject]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem) + secret


def start_proxy(listening: Listening, folder: Path, redis_url: str, store: Path | None) -> Supervised:
    host, port = split_address(listening.listen)
    config = ProxyConfig(
        host=host,
        port=port,
        identity=certificate_file(folder, listening.advertise),
        redis_port=urlsplit(redis_url).port or 0,
        store=store,
        secret=listening.secret,
    )
    output = folder / "logs" / "gate.log"

    def on_exit(status: int) -> bool:
        log.warning("The listener exited with status %d; see %s. Starting it again.", status, output)
        return True

    command = [sys.executable, "-P", "-m", "russet.remote.tls_proxy"]
    return Supervised(lambda: Child(command, output, stdin=config.model_dump_json()), on_exit)
