"""The operator's side of invites: making one, and revoking it. `russet.remote.joining` has the lender's side."""

import logging
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from russet.errors import UserError
from russet.http.addresses import join_address, split_address
from russet.producers.invitations import Invitations
from russet.queues.client_channel import ClientChannel
from russet.queues.connection import OUTAGE_ERRORS, connect
from russet.queues.credentials import lock_out, parse_invite_name, password_hash
from russet.queues.invites import Invite, pack_certificate
from russet.queues.messages import InviteChange
from russet.remote.user_code import how_to_allow
from russet.run.client import POLL_SECONDS, FolderClient, RunClient
from russet.run.reach import warn_of_local_bucket

log = logging.getLogger(__name__)

RECOVERY_SECONDS = 5.0
"""How long a trainer that a full Redis had shut out is given to show that it is alive."""


@dataclass(frozen=True)
class _PublicAddress:
    """Where other machines connect to a run, and how they secure the connection."""

    address: str
    tls: bool
    certificate: str | None


def make_invite(run: RunClient, name: str, address: str | None = None) -> Invite:
    """Have a live run create a Redis credential called `name`, and return the invite that carries its password.

    It replaces any earlier invite of that name. `address` overrides the HOST:PORT at which the invite reaches the run.
    """
    name = parse_invite_name(name)
    channel = run.channel()
    public = _public_address(run, channel)
    address = join_address(*split_address(address)) if address else public.address
    password = secrets.token_hex(16)
    lock_out(channel.client, channel.run, name)  # The invite that it replaces may have filled Redis.
    channel.change_invite(InviteChange(id=secrets.token_hex(8), name=name, hashed=password_hash(password)))
    if code := channel.head().code:
        log.warning("%s", how_to_allow(code))
    return Invite(
        run=channel.run,
        name=name,
        password=password,
        address=address,
        tls=public.tls,
        database=int(channel.client.get_connection_kwargs().get("db") or 0),
        certificate=public.certificate,
    )


def _public_address(run: RunClient, channel: ClientChannel) -> _PublicAddress:
    """Return the address of the run's TLS proxy, or else of its external Redis. Raises if it has neither."""
    head = channel.head()
    warn_of_local_bucket(head.urls.values())
    if head.gate:
        return _PublicAddress(head.gate.address, tls=True, certificate=head.gate.certificate)
    if isinstance(run, FolderClient) and run.folder.existing_run().own_redis:
        raise UserError("Other machines cannot reach this run. Stop it, and resume with --listen 0.0.0.0:7477.")
    connection = channel.client.get_connection_kwargs()
    address = join_address(connection.get("host", "localhost"), connection.get("port", 6379))
    tls = urlsplit(run.redis_url()).scheme == "rediss"
    ca_file = connection.get("ssl_ca_certs")
    certificate = pack_certificate(Path(ca_file).read_text()) if ca_file else None
    if not tls:
        log.warning("This Redis has no TLS, so the invite's password and work can be read on the way.")
    if any(url.startswith("file:") for url in head.urls.values()):
        log.warning("The run's store is a folder, so only machines that see it at the same path can join.")
    return _PublicAddress(address, tls, certificate)


def revoke_invite(run: RunClient, name: str) -> None:
    """Delete an invite's credential, which cuts off its workers. Through a run's folder, this needs no live trainer."""
    change = InviteChange(id=secrets.token_hex(8), name=parse_invite_name(name))
    if not isinstance(run, FolderClient) or run.folder.in_use():
        _revoke_through_trainer(run, change)
        return
    # With no trainer to ask, the saved list is edited here, so that a resume does not let the invite back in.
    run_file = run.folder.existing_run()
    with run.folder.locked():
        redis = None if run_file.own_redis else connect(run_file.redis_url)
        Invitations(run.folder.invites, run_file.run).apply(change, redis)
    with suppress(UserError, *OUTAGE_ERRORS):
        if redis and ClientChannel(redis, run_file.run).summary().state == "running":
            log.warning(
                "A trainer of this run is alive elsewhere, or was a moment ago, and it would let %s back in. "
                "If this folder is a copy, revoke the invite in the original too.",
                change.name,
            )


def _revoke_through_trainer(run: RunClient, change: InviteChange) -> None:
    """Lock an invite out of Redis, which it may have filled, and then have the trainer revoke it for good."""
    locked_out = False
    with suppress(*OUTAGE_ERRORS), connect(run.redis_url()) as client:
        locked_out = lock_out(client, run.summary().run, change.name)
    deadline = time.monotonic() + RECOVERY_SECONDS
    while locked_out and run.summary().state == "interrupted" and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    try:
        run.channel().change_invite(change)
    except UserError as error:
        if not locked_out:
            raise
        raise UserError(f"{error} Meanwhile {change.name} is cut off, but a resume would let it back in.") from error
