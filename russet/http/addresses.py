"""HOST:PORT, as flags and URLs write it."""

from russet.errors import UserError


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (port.isascii() and port.isdigit() and int(port) < 65536) or "/" in host:
        raise UserError(f"{address} is not an address. Write it as HOST:PORT, such as 127.0.0.1:7477.")
    return host.strip("[]") or "127.0.0.1", int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
