"""A run's invites. Redis forgets its users when it restarts, so they are kept here, by their passwords' hashes."""

from pathlib import Path

from pydantic import Field
from redis import Redis, ResponseError

from russet.errors import UserError, brief
from russet.files.atomic import atomic_write
from russet.queues.credentials import create_user, revoke_user
from russet.queues.messages import InviteChange, Message, Unreadable


class _Saved(Message):
    hashes: dict[str, str] = Field(default_factory=dict)


class Invitations:
    def __init__(self, path: Path, run: str) -> None:
        self._path, self._run = path, run
        try:
            self.hashes = _Saved.decode(path.read_bytes()).hashes if path.exists() else {}
        except Unreadable as error:
            raise UserError(f"{path}: {error}. Restore it, or delete it and invite everybody again.") from error

    def restore(self, client: Redis) -> None:
        for name, hashed in self.hashes.items():
            create_user(client, self._run, name, hashed)

    def apply(self, order: InviteChange, client: Redis | None) -> None:
        """An invite under a name that has one replaces it. With no client, Redis is known to be gone."""
        if not order.hashed and order.name not in self.hashes:
            raise UserError(f"The run has no invite named {order.name}. It has: {', '.join(self.hashes) or 'none'}.")
        if order.hashed and self.hashes.get(order.name) == order.hashed:
            return
        hashes = {name: hashed for name, hashed in self.hashes.items() if name != order.name}
        try:
            if client and order.name in self.hashes:
                revoke_user(client, self._run, order.name)
            if client and order.hashed:
                create_user(client, self._run, order.name, order.hashed)
        except ResponseError as error:
            raise UserError(
                f"This Redis does not let russet make users ({brief(error)}). Without them, a worker needs "
                "worker.env, whose password can do anything to the run and cannot be revoked. Give that only to "
                "machines that you trust, or train with --listen in place of --redis."
            ) from error
        hashes |= {order.name: order.hashed} if order.hashed else {}
        try:
            with atomic_write(self._path, mode=0o600) as file:
                file.write(_Saved(hashes=hashes).encode())
        except OSError as error:
            raise UserError(f"Cannot write {self._path}: {brief(error)}. Free some space, and try again.") from error
        self.hashes = hashes
