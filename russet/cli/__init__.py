"""The `russet` command line. Commands parse their arguments and print; the packages below do the work.

Each command imports what it needs when it runs, so that `russet status` does not pay for `russet train`'s imports.
A command's docstring is its help text.
"""

from russet.cli.program import app, main

__all__ = ["app", "main"]
