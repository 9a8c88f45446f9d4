import inspect
import math
import pickle

import numpy as np
import pytest
import torch
from scipy.special import softmax

import nopad
from nopad import Ragged
from nopad.decoding import CTCDecoder
from nopad.ops.beam.cpu.slots import TRIED
from tests.decoding import reference
from tests.decoding.reference import spoken

LETTERS = ["", "|", "a", "b"]
# The labels, the blank, and what each label spells.
VOCABULARIES = {
    "letters": (LETTERS, 0, ["", " ", "a", "b"]),
    "blank last": (["b", " ", "<s>", "a", "<pad>"], 4, ["b", " ", "", "a", ""]),
    "starts": (["<blk>", "▁a", "b", "▁", "ab"], 0, ["", " a", "b", " ", "ab"]),
    "joins": (["[PAD]", "a", "##b", "b", "##ab"], 0, ["", " a", "b", " b", "ab"]),
}
HOTWORDS = {"ab": 2.0, "a b": 1.5, "a b a": 0.75, "b": -1.0, "abb": 3.0}


def decode(decoder, logits, **options):
    return decoder(Ragged.from_list([logits]), **options)[0]


@pytest.mark.parametrize("hotwords", [{}, HOTWORDS], ids=["plain", "hotwords"])
@pytest.mark.parametrize("lexicon", [None, ["a", "b", "ab", "abb"]], ids=["open", "closed"])
@pytest.mark.parametrize("name", VOCABULARIES)
def test_the_search_equals_a_list_of_all_paths(name, lexicon, hotwords, tiny_lm, rng):
    labels, blank, pieces = VOCABULARIES[name]
    if name == "starts":
        hotwords = hotwords and hotwords | {"b a": 1.0, "a a": 0.5}
    weights = {"lm_weight": 0.7, "word_bonus": 0.4, "unknown_penalty": 1.3, "lexicon": lexicon}
    decoder = CTCDecoder(labels, blank=blank, lm=tiny_lm, beam=4000, n_best=4000, **weights)
    for frames in (1, 3, 5):
        logits, expected = 2 * rng.standard_normal((frames, len(labels))), {}
        for text, acoustic in reference.acoustic_scores(logits, pieces).items():
            words = text.split()
            unknown = sum(word not in (lexicon or reference.NGRAMS) for word in words)
            if not (lexicon and unknown):
                from_model = 0.7 * math.log(10) * reference.log10_probability(words)
                from_words = 0.4 * len(words) - 1.3 * unknown
                parts = acoustic, from_model, from_words, reference.hotword_score(text, hotwords)
                expected[text] = sum(parts), *parts
        found = decode(decoder, logits, hotwords=hotwords)
        assert [it.text for it in found] == sorted(expected, key=expected.get, reverse=True)
        np.testing.assert_allclose(
            [it[2:] for it in found], [expected[it.text] for it in found], atol=1e-9
        )
        assert all([word.text for word in it.words] == it.text.split() for it in found)


def test_without_words_it_is_the_plain_search(rng):
    logits = 3 * rng.standard_normal((200, 4))
    found = decode(CTCDecoder(["", "a", "b", "c"], n_best=5), logits)
    plain = nopad.ctc_beam_search(Ragged.from_list([logits]), n_best=5)[0]
    assert [it.text for it in found] == ["".join("_abc"[at] for at in it.labels) for it in plain]
    np.testing.assert_allclose([it.score for it in found], [it.score for it in plain])


def test_words_have_frames_and_confidences():
    logits = spoken("_aa_b||_b_b_", LETTERS)
    logits[8, 3] = 5
    first, second = decode(CTCDecoder(LETTERS), logits)[0].words
    sure, unsure = softmax(logits, 1)[[1, 8]].max(1)
    assert first == ("ab", 1, 5, pytest.approx(sure))
    assert second == ("bb", 8, 11, pytest.approx((sure + unsure) / 2))


def test_an_unfinished_hotword_keeps_no_bonus():
    for frames in ("ab", "ab|a", "abab|", "b|a"):
        logits = spoken(frames, LETTERS, 30)
        best = decode(CTCDecoder(LETTERS), logits, hotwords=["aba", "ab b", "b a a"])[0]
        assert best == decode(CTCDecoder(LETTERS), logits)[0]


