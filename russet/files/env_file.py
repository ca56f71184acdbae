"""Variables from a .env file, for secrets that should stay out of a shell's history."""

import io
import os
import re
from pathlib import Path

from dotenv.parser import parse_stream

from russet.errors import UserError, brief
from russet.files.text import read_settings_text


def load_env_file() -> None:
    """Read RUSSET_ENV_FILE, or else .env in the current folder. A variable that is already set stays."""
    named = os.environ.get("RUSSET_ENV_FILE")
    if named or (named is None and Path(".env").is_file()):
        for name, value in read_env_file(Path(named or ".env").expanduser()).items():
            os.environ.setdefault(name, os.fsdecode(value.encode()))


def read_env_file(path: Path) -> dict[str, str]:
    """Values are taken as written: a $ in a secret is not a variable."""
    try:
        text = read_settings_text(path)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {brief(error)}. Correct it, or set RUSSET_ENV_FILE.") from error
    variables: dict[str, str] = {}
    for entry in parse_stream(io.StringIO(text)):
        key, value, written = entry.key, entry.value, entry.original.string
        # A bare name is allowed by other readers, and sets nothing.
        if not entry.error and (key is None or (value is None and key.isupper() and key.isidentifier())):
            continue
        # The line itself is never shown, since it may hold a secret.
        if key is None or value is None or "\0" in value or not re.fullmatch(r"[A-Za-z_][\w.-]*", key, re.ASCII):
            fault = "it is not NAME=value, or a quotation mark is not closed. Correct it"
        elif re.match("[\u2018\u201c\u201e]", value):
            fault = f"{key} is in curly quotes. Use straight ones, or none"
        elif variables.setdefault(key, value) != value:
            fault = f"{key} already has another value. Keep one"
        else:
            continue
        line = entry.original.line + written[: len(written) - len(written.lstrip())].count("\n")
        raise UserError(f"{path}, line {line}: {fault}.")
    return variables
