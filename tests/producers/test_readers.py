import gzip
import os
from http.server import BaseHTTPRequestHandler

import orjson
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from russet.environments.gsm8k import Gsm8k
from russet.errors import UserError
from russet.producers.config import DataSection
from russet.producers.readers import read_prompts
from russet.producers.sources import find_files, held_out_prompts
from tests.support.runs import russet
from tests.support.s3 import serving
from tests.support.tiny import write_rows

TEXT = '{"prompt": "Café: 2 × 9?", "answer": "18"}\n{"prompt": "Half?", "answer": "0.5", "level": 1}\n'  # noqa: RUF001
ROWS = [orjson.loads(line) for line in TEXT.splitlines()]


def read(path, data=None, skip=False):
    if data is not None:
        path.write_bytes(data)
    return [orjson.loads(line) for line in read_prompts([path], Gsm8k(), skip, "--skip-invalid")]


@pytest.mark.parametrize(
    "data",
    [
        *(TEXT.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")),
        TEXT.replace("\n", "\r\n\r\n").encode(),
        TEXT.replace('"prompt"', '"Question "').replace('"answer"', '"ANSWER"').encode(),
        TEXT.replace('"18"', "18.0").replace('"0.5"', "5e-1").encode(),
        gzip.compress(TEXT.encode(), mtime=0),
    ],
    ids=range(10),
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, data):
    assert read(tmp_path / "p.jsonl", data) == ROWS


def test_a_huge_whole_number_keeps_its_digits(tmp_path):
    assert read(tmp_path / "p.jsonl", b'{"prompt": "?", "answer": 1%s1}' % (b"0" * 30))[0]["answer"] == f"1{'0' * 30}1"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "?", "answer": " "}', "the answer is empty"),
        ('{"prompt": "?", "answer": null}', "the answer is empty"),
        ('{"prompt": "?", "answer": NaN}', "the answer is empty"),
        ('{"prompt": "?", "answer": "many"}', "not a number"),
        ('{"prompt": "?", "answer": true}', "Give text or a number"),
        ('{"text": "?", "answer": "1"}', "there is no prompt"),
        ('{"prompt": [{"role": "user"}], "answer": "1"}', "lacks its `role` or `content`"),
        ('{"prompt": "?", "answer": "1", "Answer": "2"}', "letter case"),
        ('{"prompt": "\\ud800", "answer": "1"}', "cannot be stored"),
        ('{"prompt": "?", "ans', "not JSON"),
        ("[1]", "not an object"),
        ("[" * 100_000, "nested over 32"),
        ('{"prompt": "?", "answer": "1", "x": ' + "[" * 40 + "]" * 40 + "}", "nested over 32"),
        ("x" * (3 << 20), "over 1 MB"),
    ],
    ids=range(14),
)
def test_a_bad_row_is_refused_by_its_line_or_skipped_on_request(tmp_path, line, cause):
    data = f"{TEXT}\n{line}\n{TEXT}".encode()
    with pytest.raises(UserError, match=f"p.jsonl, line 4: .*{cause}.*--skip-invalid"):
        read(tmp_path / "p.jsonl", data)
    assert read(tmp_path / "p.jsonl", skip=True) == ROWS * 2


@pytest.mark.parametrize(
    ("name", "data"),
    [("p.jsonl", b""), ("p.parquet", b"PAR1"), ("p.jsonl.gz", gzip.compress(TEXT.encode())[:-9])],
    ids=range(3),
)
def test_an_empty_or_broken_file_is_refused_by_name(tmp_path, name, data):
    with pytest.raises(UserError, match=name):
        read(tmp_path / name, data)


def test_a_folders_test_split_is_held_out_and_a_lone_file_has_none(tmp_path):
    train, test = write_rows(tmp_path / "train.jsonl", ROWS[:1]), write_rows(tmp_path / "test.jsonl", ROWS[1:])
    assert find_files(str(tmp_path)) == [train]
    assert held_out_prompts(DataSection(path=str(tmp_path)), Gsm8k(), 5) == ROWS[1:]
    assert held_out_prompts(DataSection(path=str(train)), Gsm8k(), 5) == []
    assert held_out_prompts(DataSection(eval_path=str(test)), Gsm8k(), 5) == ROWS[1:]


def test_a_hub_data_set_laid_out_like_gsm8k_gives_its_main_training_split(tmp_path):
    files = {}
    for name in ("main/train", "main/test", "socratic/train", "socratic/test"):
        pq.write_table(pa.table({"question": [name], "answer": ["So.\n#### 4"]}), tmp_path / "table")
        files[f"{name}-00000-of-00001.parquet"] = (tmp_path / "table").read_bytes()

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            info = {"id": "openai/gsm8k", "sha": "a" * 40, "siblings": [{"rfilename": name} for name in files]}
            body = files.get(self.path.partition("a" * 40 + "/")[2]) or orjson.dumps(info)
            self.send_response(200 if "openai/gsm8k" in self.path else 404)
            for name, value in {"Content-Length": len(body), "ETag": '"e"', "X-Repo-Commit": "a" * 40}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with serving(Hub) as endpoint:
        env = os.environ | {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "hub")}
        found, missing = (russet("enqueue", name, "--dry-run", env=env) for name in ("openai/gsm8k", "openai/nothing"))
    assert found.stdout == '{"prompt":"main/train","answer":"So.\\n#### 4"}\n', found.stderr
    assert missing.returncode == 2
    assert "no data set of that name" in missing.stderr
