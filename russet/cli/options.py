"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Folder = Annotated[Path | None, typer.Option("--dir", metavar="DIR", help="The run's folder.")]
Redis = Annotated[str | None, typer.Option(metavar="URL", help="The run's Redis. Or set RUSSET_REDIS_URL.")]
Run = Annotated[str | None, typer.Option(metavar="ID", help="The run's id, with --redis.")]
Store = Annotated[str | None, typer.Option(metavar="URL", help="A folder, s3://BUCKET/PREFIX or r2://BUCKET/PREFIX.")]
Assignments = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a recipe key.")]
SkipInvalid = Annotated[bool, typer.Option("--skip-invalid", help="Leave out rows that cannot be used.")]
PromptColumn = Annotated[str, typer.Option(metavar="NAME", help="Where a row has its prompt.")]
AnswerColumn = Annotated[str, typer.Option(metavar="NAME", help="Where a row has its answer.")]
