"""What a prefix earns as text: from a language model, a lexicon and hotwords.

A *reading* is the state of that scoring after some letters. Each slot of the beam has two rows of
readings: row `2 * slot` is its prefix as it stands, and the next is the same with its last word
ended. That one is computed when first needed, so a prefix asks the model once at most.
"""

from typing import Any, NamedTuple

import numpy as np

from nopad.cpu.compiler.tracing import traced
from nopad.cpu.jit import inline, subroutine
from nopad.ngram.tables import NO_NGRAMS, Ngrams, score_word
from nopad.ops.beam.cpu.phrases import NO_HOTWORDS, Hotwords
from nopad.ops.beam.cpu.trie import NO_TEXTS, ROOT, Trie
from nopad.tensors.arrays import HostArray

NONE = -1
WORDS, CHARACTERS, SUBWORDS = range(3)  # what a model is of
UNLISTED, BEGINS_A_WORD, IS_A_WORD = range(3)
# The columns of `Readings.places`. The first two are hashes, of the text and of its open word.
# LETTERS is 0 only at the start and after a space. For the last two, see `reading`.
TEXT, SPELLING, LETTERS, NODE, HOT_NODE, STAGE, BYTES = range(PLACES := 7)
# The columns of `Readings.sums`, which count ended words only.
FROM_MODEL, FROM_WORDS, FROM_HOTWORDS = range(SUMS := 3)
USUAL_LETTERS = 6  # an unlisted word looks worse for each letter beyond these
_LEAST_LOG = -1e30  # so that a weight of 0 makes no NaN


class Spellings(NamedTuple):
    """Each label's letters, among which a space ends a word."""

    letters: HostArray
    offsets: HostArray
    spaces: HostArray  # how many each label has
    breaks: HostArray  # how many of its letters may end a word
    script: HostArray  # see `letters`


class Lexicon(NamedTuple):
    """The arrays have an entry for each node."""

    trie: Trie
    parents: HostArray
    kinds: HostArray  # UNLISTED, BEGINS_A_WORD or IS_A_WORD
    ids: HostArray  # in a model of words, or NONE
    outlooks: HostArray  # the log10 probability that stands in for a word until it ends
    longest: int = 0


class Model(NamedTuple):
    ngrams: Ngrams
    start: HostArray  # a state; of length 0 if there is no model
    end: int  # the word that is scored after the last, or NONE
    unit: int = WORDS
    ids: HostArray = np.zeros(0, np.int32)  # by letter or by label. NONE is passed over


class Weights(NamedTuple):
    model: float = 0.0  # on log10 probabilities
    word: float = 0.0
    unlisted: float = 0.0  # added to `word`; -inf closes the lexicon
    unlisted_outlook: float = 0.0  # it stands in for such a word until it ends
    long_outlook: float = 0.0  # added to that, for each unusual letter
    unit: float = 0.0  # for each character or subword of a model of those


class Scorer(NamedTuple):
    spellings: Spellings  # of no labels, in a search that knows no text
    lexicon: Lexicon
    model: Model
    weights: Weights
    hotwords: Hotwords


class Readings(NamedTuple):
    places: HostArray
    sums: HostArray
    contexts: HostArray  # the model's states, and a spare row
    open_text: HostArray  # room for the longest word and one more letter


_NO_NODES, _NO_LABELS = np.zeros(2, np.int32), np.zeros(0, np.int64)
NO_LEXICON = Lexicon(NO_TEXTS, _NO_NODES, np.zeros(2, np.int8), _NO_NODES, np.zeros(2, np.float32))
NO_MODEL = Model(NO_NGRAMS, np.zeros(0, np.int32), NONE)
_NO_SPELLINGS = Spellings(_NO_NODES, np.zeros(1, np.int64), _NO_LABELS, _NO_LABELS, _NO_NODES)
NO_TEXT = Scorer(_NO_SPELLINGS, NO_LEXICON, NO_MODEL, Weights(), NO_HOTWORDS)


@inline
def reads_text(scorer: Scorer) -> bool:
    return len(scorer.spellings.spaces) > 0


@inline
def is_closed(scorer: Scorer) -> bool:
    """Whether only the lexicon's words are allowed."""
    return scorer.weights.unlisted == -np.inf


@traced
def extended_hash(prefix: Any, item: Any) -> Any:
    """The finaliser of SplitMix64. It is traced because Numba's signed products may not wrap."""
    mixed = prefix + (item + 1) * (0x9E3779B97F4A7C15 - 2**64)
    mixed = (mixed ^ mixed >> 30) * (0xBF58476D1CE4E5B9 - 2**64)
    mixed = (mixed ^ mixed >> 27) * (0x94D049BB133111EB - 2**64)
    return mixed ^ mixed >> 31


@inline
def begin(scorer: Scorer, readings: Readings, slot: int) -> None:
    """Give a slot the empty text."""
    (places, sums, contexts, _), row = readings, 2 * slot
    places[row], sums[row] = 0, 0
    places[row, NODE] = places[row, HOT_NODE] = ROOT
    for at in range(contexts.shape[1]):
        contexts[row, at] = scorer.model.start[at]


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
    """How far `label` may lift earnings and outlook above the earnings before it.

    It is a bound, unless the label also ends words that were waiting to be cut.
    """
    hotwords, weights, spellings = scorer.hotwords, scorer.weights, scorer.spellings
    per_word = max(weights.word + max(weights.unlisted, 0.0), 0.0) + hotwords.most_gain
    lift = max(hotwords.most_advance, weights.unlisted_outlook) + spellings.breaks[label] * per_word
    if weights.unit > 0:
        letters = spellings.offsets[label + 1] - spellings.offsets[label]
        lift += weights.unit * (letters + 1 if scorer.model.unit == CHARACTERS else 1)
    return lift


@inline
def future_hash(readings: Readings, row: int, seed: int) -> int:
    """Readings that share it earn the same from here on."""
    places, _, contexts, _ = readings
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
