"""An invite as a Redis user, which can do a worker's part in one run and nothing else."""

import hashlib
import re

from redis import Redis

from russet.errors import UserError
from russet.queues.keys import OPERATOR, Keys

NAME = r"[a-z0-9][a-z0-9_-]{0,23}"


def checked_name(name: str) -> str:
    if not re.fullmatch(NAME, name := name.lower()) or name == OPERATOR:
        raise UserError(
            f"An invite's name is up to 24 letters, digits, - and _, and is not {OPERATOR}. Choose another."
        )
    return name


def user_name(run: str, credential: str) -> str:
    return f"russet.{run}.{credential}"


def invited_as(client: Redis) -> tuple[str, str] | None:
    """The run and the credential, if this client holds an invite."""
    found = re.fullmatch(rf"russet\.([^.]+)\.({NAME})", client.get_connection_kwargs().get("username") or "")
    return (found[1], found[2]) if found else None


def password_hash(password: str) -> str:
    return hashlib.sha256(password.encode()).hexdigest()


def create_user(client: Redis, run: str, credential: str, hashed: str) -> None:
    keys = Keys(run)
    jobs, records, receipts = (keys.of(credential, f"{kind}:*") for kind in ("jobs", "records", "receipts"))
    # Each bracket ties commands to keys, so no command reaches a key that only another one needs.
    selectors = [
        f"(+xread +xrevrange %R~{keys.head} %R~{jobs} %R~{receipts})",
        f"(+xtrim %W~{jobs} %W~{receipts})",
        f"(+xadd +expire %W~{records} %W~{keys.heartbeats(credential)})",
        f"(+exists +get %R~{keys.alive} %R~{keys.account(credential)} %R~rq:suspended)",
    ]
    connecting = ["+ping", "+multi", "+exec", "+client|setname", "+client|info"]
    database = client.get_connection_kwargs().get("db")
    rules = ["reset", "resetchannels", "on", f"#{hashed}", *connecting, *(["+select"] if database else []), *selectors]
    client.execute_command("ACL SETUSER", user_name(run, credential), *rules)


def revoke_user(client: Redis, run: str, credential: str) -> None:
    """Close the credential's connections, and delete all that it wrote."""
    client.acl_deluser(user_name(run, credential))
    for key in client.scan_iter(Keys(run).of(credential, "*"), count=1000):
        client.unlink(key)
