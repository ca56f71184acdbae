"""An invite: all that a machine needs to join a run, as one word to paste."""

import base64
import ssl
from pathlib import Path
from urllib.parse import quote

import xxhash

from russet.errors import UserError
from russet.files.atomic import atomic_write
from russet.queues.credentials import user_name
from russet.queues.messages import Identifier, Message

PREFIX = "russet-"
LONGEST = 20_000


class Invite(Message):
    run: Identifier
    name: Identifier
    password: Identifier
    address: str
    tls: bool
    database: int = 0
    certificate: str | None = None
    """Base64 of the one to trust beside the system's."""

    def token(self) -> str:
        return PREFIX + base64.urlsafe_b64encode(self.encode()).decode().rstrip("=")

    def url(self, folder: Path) -> str:
        """Its Redis URL, which names a copy of the certificate that this writes in `folder`."""
        url = f"redis{'s' * self.tls}://{user_name(self.run, self.name)}:{self.password}@{self.address}/{self.database}"
        if not self.certificate:
            return url
        path = folder / f"{xxhash.xxh3_64_hexdigest(self.certificate.encode())}.pem"
        with atomic_write(path) as file:
            file.write(ssl.DER_cert_to_PEM_cert(base64.b64decode(self.certificate)).encode())
        return f"{url}?ssl_check_hostname=true&ssl_ca_certs={quote(str(path.absolute()))}"


def read_invite(text: str) -> Invite:
    """From the word alone or the whole line, also if a mail program has wrapped it."""
    body = "".join(text[:LONGEST].split()).removeprefix("russetjoin").strip("'\"`")
    try:
        if not body.startswith(PREFIX):
            raise ValueError
        invite = Invite.decode(base64.urlsafe_b64decode(body.removeprefix(PREFIX) + "=="))
        base64.b64decode(invite.certificate or "", validate=True)
    except ValueError:
        raise UserError(
            f"That is not a whole invite, or it is from a later russet. Paste all of it, from `{PREFIX}` to the end."
        ) from None
    return invite


def pack_certificate(pem: str) -> str:
    first = pem[pem.index(ssl.PEM_HEADER) : pem.index(ssl.PEM_FOOTER) + len(ssl.PEM_FOOTER)]
    return base64.b64encode(ssl.PEM_cert_to_DER_cert(first)).decode()