def test_a_narrow_beam_looks_ahead(tiny_lm):
    logits = spoken("b_b", LETTERS)
    logits[1, 2] = 7.5
    assert decode(CTCDecoder(LETTERS, beam=1), logits)[0].text == "bb"
    assert decode(CTCDecoder(LETTERS, beam=1), logits, hotwords=["bab"])[0].text == "bab"
    logits = spoken("aa", LETTERS)
    logits[1] = [-9, -9, -9, 0]
    logits = np.concatenate([logits, [[0, -9, 0.5, -9]]])
    assert decode(CTCDecoder(LETTERS, beam=1), logits)[0].text == "aba"
    assert decode(CTCDecoder(LETTERS, beam=1, lm=tiny_lm), logits)[0].text == "ab"


@pytest.mark.parametrize(
    "pruning", [{}, {"label_floor": -3, "beam_margin": 6, "prune_history": True}]
)
def test_cuts_and_threads_change_nothing(pruning, tiny_lm, rng, use_threads):
    decoder = CTCDecoder(LETTERS, lm=tiny_lm, beam=8, n_best=3, **pruning)
    lengths = [3000, 0, 1, 70]
    logits = Ragged.from_lengths(3 * rng.standard_normal((sum(lengths), 4), np.float32), lengths)
    use_threads(1)
    expected = decoder(logits, hotwords=HOTWORDS)
    use_threads(3)
    assert decoder(logits.with_values(torch.tensor(logits.values)), hotwords=HOTWORDS) == expected
    stream = decoder.stream(hotwords=HOTWORDS)
    for sequence, results in zip(logits, expected, strict=True):
        stream.reset()
        for chunk in np.split(sequence, np.sort(rng.integers(0, len(sequence) + 1, 40))):
            stream.feed(chunk)
            stream.hypotheses()
        assert stream.hypotheses() == results


@pytest.mark.parametrize("lexicon", [None, ["a", "b", "ab", "abb"]], ids=["open", "closed"])
def test_silence_under_a_floor_equals_silence_with_no_other_label(lexicon, tiny_lm, rng):
    logits = rng.uniform(-1, 1, (60, 4))
    is_silent = rng.random(60) < 0.7
    results = []
    for others, floor in (-60, -10), (-np.inf, None):
        logits[is_silent, 1:] = others
        options = {"lexicon": lexicon, "label_floor": floor, "beam_margin": 8}
        results.append(decode(CTCDecoder(LETTERS, lm=tiny_lm, n_best=5, **options), logits))
    assert len(results[0]) == 5
    assert results[0] == results[1]


def test_edge_cases_touch_only_their_sequence():
    good, bad = spoken("ab", LETTERS), np.full((2, 4), np.nan)
    (first,), (second,), (third,) = CTCDecoder(LETTERS)(Ragged.from_list([good, bad, good[:0]]))
    assert (first.text, second.text, third.text, third.score) == ("ab", "", "", 0)
    assert math.isnan(second.score)
    only_b = np.where(spoken("b", LETTERS) > 0, 0, -np.inf)
    assert decode(CTCDecoder(LETTERS, lexicon=["a"]), only_b) == []


def test_a_lexicon_always_leaves_a_text():
    logits = spoken("a|bbab", LETTERS)
    logits[3] = [8, 0, 0, 0]
    totals = reference.acoustic_scores(logits, ["", " ", "a", "b"])
    for pruning in {}, {"beam_margin": 1}, {"label_floor": -2}, {"prune_history": True}:
        (best,) = decode(CTCDecoder(LETTERS, beam=1, lexicon=["a", "bababab"], **pruning), logits)
        assert best.text in ("a", "a a")
        assert best.acoustic_score <= totals[best.text]


def test_thousands_of_subwords_are_not_all_read(bigrams, rng):
    labels = ["", *(f"▁{at}" for at in range(2500)), *map(str, range(2500))]
    said = rng.integers(1, 2500, 20)
    lm = bigrams(labels[2501:])
    logits = rng.standard_normal((40, len(labels)))
    logits[np.arange(0, 40, 2), said] = logits[1::2, 0] = 16
    texts, tried = [], []
    for options in {}, {"label_floor": -1e9}:
        (stream := CTCDecoder(labels, lm=lm, **options).stream()).feed(logits)
        texts.append(stream.hypotheses()[0].text)
        tried.append(stream._stream._room[TRIED])
    assert texts[0] == texts[1] == " ".join(str(at - 1) for at in said)
    assert tried[0] <= 40 * 32 * 16
    assert tried[0] < tried[1] / 10


