import json
import math
import pickle

import numpy as np
import pytest
import torch
from scipy.special import softmax

from nopad.compat.pyctcdecode import Alphabet, BeamSearchDecoderCTC, build_ctcdecoder
from nopad.compat.pyctcdecode.language_model import MultiLanguageModel, load_unigram_set_from_arpa
from nopad.io import FormatError
from tests.decoding import reference
from tests.decoding.reference import spoken

LABELS = ["", " ", "a", "b"]
UNPRUNED = {"beam_width": 2000, "beam_prune_logp": -1e9, "token_min_logp": -1e9}


@pytest.mark.parametrize("boundary", [True, False])
def test_alpha_and_beta_keep_their_meaning(boundary, tiny_arpa, rng):
    decoder = build_ctcdecoder(LABELS, str(tiny_arpa), ["a", "ab"], 0.6, 0.9, -2.0, boundary)
    logits, expected = 2 * rng.standard_normal((5, 4)), {}
    for text, acoustic in reference.acoustic_scores(logits, LABELS).items():
        words = text.split()
        log10 = reference.log10_probability(words, boundary)
        log10 -= 2 * sum(word not in ("a", "ab") for word in words)
        rest = 0.9 * len(words) + 3 * words.count("b") + 3 * words.count("ba")
        expected[text] = pytest.approx((acoustic, acoustic + 0.6 * math.log(10) * log10 + rest))
    beams = decoder.decode_beams(logits, hotwords=["b ba"], hotword_weight=3, **UNPRUNED)
    assert {beam[0]: beam[3:] for beam in beams} == expected


def test_every_method_gives_its_layout(tiny_arpa):
    decoder, logits = build_ctcdecoder(LABELS, tiny_arpa), spoken("_aa_b _b_", LABELS, 20)
    text, _, frames, *scores = decoder.decode_beams(logits)[0]
    assert (text, frames) == ("ab b", [("ab", (1, 5)), ("b", (7, 8))])
    assert decoder.decode(logits) == decoder.decode(softmax(logits, 1)) == text
    assert decoder.decode_batch(None, [logits, logits[:0], logits[:2]]) == [text, "", "a"]
    assert decoder.decode_beams_batch(None, [logits]) == [[(text, frames, *scores)]]
    assert decoder.decode_batch(None, []) == []
    assert b"nopad.ops" not in (pickled := pickle.dumps(decoder))
    assert pickle.loads(pickled).decode_beams(logits)[0][2:] == (frames, *scores)


@pytest.mark.parametrize(("margin", "frames"), [(-10, (0, 3)), (-1, (1, 2))])
def test_word_frames_follow_the_lightest_surviving_path(margin, frames):
    logits = np.log(
        np.array([[0.9, 0, 0.1, 0], [0, 0, 1, 0], [0.9, 0, 0.1, 0], [1, 0, 0, 0]]) + 1e-9
    )
    assert build_ctcdecoder(LABELS).decode_beams(logits, beam_prune_logp=margin)[0][2] == [
        ("a", frames)
    ]


def test_the_language_model_module(tiny_arpa):
    assert load_unigram_set_from_arpa(tiny_arpa) == {"a", "b", "ab", "bab"}
    with pytest.raises(NotImplementedError, match="reads one model"):
        MultiLanguageModel([])


def test_thresholds_prune():
    decoder, logits = build_ctcdecoder(LABELS), np.log([[0.001, 0.001, 0.9, 0.098]])
    for options, texts in [
        ({}, ["a", "b"]),
        ({"token_min_logp": -8}, ["a", "b", ""]),
        ({"token_min_logp": 0}, ["a"]),
        ({"beam_prune_logp": -2}, ["a"]),
        ({"beam_width": 1}, ["a"]),
    ]:
        assert [beam[0] for beam in decoder.decode_beams(logits, **options)] == texts


