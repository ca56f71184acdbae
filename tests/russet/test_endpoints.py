"""`russet eval URL` against mlx_lm's own server, and stand-ins that refuse as llama.cpp, vLLM and OpenAI do."""

import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler

import orjson
import pytest

from russet.errors import UserError
from russet.evaluation.evaluate import EvalRequest, evaluate_models
from russet.host.redis_server import free_port
from russet.http.client import JsonClient
from tests.support.runs import russet, until
from tests.support.s3 import serving
from tests.support.tasks import small_index
from tests.support.tiny import prompts, write_rows

ANSWER = {"choices": [{"message": {"content": "<answer>1</answer>"}, "finish_reason": "stop"}]}
LLAMA_CPP = {"error": {"type": "exceed_context_size_error", "message": "request exceeds the available context size"}}
OPENAI = {"error": {"code": "context_length_exceeded", "message": "Your input is too long."}}
VLLM = {"message": "'max_tokens' or 'max_completion_tokens' is too large: 9. This model's maximum context length is 8"}


@contextmanager
def server(respond, models=({"id": "only", "owned_by": "somebody"},)):
    """Yield an API's URL and its requests. `respond(request)` gives a status, a body and any headers, or None."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, {"data": models})

        def do_POST(self):
            requests.append(request := orjson.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.reply(*respond(request) or (200, ANSWER))

        def reply(self, status, body, *headers):
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(orjson.dumps(body))

    with serving(Handler) as url:
        yield f"{url}/v1", requests


@pytest.fixture
def score(tmp_path):
    def scored(url, questions=("one", "two", "huge"), **options):
        data = write_rows(tmp_path / "rows.jsonl", [{"prompt": each, "answer": "1"} for each in questions])
        task = {"env.name": "gsm8k", "data.path": str(data)}
        return evaluate_models(EvalRequest([url], recipe=task, traces=tmp_path / "traces", **options)).models[0]

    return scored


@pytest.mark.parametrize("refusal", [LLAMA_CPP, OPENAI, VLLM])
def test_a_prompt_that_is_too_long_fails_alone(score, refusal, caplog):
    with server(lambda request: "huge" in str(request) and (400, refusal)) as (url, _):
        assert score(url, samples=2).outcomes == {"right": 4, "prompt_too_long": 2}
        assert "'huge' is counted as prompt_too_long" in caplog.text
        with pytest.raises(UserError, match="No prompt fits"):
            score(url, ["huge"])


def test_requests_that_overflow_llama_cpps_shared_cache_are_sent_singly_and_only_the_culprit_fails(score, caplog):
    full = (500, {"error": {"message": "Context size has been exceeded."}}, ("Retry-After", "0.01"))
    in_flight = []

    def respond(request):
        in_flight.append(request)
        time.sleep(0.05)
        overflows = any("huge" in str(each) for each in in_flight)
        in_flight.remove(request)
        return overflows and full

    with server(respond) as (url, _):
        assert score(url).outcomes == {"right": 2, "prompt_too_long": 1}
    assert "one at a time" in caplog.text


def test_a_prompt_that_is_too_long_for_a_local_model_fails_alone(tiny, tmp_path):
    rows = prompts(3)
    rows[1]["prompt"] = "cat " * 5000
    flags = ("--env", "quickstart", "--data", write_rows(tmp_path / "rows.jsonl", rows), "--max-new-tokens", 2)
    scored = russet("eval", tiny("llama"), *flags, env=os.environ | {"RUSSET_ENGINE": "mlx"})
    assert "prompt_too_long 1 (33%)" in scored.stdout, scored.stderr


def test_a_prompt_that_fits_without_the_whole_limit_gets_the_room_that_is_left(score):
    with server(lambda request: "max_tokens" in request and (400, VLLM)) as (url, _):
        assert score(url).outcomes == {"right": 3}


def test_an_episode_that_fills_the_context_is_cut_off(tmp_path):
    small_index(tmp_path / "index")
    data = write_rows(tmp_path / "rows.jsonl", [{"question": "fox", "golden_answers": ["night"]}])
    task = {"env.name": "search", "env.index": str(tmp_path / "index"), "data.path": str(data)}
    searching = {"choices": [{"message": {"content": "<search>fox</search>"}}]}
    with server(lambda _: (400, LLAMA_CPP) if requests[1:] else (200, searching)) as (url, requests):
        result = evaluate_models(EvalRequest([url], recipe=task | {"env.tool_format": "tags"}))
    assert result.models[0].outcomes == {"cut_off": 1}
    assert len({request["seed"] for request in requests}) == 2


def test_every_sample_has_its_own_seed_and_the_same_one_next_time(score):
    seeds = []
    for seed in (0, 0, 2**31):
        with server(lambda _: None) as (url, requests):
            score(url, samples=4, seed=seed)
        seeds.append({request["seed"]: str(request["messages"]) for request in requests})
    assert seeds[0] == seeds[1]
    assert [len(each) for each in seeds] == [12] * 3
    assert max(seeds[2]) < 2**31


def test_a_model_that_needs_max_completion_tokens_is_given_it(score):
    message = "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens'."
    with server(lambda request: "max_tokens" in request and (400, {"error": {"message": message}})) as (url, requests):
        assert score(url, samples=5, max_new_tokens=9).outcomes == {"right": 15}
    assert [request.get("max_completion_tokens") for request in requests].count(9) == 15
    assert len(requests) <= 15 + 3


def test_a_temperature_that_is_refused_names_the_flag(score):
    refusal = {"error": {"message": "Unsupported value: 'temperature' does not support 0 with this model."}}
    with server(lambda _: (400, refusal)) as (url, _), pytest.raises(UserError, match="Pass a --temperature"):
        score(url)


@pytest.mark.parametrize("header", [("Retry-After", "1"), ("Retry-After", "0.5"), ("retry-after-ms", "500")])
def test_retry_after_is_waited_out(score, header):
    times = []

    def respond(_):
        times.append(time.monotonic())
        return times[-1] - times[0] < 0.5 and (429, {}, header)

    with server(respond) as (url, requests):
        assert (score(url, ["one"]).outcomes, len(requests)) == ({"right": 1}, 2)


def test_a_rate_limit_ends_the_evaluation_only_if_nothing_gets_through(score):
    limited = (429, {}, ("retry-after-ms", "1"))
    unlucky = threading.Semaphore(0)

    def respond(request):
        """Refuse one prompt 12 times, and answer one of another's samples after every fourth refusal."""
        if "second" in str(request):
            for _ in range(4):
                unlucky.acquire(timeout=60)
            return None
        refusals.append(request)
        if len(refusals) > 12:
            return None
        unlucky.release()
        if len(refusals) % 4 == 0:
            until(lambda: len(refusals) == 12 or len(requests) - len(refusals) > len(refusals) // 4)
        return limited

    refusals = []
    with server(respond) as (url, requests):
        assert score(url, ["one", "second"], samples=3).outcomes == {"right": 6}
    with server(lambda _: limited) as (url, _), pytest.raises(UserError, match="quota and rate limit"):
        score(url)


def test_the_name_that_is_used_is_printed_and_recorded(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "one", "answer": "1"}])
    flags = ("--env", "gsm8k", "--data", data, "--traces", tmp_path / "traces")
    with server(lambda _: (200, ANSWER | {"model": "only"})) as (url, _):
        assert "  model     only\n" in russet("eval", url, *flags).stdout
        other = russet("eval", f"{url}#other", *flags, "--json")
    assert orjson.loads(other.stdout)["models"][0]["served_model"] == "other"
    assert orjson.loads((tmp_path / "traces").read_bytes())["served_model"] == "other"
    assert "asked for other, and answers as only" in other.stderr


@pytest.mark.slow
def test_mlx_lms_list_of_cached_models_is_not_taken_for_the_one_that_it_serves(tiny, tmp_path, score):
    for name in ("served", "cached"):
        repository = tmp_path / "hub" / f"models--some--{name}"
        snapshot = shutil.copytree(tiny("llama"), repository / "snapshots" / ("c" * 40))
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(snapshot.name)
    (snapshot / "model.safetensors.index.json").write_text("{}")  # It lists only the models that have this file.
    port = free_port()
    url = f"http://127.0.0.1:{port}/v1"
    command = [sys.executable, "-m", "mlx_lm", "server", "--model", "some/served", "--host=127.0.0.1", f"--port={port}"]
    process = subprocess.Popen(command, env=os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"})

    def answers():
        assert process.poll() is None
        with suppress(UserError):
            return JsonClient(url, None, 60).call("models")

    try:
        until(answers)
        with pytest.raises(UserError, match=r"It lists some/cached\. .*#default_model"):
            score(url)
        scores = score(f"{url}#default_model", ["cat"], max_new_tokens=2)
        assert (scores.served_model, sum(scores.outcomes.values())) == ("default_model", 1)
    finally:
        process.kill()
        process.wait()
