"""Importing this makes a text worker decode one token for each version, and return groups LAG versions old or more.

If UNMARKED is set, its records have no version marks, like those of release 0.1.0.
"""

import os
import time

from russet.consumers.text.actor import TextActor
from russet.queues import text

LAG = int(os.environ["LAG"])
_advance = TextActor.advance
_held = []
_decoded_at = set()


def advance(self, version):
    """Decode once at each version, and return the finished records that are old enough."""
    if self.blocked or version not in _decoded_at:
        _decoded_at.add(version)
        _held.extend(_advance(self, version))
    else:
        time.sleep(0.01)
    ready = [each for each in _held if version - each[0].first_version >= LAG]
    _held[:] = [each for each in _held if version - each[0].first_version < LAG]
    return ready


TextActor.advance = advance
if "UNMARKED" in os.environ:
    text.MAX_MARKS = 0
