"""A resume takes unset keys from the run's record, whatever an upgrade did to the defaults."""

import orjson
import pytest
from rich.console import Console

from russet.errors import UserError
from russet.queues.summary import Summary
from russet.recipe.schema import KEYS, VALUES_IN_0_1_0, build_recipe, read_overrides, read_recipe
from russet.run.client import FolderClient
from russet.run.folder import RunFile, RunFolder, new_run_id
from russet.run.preflight import Request, resolve_recipe
from russet.run.train import request_for_recipe, train
from tests.support.runs import ROOT

MINIMAL = {"model.name": "a/b", "env.name": "gsm8k"}


def record(settings, name="mine", without=(), overrides=None):
    """Return the run.json of a run that began with these settings, less the keys that start with `without`."""
    whole = build_recipe(settings).settings()
    return RunFile(
        run=new_run_id(name),
        term=1,
        settings={key: value for key, value in whole.items() if not key.startswith(without)},
        overrides=overrides or {},
        revision="",
        store=None,
        redis_url="",
        own_redis=True,
    )


def resumed(earlier, settings=MINIMAL, assignments=()):
    return resolve_recipe(Request("mine", settings, read_overrides(assignments)), earlier)[0]


def test_a_default_that_has_changed_does_not_reach_a_resumed_run():
    old_defaults = {"train.max_staleness": 7, "weights.plane": "int8g64", "train.scale_rewards": True}
    assert all(KEYS[key].default != value for key, value in old_defaults.items())
    earlier = record(MINIMAL | old_defaults)
    assert resumed(earlier).settings() == earlier.settings


def test_a_new_run_reuses_batches_and_one_that_the_first_release_began_does_not():
    assert resumed(record(MINIMAL)).train.reuse == 2
    assert resumed(record(MINIMAL, without=("train.reuse",))).train.reuse == 1


def test_set_wins_over_the_file_and_the_file_over_the_record():
    earlier = record(MINIMAL | {"train.steps": 5, "eval.every": 5, "eval.prompts": 5}, overrides={"eval.every": "5"})
    edited = MINIMAL | {"train.steps": 6, "eval.every": 6, "eval.prompts": 6}
    recipe = resumed(earlier, edited, ["eval.prompts=7"])
    assert (recipe.train.steps, recipe.eval.every, recipe.eval.prompts) == (6, 5, 7)


def test_an_upgraded_bundled_recipe_does_not_reach_a_resumed_run():
    earlier = record(read_recipe("gsm8k") | {"model.name": "an/older", "train.steps": 7}, name="gsm8k")
    request, _ = request_for_recipe("gsm8k")
    assert resolve_recipe(request, earlier)[0].settings() == earlier.settings


def test_a_file_named_like_a_bundled_recipe_is_the_users_own(tmp_path):
    (tmp_path / "gsm8k.toml").write_text("train.steps = 9")
    request, _ = request_for_recipe(str(tmp_path / "gsm8k.toml"))
    assert resolve_recipe(request, record(MINIMAL, name="gsm8k"))[0].train.steps == 9


def test_another_bundled_recipe_cannot_resume_the_run():
    request, _ = request_for_recipe("math")
    with pytest.raises(UserError, match=r"env\.name=gsm8k, and cannot resume with math"):
        resolve_recipe(request, record(read_recipe("gsm8k"), name="gsm8k"))


def test_a_key_that_the_record_lacks_behaves_as_in_the_first_release(monkeypatch):
    monkeypatch.setitem(VALUES_IN_0_1_0, "train.max_staleness", 7)
    monkeypatch.setitem(VALUES_IN_0_1_0, "weights.plane", "int8g64")
    earlier = record(MINIMAL, without=("train.max_staleness", "weights.plane"))
    assert resumed(earlier).train.max_staleness == 7
    assert resumed(earlier, assignments=["train.max_staleness=1"]).train.max_staleness == 1
    assert resumed(record(MINIMAL)).train.max_staleness == KEYS["train.max_staleness"].default
    with pytest.raises(UserError, match=r"weights\.plane=int8g64, and cannot resume with bf16"):
        resumed(earlier, assignments=["weights.plane=bf16"])


def test_export_and_eval_read_a_key_that_the_record_lacks_as_the_first_release_would(tmp_path, monkeypatch):
    monkeypatch.setitem(VALUES_IN_0_1_0, "weights.plane", "int8g64")
    folder = RunFolder(tmp_path)
    folder.description.mkdir()
    folder.save_run_file(record(MINIMAL, without=("weights.plane",)))
    assert FolderClient(tmp_path).settings()["weights.plane"] == "int8g64"
    assert FolderClient(tmp_path).versions().weight_format.plane == "int8g64"


def test_a_finished_run_whose_record_lacks_a_newer_key_stays_finished(tmp_path, monkeypatch):
    monkeypatch.setitem(VALUES_IN_0_1_0, "train.max_staleness", 7)
    settings = {"model.name": str(tmp_path / "gone"), "env.name": "gsm8k"}
    folder = RunFolder(tmp_path)
    folder.model.mkdir()
    folder.save_summary(Summary(run="done", state="finished"))
    folder.save_run_file(record(settings, without=("train.max_staleness",)))
    assert train(Request("mine", settings, {}), tmp_path, Console()).already_finished


def test_every_key_added_since_the_first_release_declares_its_old_behaviour():
    interface = orjson.loads((ROOT / "tests" / "released" / "0.1.0" / "interface.json").read_bytes())
    added = {key for key in KEYS if f"recipe {key}" not in interface}
    assert added == set(VALUES_IN_0_1_0), "List each new key in VALUES_IN_0_1_0, with the value that acts as 0.1.0 did."


def test_a_record_from_the_store_has_no_notify_keys_and_takes_them_from_the_user():
    earlier = record(MINIMAL | {"notify.command": "poweroff"}, without=("notify.",))
    assert resumed(earlier).notify.command == ""
    assert resumed(earlier, MINIMAL | {"notify.command": "true"}).notify.command == "true"


def test_a_recorded_path_stays_unless_the_file_has_moved(tmp_path):
    earlier = record(MINIMAL | {"data.path": str(tmp_path / "gone" / "train.csv")})
    assert resumed(earlier).data.path == str(tmp_path / "gone" / "train.csv")
    assert resumed(earlier, MINIMAL | {"data.path": "/new/train.csv"}).data.path == "/new/train.csv"
    with pytest.raises(UserError, match=r"cannot resume with /new/other\.csv"):
        resumed(earlier, MINIMAL | {"data.path": "/new/other.csv"})
