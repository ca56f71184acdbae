"""What the two decoding benchmarks share: russet's side, and the timing of both sides."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.compare import alternate, gsm8k, parser_for, report
from russet.consumers.text.standalone import Standalone, model_in
from russet.environments.builtin.gsm8k import Gsm8k

PROMPTS = 4
SAMPLES = 8
Peer = Callable[[list[list[int]], int], int]
"""Samples each prompt with log-probabilities, up to a limit, and returns the number of tokens."""


def compare(engine: str, description: str, load_peer: Callable[[argparse.Namespace, Standalone], Peer]) -> None:
    """Time russet's `engine` and a peer on the same GSM8K prompts, and print their tokens a second."""
    parser = parser_for(description)
    parser.add_argument("--limit", type=int, default=256, help="the most new tokens in a sample")
    if engine == "mlx":
        parser.add_argument("--helped", action="store_true", help="compute each prompt once for the peer")
    options = parser.parse_args()
    os.environ["RUSSET_ENGINE"] = engine
    with tempfile.TemporaryDirectory() as scratch:
        model = Standalone(model_in(options.model, Path(scratch)), Gsm8k(), options.limit, tags=False)
        peer = load_peer(options, model)
        rows = gsm8k(options.data, PROMPTS * options.rounds)
    tasks = [model.task(number, row, SAMPLES, number) for number, row in enumerate(rows)]

    def ours(chosen: list, limit: int) -> int:
        """Sample the tasks on russet's engine, up to `limit` tokens each, and return the number of tokens."""
        chosen = [task.model_copy(update={"max_new_tokens": limit}) for task in chosen]
        return sum(len(row.tokens) for rollout in model.play(chosen, 1.0, PROMPTS * SAMPLES) for row in rollout.rows)

    def timed(side: Callable[[list, int], int]) -> Callable[[int], float]:
        """Warm one side up, and return a function that gives its tokens a second on a round's prompts."""
        side(tasks[:1], 2)  # Warms up.

        def speed(number: int) -> float:
            began = time.perf_counter()
            return side(tasks[PROMPTS * number : PROMPTS * (number + 1)], options.limit) / (time.perf_counter() - began)

        return speed

    theirs = timed(lambda chosen, limit: peer([task.tokens for task in chosen], limit))
    report(f"decode_{engine}", "tokens a second", alternate(options.rounds, timed(ours), theirs), options.json)
