import numpy as np
import pytest

from nopad import Ragged
from nopad.decoding import CTCDecoder
from nopad.io import FormatError


def decode(decoder, logits, **options):
    return decoder(Ragged.from_list([logits]), **options)[0]


@pytest.mark.parametrize(
    ("labels", "text"),
    [
        (["▁caf", "<0xC3>", "<0xA9>"], "café"),
        (["▁a", "<0x20>", "<0xF0>", "<0x9F>", "<0x98>", "<0x80>"], "a 😀"),
        (["▁a", "<0xE4>", "b", "<0xA9>"], "a\ufffdb\ufffd"),
        (["Ġthe", "Ġcaf", "Ã", "©"], "the café"),
        (["a", "Ġ", "ä\u00b8", "Ń"], "a 中"),
        (["Ġ", "o", "|", "ż"], "Ġo ż"),
        (["the", "c@@", "at"], "the cat"),
        (["我", "用", "c@@", "at"], "我用cat"),
        (["the</w>", "c", "at</w>"], "the cat"),
    ],
)
def test_labels_give_their_text(labels, text):
    decoder, logits = CTCDecoder(["<pad>", *labels]), 30 * np.eye(len(labels) + 1)[1:]
    (best,) = decode(decoder, logits)
    assert best.text == " ".join(word.text for word in best.words) == text
    if "\ufffd" not in text:
        assert decode(decoder, logits, hotwords=[text])[0].hotword_score == 8
        (aligned,) = decoder.align(Ragged.from_list([logits]), [text])
        assert [word[:3] for word in aligned.words] == [word[:3] for word in best.words]


@pytest.mark.parametrize("line", ["  1", " \t1", " 1", "\u00a0 1", "\u3000\t1"])
def test_a_label_that_is_a_space_may_have_an_id(line, tmp_path):
    (path := tmp_path / "tokens.txt").write_text(f"<blk> 0\n{line}\na 2\n, 3\n", "utf-8")
    assert decode(CTCDecoder(path), 9 * np.eye(4)[[2, 3, 1, 2]])[0].text == "a, a"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("tokens.csv", "<blk>,0\n|,1\na,2\n", "line 1, .* CSV"),
        ("tokens.txt", "id;label\n0;<blk>\n1;a\n", "line 2, .* CSV"),
        ("tokens.txt", '"<blk>"\n"|"\n"a"\n', "line 1, .* CSV"),
        ("tokens.txt", "<blk> 0\n| 1\n\nzed\n", "line 4, 'zed', is not a label and its id"),
        ("tokens.txt", "<blk> 0\na 1\nb 1\n", "line 3, .* each once"),
        ("tokens.txt", "<blk>\na\nb c\n", "line 3, .* several fields"),
        ("tokens.txt", "\n", "no labels"),
        ("vocab", '{"<pad>":0,"a":1}', "looks like JSON"),
        ("vocab.txt", '[\n  "",\n  "a"\n]', "looks like JSON"),
        ("vocab.json", "null", "a vocabulary is a list"),
        ("vocab.json", '"abc"', "a vocabulary is a list"),
        pytest.param("vocab.json", "[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_file_that_is_no_vocabulary_is_refused(name, text, message, tmp_path):
    (tmp_path / name).write_text(text, "utf-8")
    with pytest.raises(FormatError, match=f"{name}: .*{message}"):
        CTCDecoder(tmp_path / name)


SAVINGS = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: f"\ufeff{text}",
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n"),
    "trailing spaces": lambda text: text.replace("\n", " \n"),
    "no last newline": str.rstrip,
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_files_as_people_save_them(saving, tmp_path, rng):
    def saved(name, text):
        (tmp_path / name).write_bytes(SAVINGS[saving](text).encode())
        return tmp_path / name

    logits, words = rng.standard_normal((12, 4)), ["a", "é", "aé"]
    decoder = CTCDecoder(["", "|", "a", "é"], n_best=5, lexicon=words)
    expected = decode(decoder, logits, hotwords={"aé": 8, "a é": 2.5})
    lexicon, hotwords = saved("words", "a\né\naé\n"), saved("hotwords", "aé\na é\t2.5\n")
    for vocabulary in (
        saved("labels.txt", "<pad>\n|\na\né\n"),
        saved("tokens.txt", "a 2\n<blk> 0\n| 1\né 3\n"),
        saved("vocab.json", '{"a": 2,\n"<pad>": 0,\n"|": 1, "é": 3}\n'),
    ):
        decoder = CTCDecoder(vocabulary, n_best=5, lexicon=lexicon)
        assert decode(decoder, logits, hotwords=hotwords) == expected
