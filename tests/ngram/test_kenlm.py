"""KenLM's binary files: mapped or copied, and damaged."""

import mmap
import struct

import numpy as np
import pytest

from nopad.decoding import NgramModel
from nopad.io import FormatError
from nopad.ngram.tables import unigram_scores
from tests.ngram.arpa_files import SAMPLES

FILES = {
    name: (SAMPLES / name).read_bytes()
    for name in ["probing.bin", "trie.bin", "trie-quantized.bin"]
}
ARPA_LINES = [line.split("\t") for line in (SAMPLES / "small.arpa").read_text("utf-8").split("\n")]
NGRAMS = [fields[1] for fields in ARPA_LINES if len(fields) > 1]
TEXT = " ".join(NGRAMS[::20])


@pytest.fixture
def load(tmp_path):
    def load(data):
        (path := tmp_path / "model").write_bytes(data)
        return NgramModel.load(path)

    return load


def _changed(data, at, new):
    return data[:at] + new + data[at + len(new) :]


@pytest.mark.parametrize("name", FILES)
def test_a_read_only_file_is_mapped(name, tmp_path):
    (path := tmp_path / name).write_bytes(FILES[name])
    path.chmod(0o444)
    lm = NgramModel.load(path)
    assert isinstance(lm._ngrams.data.base.obj, mmap.mmap)
    assert lm.scores(TEXT).tolist() == NgramModel.load(SAMPLES / name).scores(TEXT).tolist()


@pytest.mark.parametrize("name", FILES)
def test_a_model_outlives_the_rewriting_of_its_file(name, load, tmp_path):
    lm = load(FILES[name])
    before = lm.scores(TEXT).tolist()
    (tmp_path / "model").write_bytes(bytes(len(FILES[name])))
    assert lm.scores(TEXT).tolist() == before


@pytest.mark.parametrize("name", ["probing.bin", "trie.bin"])
def test_every_ngram_scores_as_in_the_arpa_file(name):
    text, arpa = " ".join(NGRAMS), NgramModel.load(SAMPLES / "small.arpa")
    scores = NgramModel.load(SAMPLES / name).scores(text)
    np.testing.assert_allclose(scores, arpa.scores(text), rtol=3e-7)


@pytest.mark.parametrize("name", [*FILES, "small.arpa"])
def test_the_scores_read_for_a_lexicon_are_those_of_each_word_alone(name, tmp_path):
    (path := tmp_path / name).write_bytes((SAMPLES / name).read_bytes())
    path.chmod(0o444)
    lm = NgramModel.load(path)
    alone = [lm.scores([word], begin=False, end=False)[0] for word in lm._words]
    assert unigram_scores(lm._ngrams)[[*map(lm._id_of, lm._words)]].tolist() == alone


@pytest.mark.parametrize("name", FILES)
def test_a_file_of_another_length_is_refused(name, load):
    data = FILES[name]
    for size in [*range(8, 160), *range(160, len(data), 2001), *range(len(data) - 20, len(data))]:
        with pytest.raises(FormatError, match=r"byte \d"):
            load(data[:size])
    with pytest.raises(FormatError, match=r"byte \d"):
        load(data + b"\n")


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("at", "new", "message"),
    [
        (49, b"4", "only complete files of KenLM's format version 5"),
        (60, struct.pack(">f", 1), "little-endian"),
        (96, b"\x09", "unknown kind: type 9"),
        (100, b"\0", "build_binary without -v"),
        (116, struct.pack("<Q", 2**50), "truncated or damaged"),
        (-3, b"~", r"word at byte \d+ does not match its hash"),
    ],
)
def test_damage_is_named_with_its_place(name, at, new, message, load):
    with pytest.raises(FormatError, match=message):
        load(_changed(FILES[name], at, new))


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("filler", [b"\0", b"\xff"], ids=["zeros", "ones"])
def test_a_lost_page_is_refused(name, filler, load):
    for at in range(4096, len(FILES[name]), 4096):
        with pytest.raises(FormatError, match=r"byte \d"):
            load(_changed(FILES[name], at, filler * 4096)[: len(FILES[name])])


@pytest.mark.parametrize("name", FILES)
def test_changed_bytes_are_refused_or_give_numbers(name, load, rng):
    data, refused = FILES[name], 0
    for at in [*range(88, 160), *rng.integers(160, len(data), 200)]:
        try:
            assert not np.isnan(load(_changed(data, at, rng.bytes(1))).scores(TEXT)).any()
        except FormatError:
            refused += 1
    assert refused > 100
