import io
import tarfile

import orjson
import pytest

from russet.environments.builtin.search import Search
from russet.environments.config import EnvSection
from russet.environments.hosting.client import RemoteRetriever
from russet.environments.hosting.server import serve_environment
from russet.environments.protocol import (
    BadPrompt,
    Episode,
    Grade,
    Observation,
    Unavailable,
    checked_grade,
    checked_step,
)
from russet.environments.retrieval.index import Index, build_index
from russet.environments.retrieval.index_cache import cached_index, pack_index
from russet.producers.prompts.readers import read_passages, read_prompts
from russet.producers.prompts.rows import Columns
from tests.support.data import public
from tests.support.tasks import small_index

CONFIG, ROW = EnvSection(name="search"), {"prompt": "?", "answer": ["The Red Fox", "Vulpes vulpes", "3.5"]}


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return small_index(tmp_path_factory.mktemp("index"))


@pytest.mark.parametrize(
    ("completion", "grade"),
    [
        ("<answer> a red  fox! </answer>", (1, "right")),
        ("<answer>dog</answer> no, <answer>\u201cVULPES vulpes\u201d</answer>", (1, "right")),
        ("<answer>red fox</answer> no, <answer>dog</answer>", (0, "wrong")),
        ("<answer>fox</answer>", (0, "wrong")),
        ("<answer>3.5.</answer>", (1, "right")),
        ("<answer>35</answer>", (0, "wrong")),
        ("<answer> </answer>", (0, "blank")),
        ("red fox", (0, "no_answer")),
        ("<search>x</search><information><answer>red fox</answer></information>", (0, "no_answer")),
        ("<answer>red fox</answer><tool_response><answer>dog</answer></tool_response>", (1, "right")),
    ],
)
def test_the_models_last_answer_must_match_any_gold(completion, grade):
    assert checked_grade(Search(CONFIG, None), ROW, completion) == Grade(*grade)


def test_a_list_of_golds_written_as_text_is_refused():
    with pytest.raises(BadPrompt, match="golden_answers"):
        Search(CONFIG, None).check({"answer": "['Paris', 'City of Paris']"})


def test_shaping_pays_for_searching_answering_and_overlap_and_less_than_a_right_answer():
    shaped, search = Search(EnvSection(name="search", shaping=0.6), None), "<search>fox</search>"
    replies = [
        "no",
        search,
        f"{search}<answer>no</answer>",
        f"{search}<answer>grey fox</answer>",
        "<answer>3.5</answer>",
    ]
    assert [checked_grade(shaped, ROW, each).reward for each in replies] == pytest.approx([0, 0.2, 0.4, 0.5, 1])


@pytest.mark.parametrize(
    ("turn", "told"),
    [
        ("<search>hunting foxes</search>", "[1] Foxes: The fox hunts at night."),
        (
            '<tool_call>{"name": "search", "arguments": {"query": "fox"}}</tool_call>',
            "[1] Foxes: The fox hunts at night.",
        ),
        ('<|tool_call_start|>[search(query="fox")]<|tool_call_end|>', "[1] Foxes: The fox hunts at night."),
        ("<search>zebra</search>", "Nothing was found."),
        ('<tool_call>{"name": "search", "argu', "That is not a call to search with a query."),
    ],
)
def test_a_call_in_any_format_is_answered_unless_it_is_the_last_turn(index, turn, told):
    results = checked_step(Search(CONFIG, index), ROW, [Episode([turn], last=False), Episode([turn], last=True)])
    assert results == [Observation(told, "tool"), Grade(0, "no_answer")]


@pytest.mark.parametrize(
    "query",
    ["-fox", "NOT fox", "fox AND zebra", 'title:"fox', "fox* OR (", "+zebra fox^9~", "\ud800\0 fox", "fox " * 10**5],
    ids=range(8),
)
def test_a_query_is_only_ever_words(index, query):
    assert [passage.id for passage in index.search(query, 5)] == ["a"]
    assert index.search("*", 5) == []


def test_xquad_recall_at_5_and_the_shared_retriever_returns_the_same_passages(tmp_path):
    path = public("xquad/xquad.en.json")
    assert build_index(read_passages([path], "", False), tmp_path).passages == 240
    search = Search(CONFIG, Index(tmp_path))
    rows = [orjson.loads(line) for line in read_prompts([path], search, Columns(), False, "")]
    found = [search.retriever.search(row["prompt"], 5) for row in rows]
    hits = [row["context"].strip() in [each.text for each in top] for row, top in zip(rows, found, strict=True)]
    assert (len(hits), sum(hits) / len(hits) >= 0.95) == (1190, True), sum(hits)
    with serve_environment(search, "127.0.0.1:0", "key") as url:
        config = EnvSection(name="search", retriever_url=url)
        shared = RemoteRetriever(config, "key")
        assert [shared.search(row["prompt"], 5) for row in rows] == found
        with pytest.raises(Unavailable, match="another index"):
            RemoteRetriever(config, "key", "0" * 32).search("fox", 1)


def test_a_fetched_index_is_checked_kept_and_makes_way_for_another(tmp_path, monkeypatch):
    monkeypatch.setenv("RUSSET_CACHE", str(tmp_path / "cache"))
    packed = {}
    for name in ("first", "second"):
        digest = small_index(tmp_path / name).digest
        pack_index(tmp_path / name, file := io.BytesIO())
        packed[digest] = file.getvalue()
    first, second = packed

    def fetch(digest, data, limit=10**9):
        return cached_index(digest, len(data), limit, lambda path: path.write_bytes(data))

    with tarfile.open(fileobj=(escaping := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("../../escaped"))
    for bad in (packed[second], packed[first][:2000], escaping.getvalue()):
        with pytest.raises(Unavailable, match="cannot be unpacked"):
            fetch(first, bad)
    assert not list(tmp_path.rglob("escaped"))
    fetch(first, packed[first])
    kept = fetch(first, b"never read")
    fetch(second, packed[second], limit=len(packed[second]))
    assert [path.name for path in (tmp_path / "cache" / "indexes").iterdir() if path.is_dir()] == [second]
    assert kept.search("fox", 1)[0].id == "a"
