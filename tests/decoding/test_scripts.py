"""Punctuation, text without spaces, and models of characters and subwords."""

import itertools
import math
import re

import numpy as np
import pytest

from nopad import Ragged
from nopad.decoding import CTCDecoder
from tests.decoding import reference
from tests.decoding.reference import heard

LN_10 = math.log(10)
LATIN = ["", "|", *"abcdefghijklmnopqrstuvwxyzD.,!-&+'\""]


def best(labels, steps, hotwords=(), **options):
    logits = Ragged.from_list([heard(labels, steps)])
    return CTCDecoder(labels, **options)(logits, hotwords=hotwords)[0][0]


def every_text(labels, logits, hotwords=(), **options):
    decoder = CTCDecoder(labels, beam=20_000, n_best=20_000, **options)
    return decoder(Ragged.from_list([logits]), hotwords=hotwords)[0]


@pytest.mark.parametrize("separator", [[], ["|"]], ids=["none", "unused"])
@pytest.mark.parametrize(
    ("before", "wrong", "hotword", "after"),
    [("我找", "章", "张伟", "吧"), ("これは", "ケ", "ペン", "です"), ("ไป", "ค", "กรุงเทพ", "นะ")],
)
def test_a_hotword_counts_anywhere_without_spaces(before, wrong, hotword, after, separator):
    labels = ["", *separator, *dict.fromkeys(before + wrong + hotword + after)]
    steps = [*before, {wrong: 0.55, hotword[0]: 0.44}, *hotword[1:], *after]
    assert best(labels, steps).text == before + wrong + hotword[1:] + after
    found = best(labels, steps, [hotword])
    assert (found.text, found.hotword_score) == (before + hotword + after, 8)


@pytest.mark.parametrize(
    ("text", "hotword", "count"),
    [
        ("hi maria, here", "maria", 1),
        ("hi,maria", "maria", 1),
        ("\"'maria'!\"", "maria", 1),
        ("new, york", "new york", 1),
        ("at&t.", "at&t", 1),
        ("at t", "at&t", 0),
        ("c+ c++", "c++", 1),
        ("yahoo!!!", "yahoo!", 1),
        ("don't", "don", 0),
        ("'don't'", "don't", 1),
        ("用iphone吧", "iphone", 1),
    ],
)
def test_punctuation_hides_no_hotword(text, hotword, count):
    found = best([*LATIN, *"用吧"], text.replace(" ", "|"), {hotword: 4})
    assert (found.text, found.hotword_score) == (text, 4 * count)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("dogs run.", "dogs run"),
        ('"Dogs, run!"', "dogs run !"),
        ("'dogs' don't", "dogs don't"),
        ("dogs' 'em", "dogs 'em"),
        ("u.s. dogs-run", "u.s. dogs run"),
        ("u.s.x u.x", "u.s. x u x"),
        ("run's runs.", "run's runs"),
    ],
)
def test_punctuation_hides_no_word_from_the_model(text, words, bigrams):
    lm = bigrams(["dogs", "run", "don't", "'em", "u.s.", "u", "!"], ["dogs", "run"])
    found = best(LATIN, text.replace(" ", "|"), lm=lm, lm_weight=0.05, unknown_penalty=0)
    assert found.text == text
    assert found.lm_score == pytest.approx(0.05 * LN_10 * lm.scores(words).sum())
    assert found.word_score == len(words.split())


def test_a_mark_is_not_dropped_for_a_bonus(bigrams):
    lm = bigrams(["dogs", "run"], ["dogs", "run"])
    for options in {"lm": lm}, {"lexicon": ["dogs", "run"]}, {"hotwords": ["dogs run"]}:
        assert best(LATIN, "dogs,|run.", **options).text == "dogs, run."


