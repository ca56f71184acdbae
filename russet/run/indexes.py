"""Indexes in a store. They stand beside its runs, so that one upload serves them all."""

import logging
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from russet.environments.config import EnvSection
from russet.environments.hosting.client import KEY_VARIABLE, RemoteRetriever
from russet.environments.protocol import Environment
from russet.environments.registry import load_environment, needs_retriever
from russet.environments.retrieval.index import Index, Retriever, read_manifest
from russet.environments.retrieval.index_cache import cached_index, is_digest, pack_index
from russet.errors import UserError
from russet.weights.downloads import download
from russet.weights.stores import open_store

log = logging.getLogger(__name__)

FOLDER = "indexes"


@dataclass(frozen=True)
class Published:
    location: str
    digest: str

    @property
    def key(self) -> str:
        return f"{self.digest}/index.tar"

    def size(self) -> int:
        """0 if the store does not have it."""
        return open_store(self.location, FOLDER).sizes(f"{self.digest}/").get(self.key, 0)


def publish(folder: Path, location: str) -> Published:
    if not (published := Published(location, read_manifest(folder).digest)).size():
        log.info("Publishing the index in %s.", folder)
        # Beside the index, since the system's temporary folder is often small.
        with tempfile.TemporaryFile(dir=folder if os.access(folder, os.W_OK) else None) as file:
            pack_index(folder, file)
            file.seek(0)
            open_store(location, FOLDER).put(published.key, file)
    return published


def api_key() -> str | None:
    return os.environ.get(KEY_VARIABLE, "").strip() or None


def open_environment(config: EnvSection, location: str | None) -> Environment:
    """The environment, with its retriever. `location` is the store that may have its index."""
    return load_environment(config, api_key(), _retriever(config, location) if needs_retriever(config) else None)


def _retriever(config: EnvSection, location: str | None) -> Retriever:
    shared = RemoteRetriever(config, api_key()) if config.retriever_url else None
    if not config.index:
        if not shared:
            raise UserError("search needs an index. Make one with `russet index CORPUS --out DIR`, and set env.index.")
        return shared
    if not is_digest(config.index):
        index = Index(Path(config.index).expanduser())
    elif location and (size := (published := Published(location, config.index)).size()):
        url = open_store(location, FOLDER).url(published.key)
        index = cached_index(config.index, size, float("inf"), lambda path: download(url, path, resume=True))
    else:
        raise UserError(f"The store has no index {config.index}. Give the --store that it went to, or its folder.")
    if shared and shared.digest != index.digest:
        raise UserError("The server at env.retriever_url has another index than env.index. Serve a copy of that one.")
    return index
