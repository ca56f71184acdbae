"""Starting a task server from recipe settings, for runs whose workers should not run the environment themselves."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from russet.environments.hosting.server import ADDRESS, serve_environment
from russet.files.journal import Journal
from russet.recipe.schema import Settings, build_task
from russet.run.indexes import api_key, open_environment
from russet.run.traces import open_traces
from russet.weights.stores import default_location


@contextmanager
def serve_task(
    settings: Settings, listen: str | None = None, store: str | None = None, traces: Path | None = None
) -> Iterator[str]:
    """Serve the environment that `settings` describe over HTTP while the block runs. Yields the server's URL.

    `store` is where to find a published search index, and each call is appended to `traces`.
    """
    config = build_task(settings).env
    journal = None
    if traces:
        open_traces(traces, append=True).close()  # A bad path is refused here, and not at the first call.
        journal = Journal(traces.expanduser())
    with (
        closing(open_environment(config, store or default_location())) as environment,
        serve_environment(environment, listen or ADDRESS, api_key(), journal) as url,
    ):
        yield url
