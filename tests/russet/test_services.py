"""Service definitions, with stand-ins for launchctl and systemctl."""

import os
import plistlib
import sys

import pytest

from russet.errors import UserError
from russet.host import services

SCRIPT = """#!/bin/sh
echo "$@" >> "$HOME/calls"
[ -e "$HOME/broken" ] && { echo "no session" >&2; exit 1; }
case "$*" in
  *bootstrap*|*" enable "*) touch "$HOME/on" ;;
  *bootout*|*disable*) rm -f "$HOME/on" ;;
  print*|*is-active*) [ -e "$HOME/on" ] && echo "state = running" ;;
esac
"""


@pytest.fixture(params=[services.Launchd, services.Systemd])
def service(request, tmp_path, monkeypatch):
    """Return each kind of service in a temporary home, with scripts in place of the service managers."""
    for name in ("launchctl", "systemctl"):
        (tmp_path / name).write_text(SCRIPT)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RUSSET_REDIS_URL", "redis://:hunter2@host")
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return request.param()


def test_a_service_installs_twice_runs_and_goes_without_trace(service):
    for _ in range(2):
        services.install(service, ['--name=a"b $HOME 100%\nUser=root'])
    assert services.state_of(service) == "running"
    written = service.path.read_bytes()
    assert b"hunter2" not in written
    if isinstance(service, services.Launchd):
        expected = [sys.executable, "-P", "-m", "russet", "join", '--name=a"b $HOME 100%\nUser=root']
        assert plistlib.loads(written)["ProgramArguments"] == expected
    else:
        assert b'"join" "--name=a\\"b $$HOME 100%%\\nUser=root"\n' in written
    assert services.uninstall(service)
    assert not services.uninstall(service)
    assert not service.running()
    assert services.state_of(service) == "absent"


def test_an_installed_service_that_has_stopped_says_so(service):
    services.install(service, [])
    service.stop()
    assert services.state_of(service) == "stopped"


def test_a_service_that_cannot_start_is_explained_and_not_left_behind(service, tmp_path):
    (tmp_path / "broken").touch()
    with pytest.raises(UserError, match="no session"):
        services.install(service, [])
    assert not service.path.exists()
