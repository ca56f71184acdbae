"""Invited machines, through the real commands and the run's own listener."""

import os
import signal
import socket
import ssl
import stat

import psutil
import pytest

from russet.host.redis_server import free_port
from russet.queues.invites import pack_certificate, read_invite
from russet.remote.listening import certificate_file
from russet.weights.downloads import download
from russet.weights.stores import StoreError
from tests.russet.test_services import SCRIPT as SERVICE_MANAGER
from tests.support.relay import Relay
from tests.support.runs import BIN, FAULTY, russet


def workers_of(summary, name):
    """Return the workers that joined with the invite `name`."""
    return [worker for worker in summary.workers if worker.id.startswith(f"{name}.")]


def trained(summary, name):
    """Return how many groups from the invite `name` have been trained on."""
    return sum(worker.receipts.get("trained", 0) for worker in workers_of(summary, name))


@pytest.fixture
def lender(tmp_path):
    """Return the environment variables of a lent machine, which has its own home and cache."""
    return os.environ | {
        "RUSSET_HOME": str(tmp_path / "home"),
        "RUSSET_CACHE": str(tmp_path / "cache"),
        "RUSSET_ENGINE": "mlx",
        "RUSSET_NICE": "1",  # At the usual 10, other tests would starve it.
    }


def test_a_lender_joins_with_one_line_outlives_restarts_and_is_cut_off_when_revoked(run, lender):
    port = free_port()
    remapped = Relay(port)  # Stands for a router that forwards another port.
    flags = ("--workers", 0, "--listen", f"127.0.0.1:{port}", "--advertise", f"localhost:{remapped.port}")
    run.train(*flags, data__path=run.prompts(100), data__epochs=10_000)
    run.worker_env()
    line = run.command("invite", "Ada")
    command = [BIN / "russet", *line.split()[1:]]
    invite = read_invite(line)
    assert (line.count("\n"), command[1]) == (1, "join")
    first = run.start(command, lender)
    second = run.start(command, lender)
    joined = run.wait_for(
        lambda summary: [bool(each.receipts.get("trained")) for each in summary.workers] == [True] * 2
    )
    process = psutil.Process(first.pid)
    assert ("rq.cli" in process.cmdline(), process.nice() > 0) == (True, True)
    assert stat.S_IMODE((run.root / "home" / "invite").stat().st_mode) == 0o600
    assert len(list((run.root / "cache" / "weights").glob("*.anchor"))) >= 1
    assert "Counted: " in russet("why", env=lender).stdout
    assert "passed verification, and 0 failed" in run.command("why", "ada")

    other = pack_certificate(certificate_file(run.root, "localhost:1").read_text())
    forged = russet("join", invite.model_copy(update={"certificate": other}).token(), env=lender)
    assert (forged.returncode, "does not have the certificate" in forged.stderr) == (2, True)
    assert "can spare" in russet("join", "--memory", "0.001", env=lender).stderr
    pem = next(path for path in (run.root / "home").glob("*.pem") if pack_certificate(path.read_text()) != other)
    for path in ("/store/model/config.json", f"/store/../run.json?until=99999999999&signature={'0' * 32}"):
        with pytest.raises(StoreError, match="403"):
            download(f"https://{invite.address}{path}", run.root / "stolen", certificate=str(pem))
    with socket.create_connection(("127.0.0.1", port), timeout=30) as plain:
        plain.sendall(b"PING\r\n" * 10)
        assert b"PONG" not in plain.recv(100)
    with ssl.create_default_context(cafile=pem).wrap_socket(socket.socket(), server_hostname="localhost") as stranger:
        stranger.connect(("127.0.0.1", port))
        stranger.sendall(b"PING\r\n")
        assert stranger.recv(100).startswith(b"-NOAUTH")

    second.send_signal(signal.SIGINT)
    assert second.wait(30) == 0
    secrets = [invite.password, run.worker_env()["RQ_REDIS_URL"].split(":")[2].split("@")[0]]
    family = [process, psutil.Process(run.trainer.pid), *psutil.Process(run.trainer.pid).children()]
    assert all(secrets)
    assert any("redis" in each.name() for each in family)
    assert not [secret for secret in secrets for each in family if secret in " ".join(each.cmdline())]

    run.trainer.kill()
    run.trainer.wait()
    run.train("--workers", 0)
    run.wait_for(
        lambda summary: summary.term == 2 and summary.steps > 2 and trained(summary, "ada") > trained(joined, "ada")
    )
    run.command("revoke", "ada")
    revoked = run.summary()
    assert revoked.invites == []
    assert {each.present for each in revoked.workers} == {False}
    assert "revoked or replaced" in russet("join", env=lender).stderr
    assert first.wait(60) == 2
    assert "its invite was revoked" in run.output(first)
    spare = run.command("invite", "spare")
    for name in ("launchctl", "systemctl"):
        (run.root / name).write_text(SERVICE_MANAGER)
        (run.root / name).chmod(0o755)
    home = {"HOME": str(run.root), "XDG_CONFIG_HOME": "", "PATH": f"{run.root}:{os.environ['PATH']}"}
    commands = [("install", spare.split()[-1], "--allow", "a:b"), ("status",), ("uninstall",), ("status",)]
    assert [russet("service", *each, env=lender | home).returncode for each in commands] == [0, 0, 0, 3]
    run.command("stop")
    assert run.finish().prompts.failed == 0
    assert "spare" in (run.dir / "invites.json").read_text()
    run.command("revoke", "spare")
    assert "spare" not in (run.dir / "invites.json").read_text()
    written = [run.output(first), run.output(run.trainer), (run.dir / "report.html").read_text()]
    written += [path.read_text() for path in (*(run.dir / "logs").iterdir(), run.dir / "summary.json")]
    assert not [secret for secret in secrets for text in written if secret in text]
    remapped.close()


