"""`NgramModel` against KenLM's scores, from every kind of file."""

import json
import pickle

import numpy as np
import pytest

from nopad.decoding import NgramModel
from tests.ngram.arpa_files import SAMPLES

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
