"""Check this machine's GPU, offline, on a random model of real size, and print a page that can go into a bug report.

The exit status is 1 if a check fails. Each part runs in a process of its own, so that one's failure or memory does
not reach the others.
"""

import argparse
import logging
import multiprocessing
import platform
import sys
import tempfile
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module, metadata
from logging.handlers import BufferingHandler
from pathlib import Path

import psutil
import torch

from benchmarks.random_models import SHAPES, write_model
from russet.errors import UserError, brief
from russet.models.devices import best_device

PARTS = ("decoding", "training")
PACKAGES = ("russet", "torch", "transformers", "mlx", "mlx-lm")
Row = tuple[str, str, bool | None]
"""What was measured, the result, and whether it passes if it is a check."""


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5-1.5b", help="of the random model")
    parser.add_argument("--model", type=Path, help="a model's folder, to use in place of a random one")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=512)
    parser.add_argument("--groups", type=int, nargs="+", help="how many to decode at once, in each trial")
    parser.add_argument("--rounds", type=int, default=3, help="of each timing")
    parser.add_argument("--set", action="append", default=[], metavar="train.KEY=VALUE", help="as in a recipe")
    options = parser.parse_args(arguments)
    options.train = dict(each.removeprefix("train.").split("=", 1) for each in options.set)
    options.helped = False
    return options


def describe_machine(options: argparse.Namespace) -> Iterator[Row]:
    """Yield the rows that say what is measured, and on what. Writes the random model first, unless one was given."""
    device = best_device()
    if not options.model.exists():
        write_model(options.shape, options.model)
    memory = psutil.virtual_memory().total / 2**30
    yield "Machine", f"{platform.platform()}, {psutil.cpu_count()} cores, {memory:.0f} GB", None
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        yield "Device", f"{card.name}, {card.total_memory / 2**30:.0f} GB, CUDA {torch.version.cuda}", None
    else:
        yield "Device", device.type, None
    installed = {each.name: each.version for each in metadata.distributions()}
    yield "Packages", ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed), None
    yield "Model", options.model.name, None
    yield "Tokens", f"{options.prompt_tokens} in a prompt, and up to {options.new_tokens} in a sample", None


def run_part(part: str, options: argparse.Namespace) -> list[Row]:
    """Return one part's rows, with a row for each warning that russet logged and for an error that ended it."""
    warnings = BufferingHandler(capacity=1000)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("russet").addHandler(warnings)
    measure = describe_machine if part == "machine" else import_module(f"benchmarks.hardware_{part}").measure
    rows: list[Row] = []
    try:
        for row in measure(options):
            rows.append(row)
    except Exception as error:
        if not isinstance(error, UserError):
            traceback.print_exc()
        rows.append((f"The {part} part", str(error) if isinstance(error, UserError) else brief(error), False))
    return rows + [("Warning", record.getMessage(), None) for record in warnings.buffer]


def main() -> int:
    options = parse_options()
    failed = False
    print("| What | Result | Check |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        options.model = options.model or Path(scratch, f"random-{options.shape}")
        for part in ("machine", *options.parts):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                rows = process.submit(run_part, part, options).result()
            for what, result, passes in rows:
                verdict = "" if passes is None else "passes" if passes else "FAILS"
                print(f"| {what} | {result} | {verdict} |", flush=True)
                failed |= verdict == "FAILS"
            if failed and part == "machine":
                break
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
