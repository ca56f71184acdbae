"""Specs can grow: a new key costs an older worker nothing until a run uses it, and then the worker is told."""

from enum import StrEnum

import pytest

from russet.environments.config import EnvSection
from russet.queues.compatibility import without_unused_features
from russet.queues.messages import Head, Receipt
from russet.queues.text import TextSpec
from tests.support.dispatch import VirtualRun
from tests.support.messages import SPEC


class NewerSpec(TextSpec):
    stop_strings: tuple[str, ...] = ()


class NewerEnv(EnvSection):
    system_prompt: str = ""


def newer(system_prompt="", **fields):
    env = NewerEnv(name="quickstart", system_prompt=system_prompt)
    sent = without_unused_features(env, env.model_dump(include={"name", "system_prompt"}), "env.")
    return NewerSpec(**SPEC.model_dump() | {"env": sent} | fields)


def test_new_keys_at_their_defaults_change_no_byte_of_the_spec():
    assert newer().encode() == SPEC.encode()
    assert b"workload" not in SPEC.encode()
    assert newer().features == set()


def test_new_keys_in_use_are_features_and_survive_the_head():
    spec = newer("Be brief.", stop_strings=("END",))
    read = Head.decode(Head(term=1, spec=spec).encode()).spec
    assert read.features == spec.features == {"stop_strings", "env.system_prompt"}
    assert read.digest == spec.digest != SPEC.digest


@pytest.mark.parametrize("term", [1, 0], ids=["it read the head", "it could not"])
def test_a_worker_that_lacks_a_feature_gets_no_work_and_is_named_once(term):
    run = VirtualRun(spec=newer("Be brief.", stop_strings=("END",)))
    old, new = run.worker("old"), run.worker("new", features=["env.system_prompt", "stop_strings"])
    for _ in range(2):
        old.beat(term=term, engine="mlx")
        run.turn()
    assert (len(old.tasks), len(new.tasks)) == (0, 4)
    notice = (
        "the run uses env.system_prompt, stop_strings, which russet 0.1.0 lacks. "
        "Upgrade it, in a copy of the trainer's russet: pip install --upgrade '.[mlx]'"
    )
    assert old.told[-1] == notice
    assert [worker.summary(0).problem for worker in run.fleet.present()] == [notice, None]
    (warning,) = run.dispatcher.warnings
    assert warning.startswith("Worker old is refused: the run uses env.system_prompt, stop_strings")


def test_an_upgraded_worker_is_let_in():
    run = VirtualRun(spec=newer(stop_strings=("END",)))
    worker = run.worker()
    run.turn()
    assert not worker.tasks
    worker.features = ["stop_strings"]
    worker.restart()
    run.turn()
    assert len(worker.tasks) == 4
    assert run.fleet.workers["a"].summary(0).problem is None


def test_a_worker_is_sent_only_the_verdicts_that_it_knows():
    drifted = StrEnum("NewerVerdict", ["drifted"]).drifted
    run = VirtualRun()
    run.worker("old")
    run.worker("new", features=["verdict=drifted"])
    for name in ("old", "new"):
        run.fleet.add_receipt(name, Receipt.model_construct(lease=1, prompt=2, verdict=drifted, detail="too far"))
    sent = [(receipt.verdict, receipt.detail) for _, receipt in run.fleet.unsent_receipts]
    assert sent == [("superseded", "drifted: too far"), ("drifted", "too far")]
    assert run.fleet.dropped["drifted"] == 2
