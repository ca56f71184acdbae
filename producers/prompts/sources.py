"""From what a user names (a file, a folder, a Hub data set) to prompts."""

import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import orjson

from russet.environments.protocol import Environment, Generates, Prompt
from russet.errors import UserError, brief
from russet.producers.config import DataSection
from russet.producers.prompts.readers import FORMATS, STANDARD_INPUT, format_of, read_prompts
from russet.producers.prompts.rows import Columns

log = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_FILE = re.compile(rf"hf://datasets/({_HUB_NAME.pattern})/(.+)")
_NOT_DATA = re.compile(r"(^|/)(\.|__MACOSX/|(dataset_infos?|dataset_dict|state)\.json$)")
_FILE_LIKE = re.compile(r"\.(jsonl?|ndjson|parquet|gz|csv|tsv|txt)$", re.IGNORECASE)
_TRAIN, _HELD_OUT = ("train",), ("test", "validation", "valid", "val", "dev", "eval")
_SKIP = "--set data.skip_invalid=true"


def has_own_prompts(data: DataSection, environment: Environment) -> bool:
    return data.epochs > 0 and (bool(data.path) or isinstance(environment, Generates))


def _read(files: list[Path], data: DataSection, environment: Environment) -> Iterator[bytes]:
    columns = Columns(data.prompt_column, data.answer_column, data.decimal)
    return read_prompts(files, environment, columns, data.skip_invalid, _SKIP)


def training_prompts(data: DataSection, environment: Environment, seed: int) -> list[bytes]:
    if not data.path and isinstance(environment, Generates):
        return [orjson.dumps(prompt) for prompt in environment.generate(held_out=False, seed=seed)]
    return list(_read(find_files(data.path, data.subset), data, environment))


def held_out_prompts(data: DataSection, environment: Environment, count: int) -> list[Prompt]:
    """The first `count` held-out prompts. Empty if the recipe leads to none."""
    if count == 0:
        return []
    if not (files := _held_out_files(data)) and isinstance(environment, Generates):
        return list(itertools.islice(environment.generate(held_out=True, seed=0), count))
    return [orjson.loads(line) for line in itertools.islice(_read(files, data, environment), count)]


def split_prompts(data: DataSection, environment: Environment, split: str | None) -> Iterable[bytes]:
    """A split to evaluate on. With none named: the held-out one, or else all that there is."""
    if not (location := data.path or data.eval_path):
        if not isinstance(environment, Generates):
            raise UserError("Say which prompts: --data with a file, a folder or a Hub data set.")
        return map(orjson.dumps, environment.generate(held_out=split != "train", seed=0))
    if split and not (files := find_files(location, data.subset, (split.lower(),))):
        raise UserError(f"{location} has no file with {split} in its path. Correct --split, or leave it out.")
    if not split and not (files := _held_out_files(data)):
        log.info("%s has no held-out split, so all of it is used: a model trained on it has seen these.", location)
        files = find_files(location, data.subset)
    return _read(files, data, environment)


def _held_out_files(data: DataSection) -> list[Path]:
    if data.eval_path:
        return find_files(data.eval_path, data.subset, _HELD_OUT) or find_files(data.eval_path, data.subset)
    return find_files(data.path, data.subset, _HELD_OUT) if data.path else []


def check_location(location: str) -> None:
    """Refuse what is neither on this machine nor, by its form, on the Hub."""
    on_hub = _HUB_FILE.fullmatch(location) or (_HUB_NAME.fullmatch(location) and not _FILE_LIKE.search(location))
    if not (on_hub or os.path.exists(os.path.expanduser(location))):
        raise UserError(f"There is no file or folder {location}. Check the path.")


def find_files(location: str, subset: str = "", splits: tuple[str, ...] = ()) -> list[Path]:
    """The files of the first of `splits` that there is, or with none, of the training split. A lone file is that."""
    if (path := Path(location)) != STANDARD_INPUT:
        check_location(location)
    if (path := path.expanduser()).is_dir():
        names = (each.relative_to(path).as_posix() for each in path.rglob("*") if each.is_file())
        return [path / name for name in _choose(location, names, subset, splits)]
    if path.exists() or path == STANDARD_INPUT:
        return [] if splits else [path]
    from huggingface_hub import HfApi, hf_hub_download

    try:
        if lone := _HUB_FILE.fullmatch(location):
            return [] if splits else [Path(hf_hub_download(lone[1], lone[2], repo_type="dataset"))]
        info = HfApi().dataset_info(location, timeout=15)
        chosen = _choose(location, (file.rfilename for file in info.siblings or ()), subset, splits)
        return [Path(hf_hub_download(location, name, repo_type="dataset", revision=info.sha)) for name in chosen]
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"There is no folder {location}, and the Hub gave no data set of that name ({brief(error)}). "
            "Check the name and the network, or give a file."
        ) from error


def _choose(location: str, names: Iterable[str], subset: str, splits: tuple[str, ...]) -> list[str]:
    # Of one table saved in several formats, the first in FORMATS is read.
    ranked = sorted((FORMATS.index(kind), name) for name in names if (kind := format_of(name)))
    tables = {name[: name.lower().rindex(FORMATS[rank])]: name for rank, name in reversed(ranked)}
    files = sorted(name for name in tables.values() if not _NOT_DATA.search(name))
    if not files:
        raise UserError(f"{location} has no files of rows. Their names end in {', '.join(FORMATS)}, or that and .gz.")
    subsets = sorted({top for name in files if "/" in name and not _split_of(top := name.partition("/")[0])})
    if subset or (len(subsets) > 1 and any(map(_split_of, files))):
        chosen = next((each for each in ([subset] if subset else ["main", "default", "data"]) if each in subsets), None)
        if chosen is None:
            raise UserError(f"{location} has these subsets: {', '.join(subsets) or 'none'}. Set data.subset to match.")
        files = [name for name in files if name.startswith(f"{chosen}/")]
    for split in splits or (*_TRAIN, None):
        if found := [name for name in files if _split_of(name, *splits) == split]:
            # A word in a name may only look like a split.
            if not splits and (
                left := [name for name in files if name not in found and not (split and _split_of(name))]
            ):
                log.warning("Of %s, these are left out, by their names: %s.", location, ", ".join(left[:20]))
            return found
    if splits:
        return []
    raise UserError(f"{location} has only held-out files. To train on one, name the file itself.")


def _split_of(name: str, *others: str) -> str | None:
    """The innermost part of the path that names one decides."""
    splits = (*(each for each in others if each not in _HELD_OUT), *_TRAIN, *_HELD_OUT)
    for part in reversed(name.lower().split("/")):
        if found := next((each for each in splits if re.search(f"(?<![a-z]){re.escape(each)}(?![a-z])", part)), None):
            return found
    return None