@pytest.mark.parametrize("text", ["$dogs", "`dogs`", "dogs\uff5e", "dogs😀", "dogs\u200bdogs"])
def test_a_symbol_is_punctuation_too(text, bigrams):
    labels, lm = ["", "|", *dict.fromkeys(text)], bigrams(["dogs"])
    for options in {"lm": lm}, {"lexicon": ["dogs"]}, {"hotwords": ["dogs"]}:
        assert best(labels, text, **options).text == text


def test_without_punctuation_an_apostrophe_is_a_letter(bigrams):
    steps = [*"did", {"'": 0.6}]
    assert best(["", *"|di'"], steps, lm=bigrams(["did"])).text == "did"


def test_a_mark_in_one_hotword_stops_no_other():
    hotwords = {"hi, ann": 4, "hi bob": 2, "hi!": 1}
    for text, score in {"hi, bob": 2, "hi, ann": 4, "hi,, ann": 4, "hi!!": 1}.items():
        found = best(LATIN, text.replace(" ", "|"), hotwords)
        assert (found.text, found.hotword_score) == (text, score)


def test_a_hotword_alone_drops_no_apostrophe():
    found = best(["", *"|di'"], "'did'", ["did"])
    assert (found.text, found.hotword_score) == ("'did'", 8)


def test_punctuated_texts_equal_a_list_of_all_paths(tiny_lm, rng):
    logits, hotwords = 2 * rng.standard_normal((5, 6)), {"a b": 1.5, "ab": 2.0, "b": -1.0}
    totals = reference.acoustic_scores(logits, ["", *" ab,'"])
    found = every_text(["", *"|ab,'"], logits, hotwords, lm=tiny_lm, lm_weight=1)
    assert sorted(it.text for it in found) == sorted(totals)
    for it in found:
        words = re.findall(r"[ab]+(?:'[ab]+)*", it.text)
        expected = (
            totals[it.text],
            LN_10 * reference.log10_probability(words),
            len(words) - 2 * sum(word not in reference.NGRAMS for word in words),
            reference.hotword_score(" ".join(words), hotwords),
        )
        assert it[3:] == pytest.approx(expected), it.text


def test_a_model_of_words_cuts_text_without_spaces(bigrams, rng):
    known = ["北京", "北京北京人", "京人", "人"]
    lm, logits = bigrams(known, ["北京", "人"]), rng.standard_normal((6, 4))
    for it in every_text(["", *"北京人"], logits, lm=lm, lm_weight=1):
        words = re.findall("|".join([*sorted(known, key=len, reverse=True), "."]), it.text)
        assert it.lm_score == pytest.approx(LN_10 * lm.scores(words).sum()), it.text


def test_the_longest_word_gives_way_if_it_would_strand_a_letter(bigrams):
    labels, known = ["", *"研究生命起源"], ["研究", "研究生", "生命", "起源"]
    for words in ["研究", "生命", "起源"], ["研究生", "起源"]:
        text, lm = "".join(words), bigrams(known, words)
        assert best(labels, text, lexicon=known).text == text
        found = best(labels, text, lm=lm, lm_weight=1)
        assert found.lm_score == pytest.approx(LN_10 * lm.scores(words).sum())


def test_a_model_of_chinese_characters_deletes_no_latin_subword(bigrams):
    steps, lm = ["我", "用", "▁I", "PHONE", "打"], bigrams("我用打", "我用打")
    found = best(["", *steps], steps, lm=lm, lm_weight=1)
    assert found.text == "我用 IPHONE打"
    assert found.lm_score == pytest.approx(LN_10 * lm.scores([*"我用打"]).sum())


@pytest.mark.parametrize("cat", [["c", "##at"], ["c@@", "at"], ["c", "at</w>"]])
def test_a_mark_that_is_a_word_to_the_tokenizer_may_touch_its_neighbour(cat):
    steps = [*cat, ",", "sat"] if cat[1] != "at</w>" else [*cat, ",</w>", "sat</w>"]
    logits, decoder = Ragged.from_list([heard(["", *steps], steps)]), CTCDecoder(["", *steps])
    (found,) = decoder.align(logits, ["cat, sat"])
    assert [word[:3] for word in found.words] == [("cat,", 0, 5), ("sat", 6, 7)]
    assert decoder(logits, hotwords=["cat,"])[0][0].hotword_score == 8


