"""The alert rules and the compose project, checked by their own tools."""

import json
import os
import re
import shutil
import stat
import subprocess
from pathlib import Path

import yaml

from russet.host.programs import install
from russet.monitoring.alerts import ALERTS
from russet.monitoring.boards import DATA_SOURCE
from tests.support.prometheus import promtool
from tests.support.runs import ROOT


def test_each_alert_fires_when_it_should_and_not_otherwise():
    cases = Path(__file__).with_name("alerts.test.yaml")
    assert "SUCCESS" in promtool("test", "rules", cases)
    assert [alert.name for alert in ALERTS if alert.name not in cases.read_text()] == []


def test_prometheus_and_grafana_are_provisioned_with_the_generated_files():
    assert f"{len(ALERTS)} rules found" in promtool("check", "config", ROOT / "compose" / "prometheus.yml")
    provisioned = yaml.safe_load((ROOT / "compose" / "grafana" / "datasources" / "russet.yaml").read_text())
    assert provisioned["datasources"][0]["uid"] == DATA_SOURCE


def test_the_compose_project_is_valid_pinned_on_loopback_and_has_no_default_password(tmp_path):
    folder = shutil.copytree(ROOT / "compose", tmp_path / "compose", ignore=shutil.ignore_patterns(".env"))
    command = [install("docker-compose", "", "docker-compose"), "--profile", "*", "config", "--format", "json"]

    def config():
        return subprocess.run(command, cwd=folder, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True)

    assert "run ./make-env.sh first" in config().stderr
    subprocess.run([folder / "make-env.sh"], check=True)
    secrets = (folder / ".env").read_text()
    subprocess.run([folder / "make-env.sh"], check=True)
    assert (folder / ".env").read_text() == secrets
    assert len(set(re.findall(r"=([0-9a-f]{40})\n", secrets))) == 4
    assert stat.S_IMODE((folder / ".env").stat().st_mode) == 0o600

    result = config()
    assert result.returncode == 0, result.stderr
    services = json.loads(result.stdout)["services"]
    assert {name: each["profiles"] for name, each in services.items() if "profiles" in each} == {
        "trainer": ["trainer"],
        "worker": ["workers"],
    }
    assert {name for name, each in services.items() if "healthcheck" not in each} == {"bucket", "worker"}
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    volumes = [volume for service in services.values() for volume in service.get("volumes", ())]
    assert {Path(volume["source"]).exists() for volume in volumes if volume["type"] == "bind"} == {True}
    for service in services.values():
        assert "build" in service or re.search(r":v?\d+\.\d+", service["image"])
