"""`NgramModel` against KenLM's scores, from every kind of file."""

import gzip
import json
import pickle

import numpy as np
import pytest

from nopad.decoding import NgramModel
from nopad.io import FormatError
from nopad.ngram import source
from tests.ngram.arpa_files import SAMPLES, piped

RECORDED = json.loads((SAMPLES / "scores.json").read_text("utf-8"))
FILES = ["small.arpa", "probing.bin", "trie.bin", "trie-quantized.bin"]
TEXT = RECORDED["sentences"][1]["text"]


@pytest.mark.parametrize("name", FILES)
def test_scores_are_those_of_kenlm(name):
    lm = NgramModel.load(str(SAMPLES / name))
    assert lm.order == 4
    for sentence in RECORDED["sentences"]:
        scores = lm.scores(sentence["text"].split())
        np.testing.assert_allclose(scores, sentence["log10"][name], rtol=3e-7)


@pytest.mark.parametrize("name", RECORDED["other_writers"])
def test_files_of_other_writers(name):
    lm = NgramModel.load(SAMPLES / name)
    for sentence in RECORDED["other_writers"][name]["sentences"]:
        np.testing.assert_allclose(lm.scores(sentence["text"]), sentence["log10"], rtol=3e-7)


@pytest.mark.parametrize("name", FILES)
def test_a_pickle_needs_no_file(name, tmp_path):
    (path := tmp_path / name).write_bytes((SAMPLES / name).read_bytes())
    pickled = pickle.dumps(NgramModel.load(path))
    path.unlink()
    assert b"nopad.ops" not in pickled
    assert b"nopad.decoding." not in pickled
    expected = NgramModel.load(SAMPLES / name).scores(TEXT)
    np.testing.assert_array_equal(pickle.loads(pickled).scores(TEXT), expected)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("name", FILES)
def test_a_file_may_come_through_a_pipe(name, pack, monkeypatch, caplog):
    monkeypatch.setattr(source, "_SECONDS_PER_REPORT", 0)
    data = pack((SAMPLES / name).read_bytes())
    with piped(data) as path:
        scores = NgramModel.load(path).scores(TEXT)
    assert f"Loading {path}: 0 MB" in caplog.messages
    np.testing.assert_array_equal(scores, NgramModel.load(SAMPLES / name).scores(TEXT))
    with piped(data[:-20]) as path, pytest.raises(FormatError, match=r"truncated|line \d"):
        NgramModel.load(path)


def test_a_model_too_large_for_the_machine_is_refused_from_its_header():
    header = b"\\data\\\nngram 1=99999999999999999\n\\1-grams:\n"
    with piped(header) as path, pytest.raises(MemoryError, match="does not fit"):
        NgramModel.load(path)


@pytest.mark.parametrize("name", FILES)
def test_equal_contexts_have_equal_states(name):
    lm = NgramModel.load(SAMPLES / name)

    def state(text):
        return lm._walk(lm._begin_state, [*map(lm._id_of, text.split())])[1].tolist()

    assert state("GOOD LUCK WITH YOUR") == state("NO SUCH LUCK WITH YOUR") != state("WITH YOUR")


def test_misuse_is_named(tmp_path):
    with pytest.raises(TypeError, match="words must be strings, but one is 3"):
        NgramModel.load(SAMPLES / "trie.bin").scores([3])
    with pytest.raises(TypeError, match=r"NgramModel\.load\(path\)"):
        NgramModel(SAMPLES / "trie.bin")
    with pytest.raises(FileNotFoundError):
        NgramModel.load(tmp_path / "absent.arpa")


def test_it_needs_no_torch(run_python):
    code = "import sys, nopad; nopad.decoding.NgramModel.load(sys.argv[1]).scores('A')\n"
    assert (
        run_python("-c", code + "print('torch' in sys.modules)", SAMPLES / "trie.bin") == "False\n"
    )
