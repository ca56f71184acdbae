"""Honest workers on the quickstart task, with every group verified while the weights change. Is any accused?"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.rig import show
from russet.host.redis_server import free_port
from tests.support.runs import BIN, Run


def main() -> None:
    """Train with an invited worker on each engine, and print how many of their groups were audited and failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", type=int, default=1000, help="groups from a torch worker")
    parser.add_argument("--mlx", type=int, default=100, help="groups from an MLX worker")
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    options = parser.parse_args()
    wanted = {"torch": options.torch, "mlx": options.mlx}
    with tempfile.TemporaryDirectory() as folder:
        run = Run(Path(folder), "")
        run.recipe = "quickstart"
        run.env |= {
            "OMP_NUM_THREADS": "1",
            "RUSSET_NICE": "0",
            "RUSSET_HOME": folder,
            "RUSSET_CACHE": f"{folder}/cache",
        }
        settings = {"verify__share": 1, "eval__prompts": 0, "train__target_reward": "", "train__steps": 1000}
        settings |= {"train__groups_per_step": 8, "train__max_staleness": 2, "train__learning_rate": 4e-5}
        settings |= {"train__kl_budget": 0.5}
        try:
            run.train("--workers", 0, "--listen", f"127.0.0.1:{free_port()}", train__checkpoint_every=0, **settings)
            run.worker_env()
            workers = {
                engine: run.start(
                    [BIN / "russet", *run.command("invite", engine).split()[1:]], run.env | {"RUSSET_ENGINE": engine}
                )
                for engine in wanted
            }
            while workers and run.trainer.poll() is None:
                time.sleep(10)
                summary = run.summary()
                judged = {each.name: each.verified + each.failed for each in summary.standings}
                print(f"step {summary.steps}: {judged}", file=sys.stderr)
                for engine, worker in list(workers.items()):
                    if judged.get(engine, 0) >= wanted[engine] or worker.poll() is not None:
                        workers.pop(engine).terminate()
        finally:
            run.close(show=False)
    figures = {"steps": summary.steps, "false_verdicts": sum(each.failed for each in summary.standings)}
    for each in summary.standings:
        figures |= {f"{each.name}_groups": each.verified + each.failed, f"{each.name}_conclusive": each.conclusive}
    show(figures, options.json)


if __name__ == "__main__":
    main()
