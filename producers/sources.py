"""From what a user names (a file, a folder, a Hub data set) to prompts."""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path

import orjson

from russet.environments.protocol import Environment, Generates, Prompt
from russet.errors import UserError, brief
from russet.producers.config import DataSection
from russet.producers.readers import STANDARD_INPUT, SUFFIXES, read_prompts

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_LIKE = re.compile(r"\.(jsonl?|ndjson|parquet|gz|csv|tsv|txt)$", re.IGNORECASE)
_TRAIN, _HELD_OUT = ("train",), ("test", "validation", "valid", "val", "dev", "eval")
_SKIP = "--set data.skip_invalid=true"


def has_own_prompts(data: DataSection, environment: Environment) -> bool:
    return data.epochs > 0 and (bool(data.path) or isinstance(environment, Generates))


def training_prompts(data: DataSection, environment: Environment, seed: int) -> list[bytes]:
    if not data.path and isinstance(environment, Generates):
        return [orjson.dumps(prompt) for prompt in environment.generate(held_out=False, seed=seed)]
    return list(read_prompts(find_files(data.path, data.subset), environment, data.skip_invalid, _SKIP))


def held_out_prompts(data: DataSection, environment: Environment, count: int) -> list[Prompt]:
    """The first `count` held-out prompts. Empty if the recipe leads to none."""
    if count == 0:
        return []
    if data.eval_path:
        files = find_files(data.eval_path, data.subset, held_out=True) or find_files(data.eval_path, data.subset)
    else:
        files = find_files(data.path, data.subset, held_out=True) if data.path else []
    if not files and isinstance(environment, Generates):
        return list(itertools.islice(environment.generate(held_out=True, seed=0), count))
    lines = read_prompts(files, environment, data.skip_invalid, _SKIP)
    return [orjson.loads(line) for line in itertools.islice(lines, count)]


def check_location(location: str) -> None:
    """Refuse what is neither on this machine nor, by its form, a Hub data set."""
    if not Path(location).expanduser().exists() and (_FILE_LIKE.search(location) or not _HUB_NAME.fullmatch(location)):
        raise UserError(f"There is no file or folder {location}. Check the path.")


def find_files(location: str, subset: str = "", held_out: bool = False) -> list[Path]:
    """The files of the training split, or of the held-out one. A lone file has no held-out split."""
    path = Path(location).expanduser()
    if path.is_dir():
        names = (each.relative_to(path).as_posix() for each in path.rglob("*") if each.is_file())
        return [path / name for name in _choose(location, names, subset, held_out)]
    if path.exists() or path == STANDARD_INPUT:
        return [] if held_out else [path]
    check_location(location)
    from huggingface_hub import HfApi, hf_hub_download

    try:
        info = HfApi().dataset_info(location, timeout=15)
        chosen = _choose(location, (file.rfilename for file in info.siblings or ()), subset, held_out)
        return [Path(hf_hub_download(location, name, repo_type="dataset", revision=info.sha)) for name in chosen]
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"There is no folder {location}, and the Hub gave no data set of that name ({brief(error)}). "
            "Check the name and the network, or give a file."
        ) from error


def _choose(location: str, names: Iterable[str], subset: str, held_out: bool) -> list[str]:
    files = sorted(name for name in names if name.lower().endswith(SUFFIXES) and "/." not in f"/{name}")
    if not files:
        raise UserError(f"{location} has no prompt files. Their names end in {', '.join(SUFFIXES)}.")
    subsets = sorted({top for name in files if "/" in name and not _split_of(top := name.partition("/")[0])})
    if subset or (len(subsets) > 1 and any(map(_split_of, files))):
        chosen = next((each for each in ([subset] if subset else ["main", "default"]) if each in subsets), None)
        if chosen is None:
            raise UserError(f"{location} has these subsets: {', '.join(subsets) or 'none'}. Set data.subset to match.")
        files = [name for name in files if name.startswith(f"{chosen}/")]
    for split in _HELD_OUT if held_out else (*_TRAIN, None):
        if found := [name for name in files if _split_of(name) == split]:
            return found
    if held_out:
        return []
    raise UserError(f"{location} has only held-out files. To train on one, name the file itself.")


def _split_of(name: str) -> str | None:
    words = re.split(r"[^a-z]+", name.lower())
    return next((split for split in (*_TRAIN, *_HELD_OUT) if split in words), None)
