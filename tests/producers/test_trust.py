from dataclasses import replace

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from russet.producers.config import VerifySection
from russet.producers.dispatch.fleet import WORKERS_PER_INVITE
from russet.producers.dispatch.trust import Trust
from russet.queues.verdicts import Rejected, Verdict
from tests.support.dispatch import VirtualRun
from tests.support.messages import group, record, sample

LIE = Rejected(Verdict.BAD_REWARD, "it lied")


def by(worker, reward=1.0):
    return replace(group([sample(), sample(reward=reward)]), worker=worker)


def test_an_invites_first_groups_are_verified_then_a_share_and_any_new_reward():
    trust = Trust(VerifySection(share=0))
    assert not trust.should_audit(by("a.mac"))
    trust.invited = {"a"}
    for conclusive in [False] * 5 + [True] * 20:
        assert trust.should_audit(by("a.mac"))
        trust.note_pass(by("a.other"), conclusive)
    assert (
        trust.should_audit(by("a.mac")),
        trust.should_audit(by("a.mac", 50.0)),
        trust.should_audit(by("b.mac")),
    ) == (False, True, True)
    trust._config = VerifySection(share=0.25)
    assert 300 < sum(trust.should_audit(by("a.mac")) for _ in range(2000)) < 700
    trust.note_failure("a.mac", "it lied", [])
    assert all(trust.should_audit(by("a.mac")) for _ in range(50))


def audited(liars, names="abc"):
    run = VirtualRun(prompts=500)
    run.dispatcher.trust.invited = set(names)
    workers = [run.worker(f"{name}.mac", 1) for name in names]
    for _ in range(30):
        run.turn(trainer_waiting=True)
        for worker in workers:
            if worker.tasks:
                worker.finish()
        for _, held in list(run.ledger.auditing.values()):
            run.dispatcher.on_audit(held, LIE if held.worker[0] in liars else True, run.now)
        run.step(*workers)
    return run, [name for name, standing in run.dispatcher.trust.standings.items() if standing.quarantined]


def test_a_worker_that_keeps_failing_is_quarantined_and_told_why_at_no_cost_to_prompts():
    run, quarantined = audited(liars="b")
    assert (quarantined, run.fleet.dropped["bad_reward"], run.attempts()) == (["b"], 3, 0)
    assert (run.workers["b.mac"].told[-1], run.workers["b.mac"].tasks) == ("it lied", {})
    assert run.dispatcher.trust.common_failure is None


@pytest.mark.parametrize(("liars", "names"), [("abc", "abc"), ("ab", "abc"), ("a", "a")])
def test_when_most_fail_the_run_is_blamed_and_nobody_is_quarantined(liars, names):
    run, quarantined = audited(liars, names)
    assert (quarantined, run.dispatcher.trust.common_failure, run.ledger.counts().failed) == ([], "it lied", 0)


def test_one_invite_cannot_fill_the_fleet_or_the_window():
    run = VirtualRun(per_step=50)
    greedy = run.worker("a.greedy", 1000)
    run.turn()
    assert len(greedy.tasks) == 8
    for number in range(100):
        run.worker(f"a.{number}")
    assert len(run.fleet.workers) == WORKERS_PER_INVITE


def receive(damage):
    run = VirtualRun(prompts=1)
    worker = run.worker()
    run.turn()
    made, arrays = record([sample(), sample(reward=1.0)], next(iter(worker.tasks)))
    run.dispatcher.on_record("a", *damage(made.encode(), arrays), 0)
    return run


@pytest.mark.parametrize(
    ("verdict", "damage"),
    [
        ("too_long", lambda header, arrays: (header + b" " * 10**6, arrays)),
        ("too_long", lambda header, arrays: (header, arrays + bytes(10**7))),
        ("malformed", lambda header, arrays: (b"[" * 100_000, arrays)),
        ("malformed", lambda header, arrays: (header[:-5], arrays)),
        ("malformed", lambda header, arrays: (header, arrays[:-1])),
        ("malformed", lambda header, arrays: (header.replace(b"1.0", b"NaN"), arrays)),
        ("malformed", lambda header, arrays: (header, arrays.replace(b'"F32"', b'"BF16"'))),
    ],
)
def test_a_hostile_record_gets_a_receipt_and_reaches_no_batch(verdict, damage):
    run = receive(damage)
    assert (run.verdicts, run.ledger.buffered) == ([verdict], {})


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["length", "reward", "stop"]), inner),
    max_leaves=5,
)
FIELDS = st.sampled_from(["format", "lease", "spec", "prompt", "first_version", "samples", "failure", "detail"])


@given(
    st.dictionaries(FIELDS, VALUES, max_size=2),
    st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), max_size=3),
)
def test_any_damaged_record_is_either_sound_or_gets_one_receipt(fields, flips):
    def damage(header, arrays):
        arrays = bytearray(arrays)
        for place, value in flips:
            arrays[-1 - place % len(arrays)] = value
        return orjson.dumps(orjson.loads(header) | fields), bytes(arrays)

    run = receive(damage)
    assert len(run.verdicts) + len(run.ledger.buffered) == 1
    for _, accepted in run.ledger.buffered.values():
        assert all(0 <= each.tokens.min() <= each.tokens.max() < 13 for each in accepted.experience.samples)
        assert all(-1e4 <= value <= 1e-3 for each in accepted.experience.samples for value in each.logprobs[each.mask])


def trusted(first=3):
    """A `Trust` in which invite `a` has passed enough audits in a row to be audited no more."""
    trust = Trust(VerifySection(first=first, share=0))
    trust.invited = {"a"}
    for _ in range(first):
        trust.note_pass(by("a.mac"), conclusive=True)
    assert not trust.should_audit(by("a.mac"))
    return trust


def test_an_audit_that_could_not_be_finished_resets_the_streak_and_is_no_strike():
    run = VirtualRun()
    trust = run.dispatcher.trust = trusted()
    worker = run.worker("a.mac", 1)
    run.turn()
    trust._config = VerifySection(first=3, share=1)
    worker.finish()
    trust._config = VerifySection(first=3, share=0)
    ((_, held),) = run.ledger.auditing.values()
    run.dispatcher.on_audit(held, Rejected(Verdict.ENV_ERROR, "the grader timed out"), run.now)
    standing = trust.standings["a"]
    assert (standing.streak, standing.strikes, standing.failed, run.attempts()) == (0, 0, 0, 0)
    assert trust.should_audit(by("a.mac"))


def test_only_a_whole_new_streak_of_conclusive_passes_clears_the_strikes():
    trust = trusted()
    trust.note_failure("a.mac", "it lied", ["a.mac"])
    standing = trust.standings["a"]
    for conclusive in (True, True, False):
        trust.note_pass(by("a.mac"), conclusive)
    assert (standing.streak, standing.strikes, trust.should_audit(by("a.mac"))) == (2, 1, True)
    trust.note_pass(by("a.mac"), conclusive=True)
    assert (standing.streak, standing.strikes, trust.should_audit(by("a.mac"))) == (3, 0, False)
