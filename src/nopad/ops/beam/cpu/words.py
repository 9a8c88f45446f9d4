"""What a prefix earns as text: from a language model, a lexicon and hotwords.

A *reading* is the state of that scoring after some letters. Each slot of the beam has two rows of
readings: row `2 * slot` is its prefix as it stands, and the next is the same with its last word
ended. That one is computed when first needed, so a prefix asks the model once at most.
"""

from typing import Any, NamedTuple

import numpy as np

from nopad.cpu.compiler.jit import inline, subroutine
from nopad.cpu.compiler.tracing import traced
from nopad.ngram.tables import NO_NGRAMS, Ngrams, score_word
from nopad.ops.beam.cpu.trie import OUTSIDE, ROOT, Trie, build_trie, child_of
from nopad.tensors.arrays import HostArray

NONE = -1
SPACE = ord(" ")
UNLISTED, BEGINS_A_WORD, IS_A_WORD = range(3)
# The columns of `Readings.places`. The first two are hashes, of the text and of its open word.
TEXT, SPELLING, LETTERS, NODE, HOT_NODE = range(PLACES := 5)
# The columns of `Readings.sums`, which count ended words only.
FROM_MODEL, FROM_WORDS, FROM_HOTWORDS = range(SUMS := 3)
USUAL_LETTERS = 6  # an unlisted word looks worse for each letter beyond these
_LEAST_LOG = -1e30  # so that a weight of 0 makes no NaN


class Spellings(NamedTuple):
    """Each label's letters, among which a space ends a word."""

    letters: HostArray
    offsets: HostArray
    spaces: HostArray  # how many each label has


class Lexicon(NamedTuple):
    """The arrays have an entry for each node."""

    trie: Trie
    kinds: HostArray  # UNLISTED, BEGINS_A_WORD or IS_A_WORD
    ids: HostArray  # in the model
    outlooks: HostArray  # the log10 probability that stands in for a word until it ends


class Model(NamedTuple):
    ngrams: Ngrams
    start: HostArray  # a state; of length 0 if there is no model
    end: int  # the word that is scored after the last, or NONE


class Weights(NamedTuple):
    model: float = 0.0  # on log10 probabilities
    word: float = 0.0
    unlisted: float = 0.0  # added to `word`; -inf closes the lexicon
    unlisted_outlook: float = 0.0  # it stands in for such a word until it ends
    long_outlook: float = 0.0  # added to that, for each unusual letter


class Hotwords(NamedTuple):
    """An Aho-Corasick automaton of phrases that end in a space, and start where words do."""

    trie: Trie
    fallbacks: HostArray  # the node of the longest suffix that also begins a phrase
    gains: HostArray  # the weights of the phrases that end here
    advances: HostArray  # lent to an unfinished phrase, to keep it in the beam
    most_gain: float
    most_advance: float


class Scorer(NamedTuple):
    spellings: Spellings  # of no labels, in a search that knows no text
    lexicon: Lexicon
    model: Model
    weights: Weights
    hotwords: Hotwords


class Readings(NamedTuple):
    places: HostArray
    sums: HostArray
    contexts: HostArray  # the model's states


_EMPTY = build_trie([])[0]
NO_LEXICON = Lexicon(_EMPTY, np.zeros(2, np.int8), np.zeros(2, np.int32), np.zeros(2, np.float32))
NO_MODEL = Model(NO_NGRAMS, np.zeros(0, np.int32), NONE)
NO_HOTWORDS = Hotwords(_EMPTY, np.zeros(2, np.int64), np.zeros(2), np.zeros(2), 0.0, 0.0)
_NO_SPELLINGS = Spellings(np.zeros(0, np.int32), np.zeros(1, np.int64), np.zeros(0, np.int64))
NO_TEXT = Scorer(_NO_SPELLINGS, NO_LEXICON, NO_MODEL, Weights(), NO_HOTWORDS)


@inline
def reads_text(scorer: Scorer) -> bool:
    return len(scorer.spellings.spaces) > 0


@traced
def extended_hash(prefix: Any, item: Any) -> Any:
    """The finaliser of SplitMix64. It is traced because Numba's signed products may not wrap."""
    mixed = prefix + (item + 1) * (0x9E3779B97F4A7C15 - 2**64)
    mixed = (mixed ^ mixed >> 30) * (0xBF58476D1CE4E5B9 - 2**64)
    mixed = (mixed ^ mixed >> 27) * (0x94D049BB133111EB - 2**64)
    return mixed ^ mixed >> 31


@inline
def begin(scorer: Scorer, readings: Readings) -> None:
    """Give slot 0 the empty text."""
    places, sums, contexts = readings
    places[0], sums[0] = 0, 0
    places[0, NODE] = places[0, HOT_NODE] = ROOT
    for at in range(contexts.shape[1]):
        contexts[0, at] = scorer.model.start[at]


