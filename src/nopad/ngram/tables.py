"""A back-off n-gram model as kernels read it: `Ngrams`, `NO_NGRAMS` and `score_word`.

A state is an int32 vector of `ngrams.state_size`: the number of words of context, those words with
the latest first, and the back-off of each length. Zeros are the empty context. Equal contexts have
equal states.

The tables are laid out as in KenLM's files, so that a mapped file is read where it lies. An ARPA
file is parsed into the hashed layout. Given levels that fit the data, no read leaves the data,
whatever it holds.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nopad.cpu.compiler.tracing import traced
from nopad.cpu.jit import inline, subroutine
from nopad.cpu.simd import from_bits, to_bits
from nopad.ngram.packed import find_slot, read_at, read_bits
from nopad.tensors.arrays import HostArray


class Level(NamedTuple):
    """Where the n-grams of one length lie. Places count bytes from the start of the data.

    A unigram is a probability and a back-off, and in a trie its first child. A hashed slot is a
    key, a probability and, below the top level, a back-off. A trie's record has the fields below,
    and its children are the n-grams that have one more word in front.
    """

    start: int
    size: int  # slots or records
    width: int  # of each, in bytes; in bits for a trie's records
    word_bits: int = 0
    probability_bits: int = 0
    backoff_bits: int = 0
    child_bits: int = 0
    centres: int = 0  # if quantised: what each code of a probability means, then of a back-off
    steps: int = 0  # the first record with each value of the bits above `child_bits`
    step_count: int = 0


class Ngrams(NamedTuple):
    data: HostArray  # uint8
    levels: HostArray  # int64, a `Level` per row
    order: int
    state_size: int
    is_trie: bool


def make_ngrams(data: HostArray, levels: Sequence[Sequence[int]], is_trie: bool) -> Ngrams:
    rows = np.array(levels, np.int64).reshape(-1, len(Level._fields))
    return Ngrams(data, rows, len(rows), max(2 * len(rows) - 1, 1), is_trie)


def unigram_scores(ngrams: Ngrams) -> HostArray:
    """What `score_word` gives each id after the empty context."""
    level = Level(*ngrams.levels[0])
    return -abs(np.ndarray(level.size, np.float32, ngrams.data, level.start, [level.width]))


NO_NGRAMS = make_ngrams(np.zeros(0, np.uint8), [], False)
"""It scores every word 0."""


@subroutine
def score_word(ngrams: Ngrams, state: HostArray, word: int, next_state: HostArray) -> float:
    """The log10 probability of `word` after `state`. It fills `next_state`, another vector.

    An id that the model does not have, such as -1, scores 0 and empties the context.
    """
    next_state[: ngrams.state_size] = 0
    order, data = ngrams.order, ngrams.data
    if order == 0 or word < 0 or word >= level_of(ngrams, 0).size:
        return 0.0
    known, unigrams = int(state[0]), level_of(ngrams, 0)
    at = unigrams.start + word * unigrams.width
    # A hashed file keeps a flag in the sign.
    score, matched = -abs(read_at(data, at, np.float32)), 0
    next_state[0] = min(known + 1, order - 1)
    if order > 1:
        next_state[1], next_state[order] = word, read_at(data, at + 4, np.int32)
    for back in range(1, next_state[0]):
        next_state[1 + back] = state[back]
    node = int(word)
    for back in range(1, known + 1):
        level = level_of(ngrams, back)
        if ngrams.is_trie:
            node = _find_child(ngrams, back, node, int(state[back]))
            if node < 0:
                break
            probability, backoff = trie_weights(data, level, node)
        else:
            node = extend_key(node, state[back])
            at = find_slot(data, level.start, level.size, level.width, node)
            if at < 0 or read_at(data, at, np.int64) == 0:
                continue  # pruning may have left a longer one
            probability = read_at(data, at + 8, np.float32)
            backoff = read_at(data, at + min(12, level.width - 4), np.float32)
        score, matched = -abs(probability), back
        if back < order - 1:
            next_state[order + back] = to_bits(backoff)
    total = float(score)
    for back in range(matched, known):
        total += from_bits(state[order + back])
    return total


@traced
def level_of(ngrams: Any, index: Any) -> Any:
    return Level(*(ngrams.levels[index, field] for field in range(len(Level._fields))))


@traced
def extend_key(key: Any, earlier_word: Any) -> Any:
    """The key of an n-gram with one more word in front. A unigram's key is its id."""
    next_id = earlier_word.astype(key.dtype) + 1
    return key * 8978948897894561157 ^ next_id * (17894857484156487943 - 2**64)


@inline
def _find_child(ngrams: Ngrams, depth: int, parent: int, word: int) -> int:
    level = level_of(ngrams, depth)
    low = max(first_child(ngrams, depth - 1, parent), 0)
    high = min(first_child(ngrams, depth - 1, parent + 1), level.size)
    while low < high:
        middle = (low + high) >> 1
        found = read_bits(ngrams.data, level.start, middle * level.width, level.word_bits)
        if found == word:
            return middle
        if found < word:
            low = middle + 1
        else:
            high = middle
    return -1


@subroutine
def first_child(ngrams: Ngrams, depth: int, record: int) -> int:
    """A level has one record more than its size, which ends the children of the last."""
    data, level = ngrams.data, level_of(ngrams, depth)
    if depth == 0:
        return read_at(data, level.start + record * level.width + 8, np.int64)
    low, high = 0, level.step_count
    while high - low > 1:
        middle = (low + high) >> 1
        if read_at(data, level.steps + 8 * middle, np.int64) <= record:
            low = middle
        else:
            high = middle
    bit = (record + 1) * level.width - level.child_bits
    return low << level.child_bits | read_bits(data, level.start, bit, level.child_bits)


@inline
def trie_weights(data: HostArray, level: Level, record: int) -> tuple[Any, Any]:
    """A record's probability, without its sign, and its back-off, which the top level lacks."""
    bit = record * level.width + level.word_bits
    if level.centres == 0:
        probability = read_bits(data, level.start, bit, level.probability_bits)
        backoff = read_bits(data, level.start, bit + level.probability_bits, level.backoff_bits)
        return from_bits(np.int32(probability)), from_bits(np.int32(backoff))
    backoff = read_bits(data, level.start, bit, level.backoff_bits)
    probability = read_bits(data, level.start, bit + level.backoff_bits, level.probability_bits)
    if level.backoff_bits:
        backoff += 1 << level.probability_bits
    return (
        read_at(data, level.centres + 4 * probability, np.float32),
        read_at(data, level.centres + 4 * backoff, np.float32),
    )
