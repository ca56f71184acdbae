"""The manual says what the code does."""

import re

import orjson
import pytest

from russet.monitoring.alerts import ALERTS
from russet.monitoring.diagnosis import KINDS
from russet.monitoring.exporter import HELP
from russet.queues.verdicts import MEANINGS, Verdict
from russet.recipe.schema import KEYS
from tests.support.runs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