@inline
def extend(scorer: Scorer, readings: Readings, source: int, label: int, slot: int) -> None:
    """Give `slot` the reading of the slot `source`, followed by `label`."""
    (letters, offsets, _), places, row = scorer.spellings, readings.places, 2 * source
    for at in range(offsets[label], offsets[label + 1]):
        letter = int(letters[at])
        if letter == SPACE:
            row = ended(scorer, readings, row)
            continue
        row = _moved(readings, row, 2 * slot)
        places[row, TEXT] = extended_hash(places[row, TEXT], letter)
        places[row, SPELLING] = extended_hash(places[row, SPELLING], letter)
        places[row, LETTERS] += 1
        places[row, NODE] = child_of(scorer.lexicon.trie, places[row, NODE], letter)
        places[row, HOT_NODE] = _follow(scorer.hotwords, places[row, HOT_NODE], letter)
    _moved(readings, row, 2 * slot)


@inline
def ended(scorer: Scorer, readings: Readings, row: int) -> int:
    """The row that has this reading with no word open."""
    if readings.places[row, LETTERS] == 0:
        return row
    if readings.places[row + 1, LETTERS] == NONE:
        _end_word(scorer, readings, row)
    return row + 1


@inline
def earned(readings: Readings, row: int) -> float:
    sums = readings.sums
    return sums[row, FROM_MODEL] + sums[row, FROM_WORDS] + sums[row, FROM_HOTWORDS]


@inline
def outlook(scorer: Scorer, readings: Readings, row: int) -> float:
    """A guess at what the open word or phrase will earn. It steers pruning, and nothing else."""
    places, lexicon, weights = readings.places, scorer.lexicon, scorer.weights
    advance, node = scorer.hotwords.advances[places[row, HOT_NODE]], places[row, NODE]
    if advance > 0 or places[row, LETTERS] == 0:
        return advance
    if lexicon.kinds[node] != UNLISTED:
        return weights.model * lexicon.outlooks[node]
    unusual = max(places[row, LETTERS] - USUAL_LETTERS, 0)
    return weights.unlisted_outlook + weights.long_outlook * unusual


@inline
def most_added(scorer: Scorer, label: int) -> float:
    """A bound on how far `label` can lift earnings and outlook above the earnings before it."""
    hotwords, weights = scorer.hotwords, scorer.weights
    per_word = max(weights.word + max(weights.unlisted, 0.0), 0.0) + hotwords.most_gain
    outlook = max(hotwords.most_advance, weights.unlisted_outlook)
    return outlook + scorer.spellings.spaces[label] * per_word


@inline
def future_hash(readings: Readings, row: int, seed: int) -> int:
    """Readings that share it earn the same from here on."""
    places, _, contexts = readings
    key = extended_hash(extended_hash(places[row, SPELLING], places[row, HOT_NODE]), seed)
    for at in range(contexts.shape[1]):
        key = extended_hash(key, int(contexts[row, at]))
    return key


@subroutine
def model_score(scorer: Scorer, context: HostArray, word: int, following: HostArray) -> float:
    if len(context) == 0 or word == NONE:
        return 0.0
    score = float(score_word(scorer.model.ngrams, context, word, following))
    return scorer.weights.model * max(score, _LEAST_LOG)


@inline
def _moved(readings: Readings, source: int, row: int) -> int:
    places, sums, contexts = readings
    if source != row:
        for at in range(PLACES):
            places[row, at] = places[source, at]
        for at in range(SUMS):
            sums[row, at] = sums[source, at]
        for at in range(contexts.shape[1]):
            contexts[row, at] = contexts[source, at]
        places[row + 1, LETTERS] = NONE
    return row


@inline
def _follow(hotwords: Hotwords, node: int, letter: int) -> int:
    while node != OUTSIDE:
        child = child_of(hotwords.trie, node, letter)
        if child != OUTSIDE:
            return child
        node = hotwords.fallbacks[node]
    return ROOT if letter == SPACE else OUTSIDE


@subroutine
def _end_word(scorer: Scorer, readings: Readings, row: int) -> None:
    (places, sums, contexts), (_, lexicon, _, weights, hotwords) = readings, scorer
    node, hot, after = places[row, NODE], _follow(hotwords, places[row, HOT_NODE], SPACE), row + 1
    from_model = model_score(scorer, contexts[row], int(lexicon.ids[node]), contexts[after])
    bonus = weights.word + (0.0 if lexicon.kinds[node] == IS_A_WORD else weights.unlisted)
    sums[after, FROM_MODEL] = sums[row, FROM_MODEL] + from_model
    sums[after, FROM_WORDS] = sums[row, FROM_WORDS] + bonus
    sums[after, FROM_HOTWORDS] = sums[row, FROM_HOTWORDS] + hotwords.gains[hot]
    while hot != ROOT and hotwords.trie.children[hot] == hotwords.trie.children[hot + 1]:
        hot = hotwords.fallbacks[hot]  # a finished phrase has no bearing on the future
    places[after, TEXT] = extended_hash(places[row, TEXT], SPACE)
    places[after, SPELLING] = places[after, LETTERS] = 0
    places[after, NODE], places[after, HOT_NODE] = ROOT, hot
