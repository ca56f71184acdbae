"""The lender's half of invites: joining a run, and asking what became of the work."""

import logging
import os
import sys
from pathlib import Path
from typing import NoReturn

import platformdirs
from redis import AuthenticationError, Redis

from russet.consumers.text.engines.choice import engine_name
from russet.errors import UserError, brief
from russet.files.atomic import atomic_write
from russet.queues.client_channel import ClientChannel
from russet.queues.connection import OUTAGE_ERRORS, connect
from russet.queues.invites import Invite, read_invite
from russet.queues.summary import Account

log = logging.getLogger(__name__)

NICENESS = 10


class Unreachable(UserError):
    """It may work later, with nothing changed on this machine."""


def niceness() -> int:
    if (text := os.environ.get("RUSSET_NICE", str(NICENESS))) not in map(str, range(20)):
        raise UserError(f"RUSSET_NICE={text} is not a whole number from 0 to 19. Correct it, or unset it.")
    return int(text)


def home() -> Path:
    folder = Path(os.environ.get("RUSSET_HOME") or platformdirs.user_config_path("russet"))
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write {folder}: {brief(error)}. Set RUSSET_HOME to another folder.") from error
    return folder


def find_invite(given: str | None) -> Invite:
    """The one given, from standard input for `-`, or else the last that this user joined with."""
    if given:
        return read_invite(sys.stdin.read(100_000) if given == "-" else given)
    if not (saved := home() / "invite").exists():
        raise UserError("This machine has joined no run. Paste the `russet join` line that the run's operator sent.")
    return read_invite(saved.read_text())


def remember(invite: Invite) -> None:
    with atomic_write(home() / "invite", mode=0o600) as file:
        file.write(invite.token().encode())


def knock(invite: Invite) -> Redis:
    client = connect(invite.url(home()))
    try:
        client.ping()
    except AuthenticationError:
        raise UserError("The run refuses this invite: it was revoked or replaced. Ask for a new one.") from None
    except OUTAGE_ERRORS as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise UserError(
                f"The server at {invite.address} does not have the certificate that the invite names, so nothing "
                "was sent to it. Ask the operator whether the run has moved."
            ) from error
        raise Unreachable(
            f"Cannot reach the run at {invite.address}: {brief(error)}. Check the network, and that it is still live."
        ) from error
    return client


def join(invite: Invite, memory: float | None, on_battery: bool, name: str | None, allowed: list[str]) -> NoReturn:
    """Become an `rq worker`. Its secret is in its environment, and so out of process lists."""
    engine = engine_name()
    with knock(invite) as client:
        spec = ClientChannel(client, invite.run).head().spec
    remember(invite)
    log.info("Joining run %s as %s: %s, on %s. Ctrl-C leaves.", invite.run, invite.name, spec.model, engine)
    variables = {
        "RQ_WORKER_CLASS": "russet.Worker",
        "RQ_REDIS_URL": invite.url(home()),
        "RUSSET_ON_BATTERY": "work" if on_battery else os.environ.get("RUSSET_ON_BATTERY", "pause"),
        **({"RUSSET_MEMORY": str(memory)} if memory else {}),
        **({"RUSSET_NAME": name} if name else {}),
        **({"RUSSET_ALLOW": ",".join(allowed)} if allowed else {}),
    }
    os.nice(niceness())
    sys.stdout.flush()
    os.execve(sys.executable, [sys.executable, "-P", "-m", "rq.cli", "worker", invite.run], os.environ | variables)


def account(invite: Invite) -> Account:
    with knock(invite) as client:
        return ClientChannel(client, invite.run).account(invite.name)
