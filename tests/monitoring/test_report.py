"""The HTML report and its charts."""

import html
import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from benchmarks.monitoring import made_up_run
from russet.monitoring.charts import BOTTOM, LEFT, MAX_POINTS, RIGHT, TOP, lay_out_chart
from russet.monitoring.report import render_report
from russet.queues.summary import Summary

HOSTILE = ["<script>alert(1)</script>", "[/bold]", 'a"b\\', '</pre><img src=x onerror="alert(2)">{{ 7*7 }}&amp;']


class Page(HTMLParser):
    """The tags, attributes and text of an HTML page."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(attributes)

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def hostile():
    """Return a report in which every text from a worker or a model looks like markup."""
    summary, metrics, samples = made_up_run(workers=4, steps=20)
    for worker, text in zip(summary.workers, HOSTILE, strict=True):
        worker.name = worker.engine = worker.problem = text
        worker.tokens_by_fate = summary.work.tokens_by_length["8"] = {"trained": 1}
    for row in samples:
        row |= {"prompt": [{"role": "user", "content": HOSTILE[0]}], "completion": HOSTILE[3], "outcome": HOSTILE[0]}
    for row in metrics:
        row["outcomes"] = {HOSTILE[0]: 1.0}
    return render_report(summary.model_copy(update={"state": "failed", "reason": HOSTILE[3]}), metrics, samples)


def test_what_workers_and_models_wrote_stays_text_and_nothing_is_fetched(hostile):
    page = Page(hostile)
    assert not page.tags & {"script", "img", "iframe"}
    assert [value for name, value in page.attributes if name in ("src", "href") or name.startswith("on")] == ["data:,"]
    assert all(text in page.text for text in HOSTILE)


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_it_opens_offline_in_chromium_with_nothing_on_the_console(hostile, tmp_path):
    def opened(source):
        (tmp_path / "report.html").write_text(source)
        flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
        flags += " disable-sync enable-logging=stderr dump-dom" + (" no-sandbox" if os.geteuid() == 0 else "")
        command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
        command += ["--host-resolver-rules=MAP * ~NOTFOUND", (tmp_path / "report.html").as_uri()]
        return subprocess.run(command, capture_output=True, text=True, timeout=100, check=True)

    result = opened(hostile)
    assert "CONSOLE" not in result.stderr
    assert html.escape(HOSTILE[0]) in result.stdout
    assert "CONSOLE" in opened(hostile.replace("</body>", "<script>1</script></body>")).stderr


@pytest.mark.parametrize("order", [[0, 25, 50, 75, 100], [25, 0, 100, 50, 75]], ids=str)
def test_it_has_the_curves_the_drops_and_answers_from_early_and_late_in_whatever_order_evaluations_ended(order):
    summary, metrics, samples = made_up_run(workers=2, steps=100)
    samples.sort(key=lambda row: order.index(row["step"]) if row["held_out"] else 0)
    text = Page(render_report(summary, metrics, samples)).text
    for part in ("Reward", "Held-out score", "Entropy", "Gradient norm", "Delta size", "stale", "worker 1"):
        assert part in text
    assert text.index("Early") < text.index("Step 0, held out") < text.index("Late") < text.index("Step 100, held out")


def test_a_run_with_no_step_or_no_folder_still_has_a_report():
    assert "no step yet" in render_report(Summary(run="r"), [], [])
    assert "made from Redis" in render_report(Summary(run="r"), None, [])


@pytest.mark.parametrize("values", [[0.0], [0.5] * 3, [-3, 1e-9, float("nan"), 4e9], [-1, -1], list(range(5000))])
def test_a_line_has_few_points_and_stays_inside_its_frame(values):
    (line,) = lay_out_chart("t", "a", {"": list(enumerate(values))}).lines
    assert 0 < len(line.points) <= MAX_POINTS
    assert all(LEFT <= x <= RIGHT and TOP <= y <= BOTTOM for x, y in line.points)
