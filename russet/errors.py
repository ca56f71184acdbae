"""The error that is shown to a user without a traceback, and the wording of outside errors."""

from pydantic import ValidationError


class UserError(Exception):
    """Something that the user can put right. The message names the cause and the cure."""


def brief(error: BaseException) -> str:
    """One short line for an error raised by a library."""
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        text = f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": ")
    elif isinstance(error, OSError) and error.strerror:
        text = error.strerror
    else:
        text = str(error).strip().partition("\n")[0] or type(error).__name__
    return text[:300].rstrip(".")
