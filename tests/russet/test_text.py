"""Text is read in whatever encoding it was saved, or refused by its line."""

import io

import pytest

from russet.files.text import PREFIX_BYTES, BadFile, TextReader

UTF_FORMS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be")


def decoded(data):
    return TextReader(io.BytesIO(data)).read(len(data) + 1)


@pytest.mark.parametrize("encoding", UTF_FORMS)
@pytest.mark.parametrize(
    "text", ["prompt,answer\nπ≈3.14,1\n", "KEY=Ünïcödé", "KEY=!@#$%^&*()x\n", "prompt\n今天早上的天气怎么样\n"]
)
def test_a_short_file_of_symbols_is_not_taken_for_another_encoding(text, encoding):
    assert decoded(text.encode(encoding)) == text


@pytest.mark.parametrize("text", ["prompt,answer\n½ + ¼,1\n", "KEY=café", "prompt\n„Spaß“\n"])
def test_a_short_file_in_windows_1252_is_read(text):
    assert decoded(text.encode("cp1252")) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("shift", [1, 2, 3])
def test_a_prefix_that_ends_inside_a_character_does_not_change_the_encoding(encoding, shift):
    text = "prompt,answer\n" + "x" * shift + "😀" * (PREFIX_BYTES // 4) + ",1\n"
    assert decoded(text.encode(encoding)) == text


def test_utf8_after_a_prefix_of_plain_ascii_is_read():
    text = "a,b\n" * PREFIX_BYTES + "café,π\n"
    assert decoded(text.encode()) == text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a,b\r\n" * PREFIX_BYTES + b"caf\xe9,1\n", f"line {PREFIX_BYTES + 1}: it has bytes that are not UTF-8"),
        ("a,b\n“π”,1\n".encode() + b"caf\xe9,1\n", "line 3: it has bytes that are not UTF-8"),
        (b"a,b\ncaf\xe9,1\n" + "café,1\n".encode(), "line 3: it is UTF-8, and other lines are not"),
        (("a,b\n" * PREFIX_BYTES).encode("utf-16") + b"x", f"line {PREFIX_BYTES + 1}: .* not UTF-16"),
    ],
    ids=["after the prefix", "no encoding fits", "two files joined", "cut short"],
)
def test_text_in_another_encoding_is_refused_by_its_line_with_a_cure(data, message):
    with pytest.raises(BadFile, match=f"{message}.*Save the whole file as UTF-8"):
        decoded(data)
