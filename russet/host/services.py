"""`russet join` as a service of this user's: a launchd agent on macOS, and a systemd unit elsewhere."""

import os
import plistlib
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from russet.errors import UserError, brief

RETRY_SECONDS = 60


def _run(*command: str, check: bool = True) -> subprocess.CompletedProcess[str]:
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"Cannot run {command[0]}: {brief(error)}. Run `russet join` in a terminal instead.") from error
    if check and result.returncode:
        raise UserError(
            f"`{' '.join(command)}` failed: {result.stderr.strip()}. Run `russet join` in a terminal instead."
        )
    return result


class Launchd:
    LABEL = "russet.worker"

    def __init__(self) -> None:
        self.path = Path.home() / "Library" / "LaunchAgents" / f"{self.LABEL}.plist"
        self.log = str(Path.home() / "Library" / "Logs" / "russet.log")
        self._domain = f"gui/{os.getuid()}"

    def definition(self, command: Sequence[str], variables: Mapping[str, str]) -> bytes:
        return plistlib.dumps(
            {
                "Label": self.LABEL,
                "ProgramArguments": list(command),
                "EnvironmentVariables": dict(variables),
                "RunAtLoad": True,
                "KeepAlive": {"SuccessfulExit": False},
                "ThrottleInterval": RETRY_SECONDS,
                "LowPriorityIO": True,
                "StandardOutPath": self.log,
                "StandardErrorPath": self.log,
            }
        )

    def start(self) -> None:
        _run("launchctl", "bootstrap", self._domain, str(self.path))

    def stop(self) -> None:
        _run("launchctl", "bootout", f"{self._domain}/{self.LABEL}", check=False)

    def running(self) -> bool:
        return "state = running" in _run("launchctl", "print", f"{self._domain}/{self.LABEL}", check=False).stdout


class Systemd:
    UNIT = "russet-worker.service"

    def __init__(self) -> None:
        self.path = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "systemd" / "user" / self.UNIT
        self.log = f"journalctl --user -u {self.UNIT}"

    def definition(self, command: Sequence[str], variables: Mapping[str, str]) -> bytes:
        lines = [
            *("[Unit]", "Description=russet worker", "", "[Service]"),
            f"ExecStart={' '.join(_quoted(word).replace('$', '$$') for word in command)}",
            *(f"Environment={_quoted(f'{name}={value}')}" for name, value in variables.items()),
            *("Restart=on-failure", "RestartPreventExitStatus=2", f"RestartSec={RETRY_SECONDS}"),
            *("", "[Install]", "WantedBy=default.target", ""),
        ]
        return "\n".join(lines).encode()

    def start(self) -> None:
        _run("systemctl", "--user", "daemon-reload")
        _run("systemctl", "--user", "enable", "--now", self.UNIT)

    def stop(self) -> None:
        _run("systemctl", "--user", "disable", "--now", self.UNIT, check=False)

    def running(self) -> bool:
        return _run("systemctl", "--user", "is-active", self.UNIT, check=False).returncode == 0


def _quoted(word: str) -> str:
    for plain, escaped in (("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("\r", "\\r"), ("%", "%%")):
        word = word.replace(plain, escaped)
    return f'"{word}"'


def for_this_system() -> Launchd | Systemd:
    return Launchd() if sys.platform == "darwin" else Systemd()


def install(service: Launchd | Systemd, flags: Sequence[str]) -> None:
    """The service joins with the saved invite, so its definition holds no secret."""
    kept = (
        "RUSSET_ENGINE",
        "RUSSET_DEVICE",
        "RUSSET_GROUPS",
        "RUSSET_HOME",
        "RUSSET_CACHE",
        "RUSSET_CACHE_GB",
        "RUSSET_ALLOW",
        "RUSSET_ENV_PATH",
        "RUSSET_INDEX",
    )
    variables = {name: os.environ[name] for name in kept if name in os.environ}
    service.stop()
    try:
        service.path.parent.mkdir(parents=True, exist_ok=True)
        service.path.write_bytes(service.definition([sys.executable, "-P", "-m", "russet", "join", *flags], variables))
    except OSError as error:
        raise UserError(f"Cannot write {service.path}: {brief(error)}. Check its permissions.") from error
    try:
        service.start()
    except UserError:
        service.path.unlink()
        raise


def uninstall(service: Launchd | Systemd) -> bool:
    """Returns whether there was one."""
    if not service.path.exists():
        return False
    service.stop()
    service.path.unlink()
    return True
