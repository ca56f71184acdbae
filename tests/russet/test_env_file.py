"""A .env file is read however it was saved, and an error never shows a secret."""

import os

import pytest

from russet.errors import UserError
from russet.files.env_file import load_env_file, read_env_file

TEXT = '# R2\n\nexport R2_BUCKET = café  # ours\nR2_SECRET_ACCESS_KEY="a$b#c"\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_reads_the_same_however_it_was_saved_and_yields_to_the_shell(tmp_path, monkeypatch, encoding):
    (tmp_path / ".env").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert read_env_file(tmp_path / ".env") == {"R2_BUCKET": "café", "R2_SECRET_ACCESS_KEY": "a$b#c"}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {"R2_BUCKET": "shell"})
    load_env_file()
    assert os.environ == {"R2_BUCKET": "shell", "R2_SECRET_ACCESS_KEY": "a$b#c"}


@pytest.mark.parametrize(
    "line", ["hunter2", "KEY: hunter2", 'KEY="hunter2', "KEY=\u201chunter2\u201d", "R2_BUCKET=hunter2"]
)
def test_a_bad_line_is_named_and_not_shown(tmp_path, line):
    (tmp_path / ".env").write_text(f"{TEXT}\n{line}\n")
    with pytest.raises(UserError, match="line 6") as raised:
        read_env_file(tmp_path / ".env")
    assert "hunter2" not in str(raised.value)


def test_a_quoted_value_may_span_lines_and_a_bare_name_sets_nothing(tmp_path):
    (tmp_path / ".env").write_text("# A='\nKEY=\"one\nB=\\\"two\\\"\" # it's\n  BARE\nC=it's\nD='${C}'\nC=it's")
    assert read_env_file(tmp_path / ".env") == {"KEY": 'one\nB="two"', "C": "it's", "D": "${C}"}


def test_an_unclosed_quote_is_refused_even_if_a_later_line_has_one(tmp_path, caplog):
    (tmp_path / ".env").write_text('A=1\nKEY="hunter2\nB="2"\nC=3\n')
    with pytest.raises(UserError, match=r"line 2: .*not closed"):
        read_env_file(tmp_path / ".env")
    assert caplog.text == ""
