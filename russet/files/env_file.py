"""Loading variables from a .env file, so that secrets stay out of a shell's history."""

import io
import logging
import os
import re
from pathlib import Path

from dotenv import dotenv_values

from russet.errors import UserError, brief
from russet.files.text import read_settings_text

# Given a whole file, dotenv skips a bad line and lets a repeated name win. So it gets one statement at a time:
# a line, or several lines if a quoted value spans them.
_STATEMENT = re.compile(r"""(?=\S)(?:[^=#\n]*=[ \t]*(["'])(?:\\.|[^\\])*?\1)?[^\n]*""", re.DOTALL)
# Its warning would call every bad statement line 1.
logging.getLogger("dotenv.main").addFilter(lambda record: "could not parse" not in record.msg)


def load_env_file() -> None:
    """Add to os.environ the variables in RUSSET_ENV_FILE, or else in ./.env. One that is already set stays."""
    named = os.environ.get("RUSSET_ENV_FILE")
    if named or (named is None and Path(".env").is_file()):
        for name, value in read_env_file(Path(named or ".env").expanduser()).items():
            os.environ.setdefault(name, os.fsdecode(value.encode()))


def read_env_file(path: Path) -> dict[str, str]:
    """Return a .env file's variables, with no `$` expanded. An error gives a bad line's number, never its text."""
    try:
        text = read_settings_text(path)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {brief(error)}. Correct it, or set RUSSET_ENV_FILE.") from error
    variables: dict[str, str] = {}
    for statement in _STATEMENT.finditer(text):
        if not statement[0].startswith("#") and (fault := _add_variable(statement[0], variables)):
            line = text.count("\n", 0, statement.start()) + 1
            raise UserError(f"{path}, line {line}: {fault}.")
    return variables


def _add_variable(statement: str, variables: dict[str, str]) -> str | None:
    """Add the variable that one statement sets to `variables`. Return what is wrong with the statement, if anything."""
    parsed = dotenv_values(stream=io.StringIO(statement), interpolate=False)
    name, value = parsed.popitem() if len(parsed) == 1 else ("", None)
    if value is None and name.isupper() and name.isidentifier():
        return None  # Other programs allow a bare name, which sets nothing.
    if value is None or "\0" in value or not re.fullmatch(r"[A-Za-z_][\w.-]*", name, re.ASCII):
        return "it is not NAME=value, or a quotation mark is not closed. Correct it"
    if value.startswith(("\u2018", "\u201c", "\u201e")):
        return f"{name} is in curly quotes. Use straight ones, or none"
    if variables.setdefault(name, value) != value:
        return f"{name} already has another value. Keep one"
    return None
