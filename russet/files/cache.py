"""Where russet keeps what it can download again."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """Return RUSSET_CACHE, or else russet's folder in the user's cache. It may not exist yet."""
    return Path(os.environ.get("RUSSET_CACHE") or platformdirs.user_cache_path("russet"))
