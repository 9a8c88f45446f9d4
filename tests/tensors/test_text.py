import gzip

import pytest

from nopad.io import FormatError
from nopad.tensors.text import read_json, read_lines, read_text

TEXT = "Zoë\n\na\u2028b\n"


@pytest.fixture
def saved(tmp_path):
    def saved(data):
        (path := tmp_path / "file").write_bytes(data)
        return path

    return saved


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
def test_utf_8_as_people_save_it(encoding, newline, saved):
    data = TEXT.replace("\n", newline).encode(encoding)
    assert read_text(saved(data)) == TEXT
    assert read_lines(saved(data)) == read_lines(saved(gzip.compress(data))) == TEXT.split("\n")


@pytest.mark.parametrize("read", [read_text, read_lines, read_json])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a\nZoë".encode("cp1252"), r"\(line 2\)"),
        ("a".encode("utf-16"), r"\(line 1\)"),
        ("a".encode("utf-16-le"), "NUL characters"),
    ],
)
def test_another_encoding_is_named(read, data, message, saved):
    with pytest.raises(FormatError, match=f"file: it is not UTF-8 .*{message}"):
        read(saved(data))


def test_a_damaged_corpus_is_named(saved):
    with pytest.raises(FormatError, match="line 4 starts with a byte-order mark"):
        read_lines(saved(2 * TEXT.encode("utf-8-sig")))
    with pytest.raises(FormatError, match="file: its gzip data is truncated"):
        read_lines(saved(gzip.compress(TEXT.encode())[:-9]))


@pytest.mark.parametrize("data", [b"{", b"[" * 10**6, b"1" * 10**4], ids=["cut", "deep", "long"])
def test_bad_json_is_named(data, saved):
    with pytest.raises(FormatError, match=r"file: .*JSON"):
        read_json(saved(data))
