"""`russet` as a later release might be: its spec has a new key, `stop_strings`, which STOP_STRINGS sets."""

import os

from russet.cli import main
from russet.queues.text import TextSpec
from russet.run import text_workload


class NewerSpec(TextSpec):
    stop_strings: str = ""


if __name__ == "__main__":
    text_workload.TextSpec = lambda **fields: NewerSpec(stop_strings=os.environ["STOP_STRINGS"], **fields)
    main()
