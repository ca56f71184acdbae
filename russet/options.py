"""The options and consoles that commands share."""

from pathlib import Path
from typing import Annotated

import typer

from russet.monitoring.terminal import console

out, err = console(), console(stderr=True)

Folder = Annotated[Path | None, typer.Option("--dir", metavar="DIR", help="The run's folder.")]
Redis = Annotated[str | None, typer.Option(metavar="URL", help="The run's Redis. Or set RUSSET_REDIS_URL.")]
Run = Annotated[str | None, typer.Option(metavar="ID", help="The run's id, with --redis.")]
Store = Annotated[str | None, typer.Option(metavar="URL", help="A folder, s3://BUCKET/PREFIX or r2://BUCKET/PREFIX.")]
