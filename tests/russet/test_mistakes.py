"""A user's mistake gets one line, status 2, and no download."""

import os
from http.server import BaseHTTPRequestHandler

import pytest

from russet.host.redis_server import free_port
from russet.run.folder import RunFolder
from tests.support.runs import russet
from tests.support.s3 import serving

CLOSED_ADDRESS = f"127.0.0.1:{free_port()}"


@pytest.fixture
def refused(tmp_path):
    """Yield a function that runs `russet`, asserts a one-line refusal with no download, and returns that line."""
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    def refusal(*arguments, **options):
        result = russet(*arguments, fresh=True, env=env, cwd=tmp_path, **options)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1), result.stderr
        assert not [path for path in asked if "/resolve/" in path]
        return result.stderr

    with serving(Hub) as endpoint:
        env = os.environ | {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "hub")}
        env |= {"AWS_ENDPOINT_URL": f"http://{CLOSED_ADDRESS}", "AWS_ACCESS_KEY_ID": "k", "AWS_SECRET_ACCESS_KEY": "s"}
        yield refusal


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train nothing.toml", "Cannot open the recipe nothing.toml"),
        ("train gsm8k --set data.path=data/nothing.jsonl", "no file or folder data/nothing.jsonl"),
        ("train quickstart --set train.step=1", "Did you mean train.steps"),
        ("train quickstart --set env.name=gsm8", "Did you mean gsm8k"),
        ("train quickstart --set model.name=nobody/nothing", "the Hub has no such model"),
        ("train quickstart --redis redis://:hunter2@{closed}", "Cannot reach Redis at {closed}"),
        ("train quickstart --store s3://pail/runs", "Cannot write to the bucket pail"),
        ("status --dir nowhere", "There is no run in nowhere"),
        ("stop", "Say which run"),
    ],
    ids=["recipe", "data", "key", "task", "model", "redis", "bucket", "folder", "no run"],
)
def test_each_mistake_is_named_with_no_password_shown_and_no_run_started(refused, tmp_path, arguments, message):
    printed = refused(*arguments.format(closed=CLOSED_ADDRESS).split())
    assert message.format(closed=CLOSED_ADDRESS) in printed
    assert "hunter2" not in printed
    assert not list(tmp_path.glob("runs/*/run.json"))


def test_a_folder_that_another_run_is_using_is_refused(refused, tmp_path):
    with RunFolder(tmp_path / "busy").locked():
        assert "Another `russet train` is using busy" in refused("train", "quickstart", "--dir", "busy")


def test_a_folder_with_the_users_own_model_is_left_alone(refused, tmp_path):
    (tmp_path / "model").mkdir()
    assert "would replace its model" in refused("train", "quickstart", "--dir", ".")


def test_grade_prints_a_line_a_row_and_refuses_an_empty_gold(refused):
    rows = '{"answer": 9500, "completion": "<answer>9,500</answer>"}\n{"answer": "3", "completion": ""}\n'
    printed = russet("grade", "--env", "gsm8k", "-", input=rows).stdout
    assert printed == '{"reward":1.0,"outcome":"right"}\n{"reward":0.0,"outcome":"no_answer"}\n'
    empty = '\n{"answer": "", "completion": "x"}'
    assert "line 2: the answer is empty" in refused("grade", "--env", "gsm8k", "-", input=empty)
