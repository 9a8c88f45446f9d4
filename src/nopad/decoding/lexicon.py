"""The words that a search knows, as a tree that it follows letter by letter."""

import os
from collections.abc import Collection, Iterable

import numpy as np

from nopad.decoding.scripts import is_mark, word_symbols
from nopad.decoding.text_files import entries_of
from nopad.decoding.vocabulary import Vocabulary
from nopad.ngram.model import NgramModel
from nopad.ngram.tables import unigram_scores
from nopad.ops.beam.cpu.trie import OUTSIDE, ROOT, build_trie, parents_in
from nopad.ops.beam.cpu.words import BEGINS_A_WORD, IS_A_WORD, NONE, Lexicon, Model
from nopad.tensors.arrays import HostArray

_MARKS = {"<s>", "</s>", "<unk>"}
_SAMPLED_WORDS = 2000


def words_of(lm: NgramModel) -> list[str]:
    return [word for word in lm._words if word and word not in _MARKS]


def model_of(lm: NgramModel, *, as_sentence: bool) -> Model:
    if as_sentence:
        return Model(lm._ngrams, lm._begin_state, lm._end_id)
    return Model(lm._ngrams, lm._empty_state, NONE)


def build_lexicon(
    lm: NgramModel | None, listed: Collection[str] | None, script: HostArray | None = None
) -> Lexicon:
    """`listed` defaults to the model's words. A prefix's outlook is its likeliest word's score."""
    own = words_of(lm) if lm else []
    texts = own if listed is None else [*listed, *{*own}.difference(listed)]
    count = len(texts if listed is None else listed)
    symbols = [it if script is None or it.isalpha() else word_symbols(script, it) for it in texts]
    trie, nodes, offsets = build_trie(symbols)
    ends, listed_nodes = nodes[offsets[1:] - 1], nodes[: offsets[count]]
    kinds = np.zeros(len(trie.letters), np.int8)
    kinds[listed_nodes], kinds[ends[:count]] = BEGINS_A_WORD, IS_A_WORD
    kinds[ROOT] = BEGINS_A_WORD
    ids, outlooks = np.full(len(kinds), NONE, np.int32), np.zeros(len(kinds), np.float32)
    if lm:
        ids[:], ids[ends] = lm._unknown_id, [lm._id_of(text) for text in texts]
        unigrams = unigram_scores(lm._ngrams).clip(-100)  # so that a weight of 0 makes no NaN
        per_letter = np.repeat(unigrams[ids[ends[:count]]], np.diff(offsets[: count + 1]))
        outlooks[:], outlooks[OUTSIDE], outlooks[ROOT] = -100, unigrams[lm._unknown_id], 0
        np.maximum.at(outlooks, listed_nodes, per_letter)
    longest = int(np.diff(offsets).max(initial=0))
    return Lexicon(trie, parents_in(trie), kinds, ids, outlooks, longest)


def read_lexicon(op: str, given: Iterable[str] | os.PathLike[str], labels: Vocabulary) -> set[str]:
    words = entries_of(op, "lexicon", given)
    if not words:
        raise ValueError(f"{op}: lexicon is empty. To allow every word, pass None.")
    for word in words:
        if len(word.split()) > 1:
            raise ValueError(f"{op}: the lexicon's entry {word!r} must be one word, and no more.")
        if not labels.has_letters_of(word):
            why = labels.why_unspelt(word)
            raise ValueError(f"{op}: the lexicon's word {word!r} cannot be spelt: {why}.")
    return set(words)


def check_listed(op: str, hotwords: Iterable[str], allowed: set[str], labels: Vocabulary) -> None:
    """Letters that stand alone may be part of any word, so they are not checked."""
    for word in " ".join(hotwords).split():
        bare = word.strip("".join(filter(is_mark, word)))
        runs = "".join(" " if labels.stands_alone(it) or is_mark(it) else it for it in word).split()
        is_made = allowed.issuperset(runs)
        if not (is_made or word in allowed or bare in allowed):
            raise ValueError(f"{op}: the hotword {word!r} is not in the lexicon. Add it there.")


def check_model_fits(op: str, lm: NgramModel, vocabulary: Vocabulary) -> None:
    """Otherwise every word would be unknown, and the text silently poor."""
    words = words_of(lm)
    some = words[:: 1 + len(words) // _SAMPLED_WORDS]

    def count_spelt(texts: list[str]) -> int:
        return sum(map(vocabulary.has_letters_of, texts))

    spelt = count_spelt(some)
    for case, change in ("upper", str.upper), ("lower", str.lower):
        # A model of both cases may have many names, but far from all its words are such.
        if count_spelt([change(word) for word in some]) > 4 * spelt:
            example = next(word for word in some if change(word) != word)
            raise ValueError(
                f"{op}: the vocabulary is in {case} case, but the language model has words such "
                f"as {example!r}. Change the case of the vocabulary's labels to the model's."
            )
    if some and not spelt:
        raise ValueError(
            f"{op}: the vocabulary spells none of the language model's words, such as "
            f"{some[0]!r}: {vocabulary.why_unspelt(some[0])}. Use a model of its language."
        )
