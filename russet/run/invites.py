"""The operator's half of invites: making one, and revoking it."""

import logging
import secrets
from pathlib import Path
from urllib.parse import urlsplit

from russet.errors import UserError
from russet.http.addresses import join_address, split_address
from russet.producers.invitations import Invitations
from russet.queues.connection import connect
from russet.queues.credentials import checked_name, password_hash
from russet.queues.invites import Invite, pack_certificate
from russet.queues.messages import InviteChange
from russet.run.client import FolderClient, RunClient

log = logging.getLogger(__name__)


def make_invite(access: RunClient, name: str, address: str | None) -> Invite:
    name, port, password = checked_name(name), access.port(), secrets.token_hex(16)
    head, settings = port.head(), port.client.get_connection_kwargs()
    certificate: str | None
    if head.gate:
        where, tls, certificate = head.gate.address, True, head.gate.certificate
    elif isinstance(access, FolderClient) and access.folder.existing_run().own_redis:
        raise UserError("Other machines cannot reach this run. Stop it, and resume with --listen 0.0.0.0:7477.")
    else:
        where = join_address(settings.get("host", "localhost"), settings.get("port", 6379))
        tls, authority = urlsplit(access.redis_url()).scheme == "rediss", settings.get("ssl_ca_certs")
        certificate = pack_certificate(Path(authority).read_text()) if authority else None
        if not tls:
            log.warning("This Redis has no TLS, so the invite's password and work can be read on the way.")
        if any(url.startswith("file:") for url in head.urls.values()):
            log.warning("The run's store is a folder, so only machines that see it at the same path can join.")
    where = join_address(*split_address(address)) if address else where
    port.order(InviteChange(id=secrets.token_hex(8), name=name, hashed=password_hash(password)))
    database = int(settings.get("db") or 0)
    return Invite(
        run=port.run, name=name, password=password, address=where, tls=tls, database=database, certificate=certificate
    )


def revoke(access: RunClient, name: str) -> None:
    order = InviteChange(id=secrets.token_hex(8), name=checked_name(name))
    if not isinstance(access, FolderClient) or access.folder.in_use():
        return access.port().order(order)
    # With no trainer, its list is changed here, so that a resume does not let the invite back in.
    folder, run_file = access.folder, access.folder.existing_run()
    with folder.held():
        client = None if run_file.own_redis else connect(run_file.redis_url)
        return Invitations(folder.invites, run_file.run).obey(order, client)
