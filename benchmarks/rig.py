"""What the benchmarks that run real processes share."""

import json
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from tests.support.runs import Run
from tests.support.tiny import make_model


@contextmanager
def tiny_run() -> Iterator[Run]:
    """Yield a `Run` of a tiny model, not yet started, in a temporary folder. An error prints its processes' logs."""
    with tempfile.TemporaryDirectory() as folder:
        run = Run(Path(folder), make_model(Path(folder, "model"), "llama"))
        try:
            yield run
        except BaseException:
            print(*(path.read_text()[-2000:] for path in Path(folder).glob("*.log")), sep="\n---\n", file=sys.stderr)
            raise
        finally:
            run.close(show=False)


def show(figures: Mapping[str, object], as_json: bool) -> None:
    """Print named figures, one a line or as one line of JSON."""
    print(json.dumps(figures) if as_json else "\n".join(f"{name:36} {value}" for name, value in figures.items()))