def test_a_subword_may_have_its_space_at_the_end():
    assert best(["", "the▁", "c", "at▁"], ["the▁", "c", "at▁"]).text == "the cat"


def test_a_model_of_characters_acts_and_deletes_nothing(bigrams):
    labels, lm = ["", *"我在再北京。"], bigrams("我在再北京", "我在北")
    assert best(labels, ["我", {"再": 0.55, "在": 0.44}, *"北京。"], lm=lm).text == "我在北京。"


@pytest.mark.parametrize("entries", [["你", "好"], ["你好", "好"]], ids=["characters", "words"])
def test_a_character_that_the_model_lacks_is_kept(entries, bigrams):
    assert best(["", *"你好鑫"], "你好鑫", lm=bigrams(entries)).text == "你好鑫"


@pytest.mark.parametrize("space", ["|", "<space>", ""])
def test_a_model_of_characters_scores_each(space, bigrams, rng):
    spaces = [space] if space else []
    lm = bigrams(["a", "b", *spaces], ["a", *spaces, "b"])
    options = {"lm": lm, "lm_weight": 1, "lm_unit": None if space else "character"}
    for it in every_text(["", *"|abc."], rng.standard_normal((4, 6)), **options):
        units = [unit for letter in it.text if (unit := {" ": space, ".": ""}.get(letter, letter))]
        assert it.lm_score == pytest.approx(LN_10 * lm.scores(units).sum()), it.text
        assert it.word_score == len(units)


@pytest.mark.parametrize(
    "labels", [["▁a", "b", "▁ab"], ["a", "##b", "ab"], ["a@@", "b", "ab"], ["Ġa", "b", "Ġab"]]
)
def test_a_model_of_subwords_ranks_a_text_by_its_best_spelling(labels, bigrams, rng):
    lm, logits = bigrams(labels, labels[:2]), rng.standard_normal((4, 4))
    totals, plain = {}, CTCDecoder(["", *labels])._vocabulary
    for spelt, score in reference.acoustic_scores(logits, ["", *"123"]).items():
        ids = np.array([*map(int, spelt)], int)
        score += 0.3 * LN_10 * lm.scores([labels[at - 1] for at in ids]).sum() + len(ids)
        totals[plain.text_of(ids)] = max(score, totals.get(plain.text_of(ids), -math.inf))
    found = every_text(["", *labels], logits, lm=lm)
    assert len(found) == len(totals)
    assert {it.text: it.score for it in found} == pytest.approx(totals)


def test_a_lexicon_holds_words_beside_a_model_of_characters(bigrams, rng):
    options = {"lm": bigrams("ab|"), "lexicon": ["ab", "b"]}
    found = every_text(["", *"|ab"], rng.standard_normal((5, 4)), **options)
    assert {*itertools.chain(*(it.text.split() for it in found))} == {"ab", "b"}


@pytest.mark.parametrize(
    ("words", "unit", "message"),
    [
        (["a", "b"], None, "may be words or parts of words. Pass lm_unit"),
        ([*"abcdefghijkl", "SPACE"], None, "Pass lm_unit"),
        (["ab", "ba"], "character", "such as 'ab', are not single characters"),
        (["ab", "ba"], "subword", "such as 'ab', are not labels"),
        (["ab", "ba"], "letter", "lm_unit must be one of"),
    ],
)
def test_a_models_unit_is_never_guessed(words, unit, message, bigrams):
    with pytest.raises(ValueError, match=message):
        CTCDecoder(LATIN, lm=bigrams(words), lm_unit=unit)
