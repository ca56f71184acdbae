"""The run's environment on a worker: only code that its owner allowed, and an index only if there is room."""

import functools
import logging
import shutil
from pathlib import Path

from pydantic import ValidationError

from russet.consumers.fetcher import Fetcher
from russet.consumers.settings import Settings
from russet.consumers.text.memory import GB
from russet.environments.config import EnvSection
from russet.environments.hosting.client import RemoteRetriever
from russet.environments.protocol import Environment, TaskInfo
from russet.environments.registry import load_environment, needs_retriever, runs_user_code
from russet.environments.retrieval.index import Index, Retriever
from russet.environments.retrieval.index_cache import cached_index, index_home
from russet.errors import UserError, brief
from russet.queues.messages import INDEX_KEY, Head

log = logging.getLogger(__name__)

UPGRADE = "Install the version of russet that the trainer uses."


def environment_for(head: Head, settings: Settings, fetcher: Fetcher) -> Environment:
    """Raises Unavailable or StoreError for what may pass, and any other UserError for what will not."""
    try:
        # The run never says where code is looked for.
        config = EnvSection.model_validate(head.spec.env | {"path": settings.env_path})
        wanted = TaskInfo.model_validate(head.spec.env_info)
    except ValidationError as error:
        raise UserError(f"This worker cannot build the run's environment: {brief(error)}. {UPGRADE}") from error
    if runs_user_code(config) and config.name not in settings.allowed:
        raise UserError(
            f"The run's environment is {config.name}, which is not part of russet. If you have installed it and "
            f"trust it, pass --allow {config.name} to `russet join`, or set RUSSET_ALLOW={config.name}."
        )
    retriever = _retriever(head, config, wanted, settings, fetcher) if needs_retriever(config) else None
    environment = load_environment(config, head.api_key, retriever)
    if environment.info != wanted:
        environment.close()
        if config.url:
            raise UserError("The task server has changed since the run began. Put it back, or resume the run.")
        raise UserError(
            f"The run grades with version {wanted.version} of {config.name}, and this worker has version "
            f"{environment.info.version}. {'Install the same code.' if runs_user_code(config) else UPGRADE}"
        )
    return environment


def _retriever(head: Head, config: EnvSection, wanted: TaskInfo, settings: Settings, fetcher: Fetcher) -> Retriever:
    digest, size, limit = wanted.index or "", head.spec.index_bytes, settings.cache_gb * GB
    if settings.index not in ("", "shared"):
        if (index := Index(Path(settings.index).expanduser())).digest != digest:
            raise UserError(f"RUSSET_INDEX={settings.index} is another index than the run's. Unset it.")
        return index
    # The archive and its files are both on disk for a while.
    room = (index_home() / digest).exists() or size <= min(limit, shutil.disk_usage(index_home()).free / 3)
    if size and room and not (settings.index and config.retriever_url):
        index = cached_index(digest, size, limit, functools.partial(fetcher.fetch, head, INDEX_KEY, resume=True))
        log.info("Searching a local copy of the index.")
        return index
    if not config.retriever_url:
        raise UserError(
            f"The run's index takes {size / GB:.1f} GB, and this machine has no room for it. Raise RUSSET_CACHE_GB "
            "or free some disk, or ask the run's operator to set env.retriever_url."
        )
    log.info("Searching through the shared retriever.")
    return RemoteRetriever(config, head.api_key, digest)
