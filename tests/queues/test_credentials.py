"""What an invite may and may not do, on Redis 7.0 and on a current one."""

from contextlib import closing

import pytest
from redis import AuthenticationError, ConnectionError
from redis.exceptions import NoPermissionError

from russet.errors import UserError
from russet.host.redis_server import RedisServer, choose_url
from russet.producers.invitations import Invitations
from russet.queues.connection import FIELD, connect
from russet.queues.credentials import parse_invite_name, password_hash
from russet.queues.invites import Invite, read_invite
from russet.queues.keys import Keys
from russet.queues.messages import Head, Heartbeat, InviteChange, Job
from russet.queues.summary import Summary
from russet.queues.trainer_channel import Outgoing, TrainerChannel
from russet.queues.worker_channel import WorkerChannel
from tests.support.messages import SPEC, record, sample

KEYS, ME = Keys("run"), "ada.mac"
FORBIDDEN = [
    f"XREAD STREAMS {Keys('other').head} 0",
    f"XADD {Keys('other').records(ME)} * a b",
    *(f"XREAD STREAMS {key} 0" for key in (KEYS.records("bob.mac"), KEYS.jobs("bob.mac"), KEYS.receipts("bob.mac"))),
    *(f"XREAD STREAMS {key} 0" for key in (KEYS.jobs("ada2.mac"), KEYS.jobs("mac"), KEYS.inbox, KEYS.records(ME))),
    *(f"XADD {key} * a b" for key in (KEYS.records("bob.mac"), KEYS.records("mac"), KEYS.heartbeats(), KEYS.inbox)),
    *(f"XADD {key} * a b" for key in (KEYS.head, KEYS.jobs(ME), KEYS.receipts(ME), "rq:job:1", "anything")),
    *(f"XTRIM {key} MAXLEN 0" for key in (KEYS.head, KEYS.jobs("bob.mac"))),
    *(f"GET {key}" for key in (KEYS.summary, KEYS.term, KEYS.account("bob"))),
    *(f"SET {key} 9" for key in (KEYS.term, KEYS.stop, KEYS.alive, KEYS.records(ME), "rq:suspended", "rq:wip:run")),
    *(f"{command} {KEYS.head}" for command in ("DEL", "UNLINK", "DUMP")),
    f"EXPIRE {KEYS.head} 0",
    *("KEYS *", "SCAN 0", "FLUSHALL", "CONFIG GET *", "ACL LIST", "ACL SETUSER x on", "EVAL return 0", "INFO"),
    *("CLIENT LIST", "CLIENT PAUSE 1", "PUBLISH a b", "SELECT 1", "SAVE"),
]


@pytest.fixture(params=["7.0", "current"], scope="module")
def server(request, redis_url, tmp_path_factory):
    if request.param == "7.0":
        yield redis_url
        return
    with closing(RedisServer(url := choose_url(None), tmp_path_factory.mktemp("redis") / "log")):
        yield url


def invited(server, folder):
    invitations = Invitations(folder / "invites.json", "run")
    invitations.apply(InviteChange(id="1", name="ada", hashed=password_hash("secret")), connect(server))
    invite = Invite(run="run", name="ada", password="secret", address=server.split("@")[1], tls=False)
    return invitations, connect(invite.url(folder))


def test_an_invite_can_do_a_workers_part_and_nothing_else(server, tmp_path):
    _, client = invited(server, tmp_path)
    run, worker = TrainerChannel(connect(server), "run", 1), WorkerChannel(client, "run", ME)
    run.claim()
    run.send(Outgoing(jobs=[(ME, Job(number=1, boot="b"))], head=Head(term=1, spec=SPEC), summary=Summary(run="run")))
    assert len(worker.receive()) == 2
    assert worker.send([record([sample()])], Heartbeat(term=1, worker=ME, boot="b", name="mac"))
    for name in ("bob.mac", "mac", "operator.mac"):
        client.xadd(KEYS.heartbeats("ada"), {FIELD: Heartbeat(term=1, worker=name, boot="b", name="").encode()})
    client.xadd(KEYS.records(ME), {FIELD: b"{}"}, id=f"{2**64 - 1}-{2**64 - 1}")
    incoming = run.receive([ME], ["ada"])
    run.delete_received()
    assert (len(incoming.records), list(incoming.heartbeats)) == (2, [ME])
    assert run.receive([ME], ["ada"]).records == []
    assert run.client.xlen(KEYS.jobs(ME)) == 0

    def refused(command):
        try:
            client.execute_command(*command.split())
        except NoPermissionError:
            return True
        return False

    assert [command for command in FORBIDDEN if not refused(command)] == []
    run.client.delete(KEYS.records(ME))


def test_a_revoked_invite_loses_its_connection_and_stays_out_after_a_restart(server, tmp_path):
    invitations, client = invited(server, tmp_path)
    connection = client.connection_pool.get_connection()
    invitations.apply(InviteChange(id="2", name="ada"), connect(server))
    with pytest.raises(ConnectionError):
        connection.read_response()
    Invitations(tmp_path / "invites.json", "run").restore(connect(server))
    with pytest.raises(AuthenticationError):
        client.ping()
    with pytest.raises(UserError, match="no invite named ada"):
        invitations.apply(InviteChange(id="3", name="ada"), connect(server))


def test_a_redis_that_allows_no_users_is_explained(server, tmp_path):
    connect(server).execute_command("ACL SETUSER", "hosted", "on", ">pass", "~*", "+@all", "-acl")
    with pytest.raises(UserError, match=r"does not let russet make users.*--listen"):
        invited(f"redis://hosted:pass@{server.split('@')[1]}", tmp_path)
    assert not (tmp_path / "invites.json").exists()


def test_an_invite_survives_mail_and_a_cut_one_is_refused():
    invite = Invite(run="run", name="ada", password="secret", address="host:1", tls=True)
    token = invite.token()
    assert read_invite(f"russet join {token[:30]}\r\n  {token[30:]}\n") == read_invite(f"'{token}'") == invite
    for broken in (token[:-9], token[9:], "", "russet-é"):
        with pytest.raises(UserError, match="not a whole invite"):
            read_invite(broken)


@pytest.mark.parametrize("name", ["operator", "a.b", "a*", "a b", "", "x" * 25, "a\n"])
def test_a_name_cannot_reach_anothers_keys(name):
    with pytest.raises(UserError):
        parse_invite_name(name)