def test_each_kind_of_cheat_is_quarantined_within_20_groups_and_the_honest_worker_is_not(run, redis_url, lender):
    run.train("--redis", redis_url, data__path=run.prompts(100), data__epochs=10_000)
    run.worker_env()

    def start(name, **variables):
        url = read_invite(run.command("invite", name)).url(run.root)
        return run.start([BIN / "rq", "worker"], lender | FAULTY | {"RQ_REDIS_URL": url} | variables)

    honest = start("honest")
    run.wait_for(lambda summary: trained(summary, "honest"))
    # A replay fails whichever check it happens to meet first.
    causes = {"rewards": "claims 1", "logprobs": "nats a token", "model": "nats a token", "replay": ""}
    for cheat, cause in causes.items():
        worker = start(cheat, CHEAT=cheat)
        assert worker.wait(100) == 2
        assert "has quarantined this worker" in run.output(worker)
        summary = run.wait_for(
            lambda summary, cheat=cheat: any(s.name == cheat and s.quarantined for s in summary.standings)
        )
        (standing,) = (each for each in summary.standings if each.name == cheat)
        assert 0 < standing.verified + standing.failed <= 20
        assert standing.last_failure
        assert cause in standing.last_failure
        assert f"Quarantined, because {standing.last_failure}" in run.command("why", cheat)

    broken = start("broken", CHEAT="broken")
    assert broken.wait(100) == 2
    assert "nats from the reference" in run.output(broken)
    run.command("stop")
    summary = run.finish()
    assert (honest.wait(30), summary.prompts.failed, workers_of(summary, "broken")[0].groups) == (0, 0, 0)
    assert [(each.failed, each.conclusive > 20) for each in summary.standings if each.name == "honest"] == [(0, True)]


def test_cheats_whose_groups_are_all_10_steps_old_are_quarantined_and_honest_workers_pass(run, redis_url, lender):
    settings = {"train__max_staleness": 100, "train__learning_rate": 3e-4, "verify__share": 1}
    run.train("--redis", redis_url, data__path=run.prompts(100), data__epochs=10_000, **settings)
    run.worker("pacemaker", "mlx")  # The others decode only as versions arrive, so they cannot make the first step.
    kinds = {
        "honest": {},
        "unmarked": {"UNMARKED": "1"},
        "logprobs": {"CHEAT": "logprobs"},
        "model": {"CHEAT": "model"},
    }
    for name, variables in kinds.items():
        url = read_invite(run.command("invite", name)).url(run.root)
        run.start([BIN / "rq", "worker"], lender | FAULTY | {"RQ_REDIS_URL": url, "LAG": "10"} | variables)

    def decided(summary):
        return {each.name for each in summary.standings if each.quarantined or each.conclusive >= 4} >= kinds.keys()

    run.wait_for(decided)
    run.command("stop")
    standings = run.finish().standings
    cheats = [each for each in standings if each.failed]
    assert {each.name for each in cheats} == {"logprobs", "model"}
    assert all(each.quarantined and "nats a token" in each.last_failure for each in cheats)
    assert all(each.conclusive == each.verified for each in standings if each.name in kinds)
    assert not (run.dir / "undo-log").exists()


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["mlx", "torch"])
def test_the_doctor_checks_a_machine_with_no_trainer_and_cleans_up(tiny, tmp_path, redis_url, engine):
    flags = ("--model", tiny("lfm2"), "--store", tmp_path, "--redis", redis_url)
    result = russet("doctor", *flags, fresh=True, env=os.environ | {"RUSSET_ENGINE": engine})
    assert (result.returncode, result.stdout.count("ok  ")) == (0, 7), result.stderr
    assert "tokens a second" in result.stdout.splitlines()[-1]
    assert list(tmp_path.iterdir()) == []
