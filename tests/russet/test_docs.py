"""The manual says what the code does."""

import re

import orjson
import pytest

from russet.monitoring.alerts import ALERTS
from russet.monitoring.exporter import HELP
from russet.monitoring.findings import KINDS
from russet.queues.verdicts import MEANINGS, Verdict
from russet.recipe.schema import KEYS
from tests.support.runs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCE_FOLDERS = {"compose", "docs", "examples", "tests", *(path.parent.name for path in ROOT.glob("*/__init__.py"))}


def key_row(key):
    field = KEYS[key]
    default = "required" if field.is_required() else "unset" if field.default is None else None
    shown = default or f"`{orjson.dumps(field.default).decode().removesuffix('.0')}`"
    return f"| `{key}` | {shown} | {field.description} |"


def test_every_recipe_key_is_listed_with_its_default():
    rows = re.findall(r"^\| `.*", (ROOT / "docs" / "recipes.md").read_text(), re.MULTILINE)
    assert rows == [key_row(key) for key in KEYS]


def test_every_verdict_is_explained():
    text = (ROOT / "docs" / "workers.md").read_text()
    assert [verdict for verdict in Verdict if f"| `{verdict}` | {MEANINGS[verdict]} |" not in text] == []


def test_every_metric_finding_and_alert_is_listed():
    text = (ROOT / "docs" / "monitoring.md").read_text()
    wanted = [f"| `{name}` | {meaning} |" for name, meaning in HELP.items()]
    wanted += [f"`{name}`" for name in (*KINDS, *(alert.name for alert in ALERTS))]
    assert [each for each in wanted if each not in text] == []


def prose(page):
    """Return a page without its fenced blocks, where a `#` starts a comment and not a heading."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """Return the anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


def missing_paths(page):
    """Return the paths into the repository, the `python -m` modules, and the names "in" a file, that are not there."""
    text = page.read_text()
    # A path with a capital has a placeholder, and one with a hidden part is a file that the reader makes.
    paths = re.findall(r"(?<![\w./-])(?:[a-z_]+/)+(?:[a-z_][a-z_0-9.-]*[a-z0-9])?(?![\w./*-])", text)
    paths = [path for path in paths if path.endswith(".py") or path.partition("/")[0] in SOURCE_FOLDERS]
    paths += [module.replace(".", "/") + ".py" for module in re.findall(r"python -m (\w+\.[a-z_.]+)(?![\w.])", text)]
    missing = [path for path in paths if not (ROOT / path).exists()]
    for name, path in re.findall(r"`(\w+)` in `([\w/]+\.py)`", text):
        definition = rf"^\s*((class|def) {name}\b|{name}(:| =))"
        if path not in missing and not re.search(definition, (ROOT / path).read_text(), re.MULTILINE):
            missing.append(f"{name} in {path}")
    return missing


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_anchor_path_and_name_exists(page):
    assert broken_links(page) + missing_paths(page) == []


def test_dead_references_are_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A heading, here\n```sh\n# comment\npython -m benchmarks.gone\npython -m benchmarks.step\n```\n"
        "[1](#a-heading-here) [2](page.md#comment) [3](gone.md) `trainer/gone/` `gone/loop.py` `runs/demo`\n"
        "`Trainer` in `trainer/loop.py`, and `Group` in `trainer/loop.py`, which only imports it.\n"
    )
    assert broken_links(page) == ["page.md#comment", "gone.md"]
    assert missing_paths(page) == ["trainer/gone/", "gone/loop.py", "benchmarks/gone.py", "Group in trainer/loop.py"]