def test_a_state_carries_the_context_on(tiny_arpa):
    decoder = build_ctcdecoder(LABELS, tiny_arpa, alpha=1, beta=0, lm_score_boundary=False)
    state = decoder.decode_beams(spoken("a", LABELS, 30))[0][1]
    *_, acoustic, total = decoder.decode_beams(spoken("b", LABELS, 30), lm_start_state=state)[0]
    assert total - acoustic == pytest.approx(math.log(10) * reference.NGRAMS["a b"][0])
    with pytest.raises(TypeError, match="this decoder's"):
        build_ctcdecoder(LABELS, tiny_arpa).decode(np.zeros((1, 4)), lm_start_state=state)


@pytest.mark.parametrize(
    ("given", "labels", "is_bpe"),
    [
        (["<pad>", "<unk>", "|", "a"], ["", "⁇", " ", "a"], False),
        ([" ", "a"], [" ", "a", ""], False),
        (["a", "_"], ["a", ""], False),
        (["[UNK]", "a", "##b"], ["▁⁇▁", "▁a", "b", ""], True),
        (["[CLS]", "##b"], ["[CLS]", "b", ""], True),
    ],
)
def test_alphabets(given, labels, is_bpe):
    alphabet = Alphabet.build_alphabet(given)
    assert (alphabet.labels, alphabet.is_bpe) == (labels, is_bpe)


def test_subwords():
    labels = ["", "▁a", "b", "<unk>"]
    logits = spoken(["▁a", "b", "<unk>", "b", "▁a"], labels)
    assert build_ctcdecoder(labels).decode(logits) == "ab ⁇ b a"


def test_the_saved_folder(tiny_arpa, tmp_path, rng):
    decoder, logits = build_ctcdecoder(LABELS, tiny_arpa, ["b", "a"]), rng.normal(size=(20, 4))
    decoder.reset_params(alpha=np.float32(0.25))
    decoder.save_to_dir(tmp_path)
    model = tmp_path / "language_model"
    assert json.loads((tmp_path / "alphabet.json").read_text()) == {
        "labels": LABELS,
        "is_bpe": False,
    }
    attributes = {"alpha": 0.25, "beta": 1.5, "unk_score_offset": -10, "score_boundary": True}
    assert json.loads((model / "attrs.json").read_text()) == attributes
    assert (model / "unigrams.txt").read_text() == "a\nb\n"
    (tmp_path / "config.json").touch()
    loaded = BeamSearchDecoderCTC.load_from_dir(tmp_path)
    assert loaded.decode_beams_batch(None, [logits]) == decoder.decode_beams_batch(None, [logits])
    (model / "tiny.arpa").unlink()
    with pytest.raises(FormatError, match="must hold one model"):
        BeamSearchDecoderCTC.load_from_dir(tmp_path)


def test_bad_input_is_named(tiny_arpa):
    decoder = build_ctcdecoder(LABELS)
    with pytest.raises(ValueError, match="5 classes, but the vocabulary has 4"):
        decoder.decode(np.zeros((2, 5)))
    with pytest.raises(ValueError, match="sequence 1 holds NaN"):
        decoder.decode_batch(None, [np.zeros((1, 4)), np.full((1, 4), np.nan)])
    with pytest.raises(ValueError, match="upper case"):
        build_ctcdecoder(["", " ", "A", "B"], tiny_arpa)
    for _ in range(2):
        with pytest.raises(ValueError, match="'c' cannot be spelt"):
            decoder.decode(spoken("ab", LABELS), hotwords=["c"])


@pytest.mark.parametrize("kind", [np.int64, np.int8, np.ndarray.tolist, torch.tensor])
def test_whole_numbers_are_scores_too(kind):
    one_hot, decoder = np.eye(4, dtype=int)[[2, 1, 3]], build_ctcdecoder(LABELS)
    for scores in (one_hot, 20 * one_hot - 20):
        assert decoder.decode(kind(scores)) == "a b"
        assert decoder.decode_beams(kind(scores)) == decoder.decode_beams(1.0 * scores)
