import runpy
import shutil
import sys
from pathlib import Path

import pytest

from tests.conformance.models import stored
from tests.conformance.recording import OURS

TAGGER = OURS / "models/tagger"
WORDS, TAGS = (stored(TAGGER / "io.npz", name) for name in ("in_words", "out_0"))
FIRST = ord("一")


@pytest.fixture
def segment(tmp_path, monkeypatch, capsys):
    """The recorded tagger as LAC: id k is character FIRST + k, and even tags start words."""
    shutil.copytree(TAGGER / "model", tmp_path / "model")
    (tmp_path / "conf").mkdir()
    dictionaries = {
        "word": ["0\tOOV", *[f"{k}\t{chr(FIRST + k)}" for k in range(1, WORDS.values.max() + 1)]],
        "tag": [f"{k}\t-{'BI'[k % 2]}" for k in range(TAGS.values.max() + 1)],
        "q2b": ["no pair"],
    }
    for name, lines in dictionaries.items():
        (tmp_path / f"conf/{name}.dic").write_text("\n".join(lines), "utf-8")

    def run(data, *options):
        (tmp_path / "text").write_bytes(data)
        monkeypatch.setattr(sys, "argv", ["", str(tmp_path), str(tmp_path / "text"), *options])
        runpy.run_path(str(Path(__file__).parents[2] / "examples/segment.py"), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r"), ("gb18030", "\n")],
)
def test_words_start_where_paddles_tags_say(segment, encoding, newline):
    expected = [
        "".join(
            " " * int(tag % 2 == 0) + chr(FIRST + k) for (k,), (tag,) in zip(ids, tags, strict=True)
        ).strip()
        for ids, tags in zip(WORDS, TAGS, strict=True)
    ]
    text = newline.join(["", *(line.replace(" ", "") for line in expected)])
    options = ["--encoding", encoding] if "utf-8" not in encoding else []
    assert segment(text.encode(encoding), *options) == ["", *expected]


def test_another_encoding_is_named(segment, capsys):
    with pytest.raises(SystemExit):
        segment("中文".encode("gb18030"))
    assert "pass --encoding" in capsys.readouterr().err
