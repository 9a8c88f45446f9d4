import itertools
import math

import numpy as np
import pytest
from scipy.special import log_softmax

from nopad import Ragged
from nopad.decoding import CTCDecoder
from tests.decoding.reference import spoken

LETTERS = ["", "|", "a", "b", "c"]


def align(frames, text, labels=LETTERS):
    (aligned,) = CTCDecoder(labels).align(Ragged.from_list([spoken(frames, labels)]), [text])
    return [word[:3] for word in aligned.words]


def test_a_decoded_text_aligns_where_it_was_found():
    logits, decoder = Ragged.from_list([spoken("|_aab_|_|c_c_|", LETTERS)]), CTCDecoder(LETTERS)
    ((best,),), (aligned,) = decoder(logits), decoder.align(logits, [" ab  cc\n"])
    assert (aligned.text, aligned.problem) == ("ab cc", None)
    assert aligned.words == [(*word[:3], pytest.approx(word.confidence)) for word in best.words]
    assert aligned.score == pytest.approx(log_softmax(logits.values, 1).max(1).sum())


@pytest.mark.parametrize(
    "labels", [["", "▁a", "b", "▁c"], ["[PAD]", "a", "##b", "c"]], ids=["starts", "joins"]
)
def test_subwords(labels):
    frames = ["_", labels[1], labels[2], "_", labels[3]]
    assert align(frames, "ab c", labels) == [("ab", 1, 3), ("c", 4, 5)]


def test_a_wildcard_takes_what_is_not_transcribed():
    first, middle, last = align("ab|_cc|c_|ba", "ab * ba")
    assert (first, last) == (("ab", 0, 2), ("ba", 10, 12))
    assert middle == ("*", 4, 8)
    assert align("c|c_|ab|_c", "* ab *")[1] == ("ab", 5, 7)


def test_a_sequence_that_cannot_align_is_marked():
    good = spoken("a|b", LETTERS)
    logits = Ragged.from_list([good, good, good, good * np.nan, good[:0], good])
    aligned = CTCDecoder(LETTERS).align(logits, ["a b", "abab", "ax", "a", "", ""])
    assert [len(it.words) for it in aligned] == [2, 0, 0, 0, 0, 0]
    assert [it.score == -math.inf for it in aligned] == [False, True, True, True, False, False]
    for it, cause in zip(aligned[1:4], ["frames", "no label has 'x'", "NaN"], strict=True):
        assert cause in it.problem


def test_texts_must_pair_with_sequences():
    logits = Ragged.from_list([spoken("a", LETTERS)])
    with pytest.raises(ValueError, match="1 sequences, but texts has 2"):
        CTCDecoder(LETTERS).align(logits, ["a", "b"])
    with pytest.raises(TypeError, match="list of strings"):
        CTCDecoder(LETTERS).align(logits, "a")


def test_text_without_spaces_needs_no_separator():
    expected = [("今天", 0, 2), ("下雨", 3, 5)]
    assert align("今天_下雨", "今天 下雨", ["", *"今天下雨"]) == expected
    assert align("今天_下雨", "今天 下雨", ["", *"|今天下雨"]) == expected
    assert align(["▁今天", "▁下", "雨"], "今天下雨", ["", "▁今天", "▁下", "雨"]) == [
        ("今天下雨", 0, 3)
    ]


def test_the_subwords_are_those_that_were_emitted():
    labels = ["", "▁a", "▁sun", "set", "▁sunset"]
    frames = ["▁a", "▁sun", "_", "set", "_", "▁sunset", "_"] * 100  # several stretches
    expected = [("a", 0, 1), ("sunset", 1, 4), ("sunset", 5, 6)]
    assert align(frames, "a sunset sunset " * 100, labels) == [
        (word, start + at, end + at) for at in range(0, 700, 7) for word, start, end in expected
    ]
    (aligned,) = CTCDecoder(labels).align(Ragged.from_list([np.zeros((1, 5))]), ["a sunset"])
    assert "2 labels need 2 frames" in aligned.problem


def test_the_path_is_the_best_of_any_spelling(rng):
    labels = ["", "▁a", "a", "aa", "▁aa"]
    paths = np.array([*itertools.product(range(5), repeat=5)])
    texts = np.array(["".join(labels[at] for at, _ in itertools.groupby(path)) for path in paths])
    for _ in range(20):
        logits = 3 * rng.standard_normal((5, 5))
        scores = log_softmax(logits, 1)[range(5), paths].sum(1)
        (aligned,) = CTCDecoder(labels).align(Ragged.from_list([logits]), ["aaaa a"])
        assert aligned.score == pytest.approx(scores[np.isin(texts, ["aaaa▁a", "▁aaaa▁a"])].max())
