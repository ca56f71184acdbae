"""Large inputs through the real commands: enqueueing a million prompts, and indexing a million passages."""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import orjson
import psutil

from benchmarks.rig import show, tiny_run
from russet.environments.retrieval.index import Index
from tests.support.runs import BIN

VOCABULARY = 500_000
PASSAGE_WORDS = 100
QUERY_WORDS = 8


def time_command(*arguments: object) -> tuple[float, float]:
    """Run a `russet` command, and return its seconds and peak memory in MB. An index's mapped files are left out."""
    began = time.monotonic()
    peak = 0
    with psutil.Popen([BIN / "russet", *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        while not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            memory = process.memory_info()
            peak = max(peak, memory.rss - (getattr(memory, "shared", 0) if arguments[0] == "index" else 0))
            time.sleep(0.02)
        assert process.wait() == 0
    return round(time.monotonic() - began, 1), round(peak / 1e6)


class Language:
    """Makes random text whose word frequencies follow Zipf's law, as a real language's do after its 30 stop words."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._words = np.array([f"w{n:x}" for n in range(VOCABULARY)], object)
        self._cumulative = np.cumsum(1 / np.arange(31, VOCABULARY + 31))

    def text(self, words: int) -> str:
        """Return a text of this many random words."""
        return " ".join(self._words[np.searchsorted(self._cumulative, self._rng.random(words) * self._cumulative[-1])])


def measure_enqueue(count: int) -> dict[str, object]:
    """Enqueue `count` prompts in a live run, and return the command's time and memory, and the trainer's growth."""
    language = Language()
    with tiny_run() as run:
        path = run.root / "many.jsonl"
        with path.open("wb") as file:
            file.writelines(orjson.dumps({"question": language.text(45), "answer": n}) + b"\n" for n in range(count))
        run.train("--workers", 0, data__epochs=0, env__name="gsm8k")
        run.wait_for(lambda summary: summary.versions)
        trainer = psutil.Process(run.trainer.pid)
        before = trainer.memory_info().rss
        (seconds, peak) = time_command("enqueue", path, "--dir", run.dir)
        return {
            "enqueued": run.summary().prompts.enqueued,
            "prompt_file_mb": round(path.stat().st_size / 1e6),
            "enqueue_seconds": seconds,
            "enqueue_peak_mb": peak,
            "trainer_growth_mb": round((trainer.memory_info().rss - before) / 1e6),
        }


def measure_index(count: int) -> list[float]:
    """Index `count` passages. Returns its seconds, peak MB and MB on disk, then a query's median and p99 in ms."""
    language = Language()
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "corpus.jsonl")
        folder = Path(scratch, "index")
        with corpus.open("wb") as file:
            file.writelines(orjson.dumps({"text": language.text(PASSAGE_WORDS)}) + b"\n" for _ in range(count))
        seconds, peak = time_command("index", corpus, "--out", folder)
        index = Index(folder)
        times = []
        for query in [language.text(QUERY_WORDS) for _ in range(1000)]:
            began = time.perf_counter()
            assert len(index.search(query, 5)) == 5
            times.append(1000 * (time.perf_counter() - began))
        size = sum(path.stat().st_size for path in folder.iterdir())
    return [seconds, peak, round(size / 1e6), round(statistics.median(times), 2), round(sorted(times)[-10], 2)]


def main() -> None:
    """Print the figures for enqueueing, and for indexing at two sizes."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1_000_000)
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    options = parser.parse_args()
    figures = measure_enqueue(options.count)
    sizes = [options.count // 10, options.count]
    names = ("index_seconds", "index_peak_mb", "index_disk_mb", "query_median_ms", "query_p99_ms")
    figures |= {"passages": sizes} | dict(zip(names, zip(*map(measure_index, sizes), strict=True), strict=True))
    small, large = figures["index_seconds"]
    show(figures | {"ratio": round(large / small / 10, 2)}, options.json)


if __name__ == "__main__":
    main()