def test_a_hotword_reaches_past_the_shortlist():
    labels = ["", *map(chr, range(0x4E00, 0x4F00))]
    logits = np.linspace(0, -3, len(labels))[None]
    assert decode(CTCDecoder(labels), logits, hotwords=labels[-1:])[0].text == labels[-1]


def test_a_long_hotword_is_built_in_linear_time():
    """In cubic time, this one would never end."""
    phrase = " ".join(["ab"] * 3000)
    logits = spoken("ab|" * 3001, LETTERS, 30)
    assert decode(CTCDecoder(LETTERS), logits, hotwords={phrase: 1})[0].hotword_score == 2


def test_a_pickle_keeps_every_argument_and_names_nothing_internal(tiny_lm, rng):
    arguments = {
        "blank": 3,
        "lm": tiny_lm,
        "lm_unit": "word",
        "beam": 9,
        "n_best": 3,
        "lm_weight": 0.7,
    }
    arguments |= {"word_bonus": 0.2, "unknown_penalty": 1, "lexicon": ["a", "ab", "bb"]}
    arguments |= {"hotword_weight": 2, "label_floor": -6, "beam_margin": 9, "prune_history": True}
    assert {"vocabulary", *arguments} == {*inspect.signature(CTCDecoder).parameters}
    decoder = CTCDecoder(iter(["|", "a", "b", ""]), **arguments)
    logits, pickled = Ragged.from_list([3 * rng.standard_normal((30, 4))]), pickle.dumps(decoder)
    assert b"nopad.ops" not in pickled
    assert b"nopad.decoding." not in pickled
    assert pickle.loads(pickled)(logits, hotwords=["bb"]) == decoder(logits, hotwords=["bb"])
    assert decoder(logits, hotwords=None) == decoder(logits)


@pytest.mark.parametrize(
    ("options", "hotwords", "error", "message"),
    [
        ({"vocabulary": LETTERS[:3]}, (), ValueError, "4 classes, but the vocabulary has 3"),
        ({}, ["abc"], ValueError, "'abc' cannot be spelt: no label has 'c'"),
        ({}, ["AB"], ValueError, "the vocabulary is in lower case"),
        ({}, "ab", TypeError, "hotwords is the string"),
        ({}, {"ab": math.nan}, ValueError, "must be finite"),
        ({"lexicon": ["a"]}, ["b"], ValueError, "'b' is not in the lexicon"),
        ({"lexicon": []}, (), ValueError, "lexicon is empty"),
        ({"lexicon": ["c"]}, (), ValueError, "'c' cannot be spelt"),
        ({"vocabulary": ["a", "|", "b", "<pad>"]}, (), ValueError, "Pass blank=3"),
        ({"vocabulary": {"": 0, "a": 2}}, (), ValueError, "no label has 1"),
        ({"blank": 4}, (), IndexError, "blank is 4"),
        ({"lm": "model.arpa"}, (), TypeError, "NgramModel.load"),
        ({"lm_weight": -1}, (), ValueError, "at least 0"),
        ({"n_best": 17}, (), ValueError, "Widen the beam"),
    ],
)
def test_errors_name_their_cause(options, hotwords, error, message):
    with pytest.raises(error, match=message):
        decode(CTCDecoder(**{"vocabulary": LETTERS} | options), np.zeros((2, 4)), hotwords=hotwords)


@pytest.mark.parametrize(("letters", "message"), [("AB", "upper case"), ("xy", "spells none")])
def test_a_model_must_fit_the_vocabulary(letters, message, tiny_lm):
    with pytest.raises(ValueError, match=message):
        CTCDecoder(["", "|", *letters], lm=tiny_lm)


def test_it_needs_no_torch(run_python, tiny_arpa):
    code = """
import sys; sys.modules["torch"] = None
import numpy as np
from nopad.compat.pyctcdecode import build_ctcdecoder
print(build_ctcdecoder(["", " ", "a", "b"], sys.argv[1]).decode(9 * np.eye(4)[[2, 1, 3]]))
"""
    assert run_python("-c", code, tiny_arpa) == "a b\n"
