"""The `extract` environment: its grades, its prompts, and its standing as a feature that 0.1.0 lacks."""

import json
import re

import pytest

from russet.consumers.features import installed_features
from russet.environments.builtin.extract import Extract
from russet.environments.config import EnvSection
from russet.environments.protocol import BadPrompt, Grade
from russet.environments.registry import BUILT_IN, runs_user_code
from tests.support.messages import SPEC

ROW = {"prompt": "?", "answer": '{"name": "Anna", "age": 30}'}


@pytest.mark.parametrize(
    ("reply", "grade"),
    [
        ('{"age": 30, "name": "Anna"}', Grade(1.0, "right")),
        ('Here:\n```json\n{"name":"Anna","age":30}\n``` {"name": "Ben"}', Grade(1.0, "right")),
        ('{"name": "Anna"}', Grade(1 / 2, "partly_right")),
        ('{"name": "Anna", "age": "30"}', Grade(1 / 2, "partly_right")),
        ('{"name": "Anna", "age": 30, "job": "chef"}', Grade(2 / 3, "partly_right")),
        ('{"name": "anna"}', Grade(0.0, "wrong")),
        ("{}", Grade(0.0, "wrong")),
        ('{"name": "Anna", "age": 30', Grade(0.0, "no_json")),
        ("Anna, 30", Grade(0.0, "no_json")),
        pytest.param('{"a":' * 100_000, Grade(0.0, "no_json"), id="deeply nested"),
    ],
)
def test_the_reward_is_the_share_of_right_fields_in_the_first_object(reply, grade):
    assert Extract().grade(ROW, reply) == grade


@pytest.mark.parametrize("answer", ["Anna", "{}", '["Anna"]', "{'name': 'Anna'}"])
def test_an_answer_with_no_json_fields_is_refused(answer):
    with pytest.raises(BadPrompt, match="has no JSON fields"):
        Extract().check({"prompt": "?", "answer": answer})


def test_each_prompt_holds_its_answer_and_no_held_out_prompt_is_trained_on():
    held_out = list(Extract().generate(True, 0))
    training = list(Extract().generate(False, 3))
    assert (len(held_out), len(training)) == (200, 2000)
    assert held_out == list(Extract().generate(True, 3))
    assert training != list(Extract().generate(False, 4))
    assert len({row["prompt"].partition("Text: ")[2] for row in held_out + training}) == 2200
    for row in held_out + training:
        ((key, value),) = json.loads(row["answer"]).items()
        assert re.search(rf'"{key}".*Text: .*\b{value}\b', row["prompt"])


def features(**env):
    return SPEC.model_copy(update={"env": env}).features


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_built_in_environment_that_the_first_release_lacks_is_a_feature(name):
    expected = set() if name in ("quickstart", "gsm8k", "math", "search") else {f"env.name={name}"}
    assert features(name=name) == expected <= installed_features()


def test_any_worker_can_use_it_through_a_task_server():
    assert features(name="extract", url="http://127.0.0.1:1") == set()


def test_a_package_that_registers_the_same_name_keeps_it(tmp_path, monkeypatch):
    assert not runs_user_code(EnvSection(name="extract"))
    package = tmp_path / "mine-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[russet.environments]\nextract = mine:reward\nmath = mine:reward\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert runs_user_code(EnvSection(name="extract"))
    assert not runs_user_code(EnvSection(name="math"))
