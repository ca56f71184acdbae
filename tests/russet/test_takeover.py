"""Two folders that try to resume one run from its store."""

import orjson
from redis import Redis

from tests.support.runs import russet, until

# A trainer imports its reward after it finds the run free and before it claims it, so this can hold it in between.
PAUSING_REWARD = """
import os
import time
from pathlib import Path

if marker := os.environ.get("PAUSE_FILE"):
    Path(marker).touch()
    deadline = time.monotonic() + 200
    while not Path(f"{marker}.over").exists() and time.monotonic() < deadline:
        time.sleep(0.05)


def length(completions, **kwargs):
    return [len(completion) for completion in completions]
"""


def redis_contents(url, run_id):
    """Return each of a run's keys in Redis, paired with its serialised value."""
    with Redis.from_url(url) as client:
        pairs = {(key, client.dump(key)) for key in client.scan_iter(f"*{run_id}*")}
    return {(key, value) for key, value in pairs if value is not None}  # A key may expire during the scan.


def test_a_folder_that_loses_the_race_for_the_store_records_nothing_and_later_resumes_from_the_winner(run, redis_url):
    (run.root / "pausing.py").write_text(PAUSING_REWARD)
    store = ("--store", run.root / "store")
    settings = {"env__name": "pausing:length", "data__path": run.prompts(200), "train__upload_checkpoints": True}
    run.train(*store, "--redis", redis_url, "--workers", 1, train__steps=2, **settings)
    run_id = run.finish().run
    in_redis = redis_contents(redis_url, run_id)
    assert in_redis

    run.env["PAUSE_FILE"] = str(run.root / "paused")
    loser = run.train(train__steps=3)
    until(lambda: (run.root / "paused").exists() or loser.poll() is not None)
    assert loser.poll() is None, run.output(loser)
    del run.env["PAUSE_FILE"]
    flags = ("--dir", run.root / "winner", *store, "--run", run_id, "--set", "train.steps=4")
    winner = russet("train", run.recipe, *flags, env=run.env, cwd=run.root)
    assert winner.returncode == 0, winner.stderr

    (run.root / "paused.over").touch()
    assert loser.wait(100) == 2
    assert "Another trainer has just taken this run" in run.output(loser)
    assert orjson.loads((run.dir / "run.json").read_bytes())["term"] == 1
    assert redis_contents(redis_url, run_id) <= in_redis

    run.train("--workers", 1, train__steps=5)
    assert run.finish().term == 3
    assert "Resuming at step 4:" in run.output(run.trainer)
    assert run.rows("metrics.jsonl")[:4] == run.rows("../winner/metrics.jsonl")
