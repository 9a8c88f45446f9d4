"""One pass over a KenLM file, for all the damage that can show in a format without a checksum.

Each kernel returns the place of the first fault, or 0.
"""

import math
from collections.abc import Sequence

import numpy as np

from nopad.cpu.jit import inline
from nopad.cpu.runtime.call import Call, entry
from nopad.cpu.runtime.scheduler import poll
from nopad.ngram.packed import find_slot, read_at, read_bits
from nopad.ngram.tables import Level, Ngrams, first_child, level_of, trie_weights
from nopad.tensors.arrays import HostArray
from nopad.tensors.errors import FormatError

_NANOSECONDS_PER_NGRAM = 20
# Zeros read as a probability of 1. Writers give that to marks such as <s>; more is a lost page.
_MOST_CERTAIN_WORDS = 4


def check_ngrams(ngrams: Ngrams, counts: Sequence[int]) -> None:
    for depth, count in enumerate(counts):
        if at := _find_wrong_ngram(ngrams, depth, count):
            raise FormatError(f"its {depth + 1}-grams are damaged, as seen from byte {at}.")


@entry
def _find_wrong_ngram(call: Call, ngrams: Ngrams, depth: int, count: int) -> int:
    data, level = ngrams.data, level_of(ngrams, depth)
    if depth > 0 and ngrams.is_trie:
        return _find_wrong_record(call, ngrams, depth)
    if depth > 0:
        return _find_wrong_slot(call, data, level, count)
    certain = 0
    for at in range(level.start, level.start + level.size * level.width, level.width):
        if not _are_weights(read_at(data, at, np.float32), read_at(data, at + 4, np.float32)):
            return at
        certain += int(read_at(data, at, np.int64) == 0)
        if certain > _MOST_CERTAIN_WORDS:
            return at
    return 0


@inline
def _find_wrong_slot(call: Call, data: HostArray, level: Level, count: int) -> int:
    filled = 0
    for at in range(level.start, level.start + level.size * level.width, level.width):
        key = read_at(data, at, np.int64)
        if key != 0:
            backoff = read_at(data, at + 12, np.float32) if level.width > 12 else 0.0
            if not _are_weights(read_at(data, at + 8, np.float32), backoff):
                return at
            if find_slot(data, level.start, level.size, level.width, key) != at:
                return at
            filled += 1
            poll(call, _NANOSECONDS_PER_NGRAM)
    # KenLM adds the n-grams that a pruned model lacks, and does not count them.
    return 0 if count <= filled < level.size else level.start


@inline
def _find_wrong_record(call: Call, ngrams: Ngrams, depth: int) -> int:
    """The parents must share out all records in order, and each one's words must rise."""
    data, level, parents = ngrams.data, level_of(ngrams, depth), level_of(ngrams, depth - 1)
    first, word_count = 0, level_of(ngrams, 0).size
    for parent in range(parents.size + 1):
        last, previous = first_child(ngrams, depth - 1, parent), -1
        least = level.size if parent == parents.size else first
        if not least <= last <= (level.size if parent else 0):
            return parents.start + parent * parents.width // (8 if depth > 1 else 1)
        for record in range(first, last):
            word = read_bits(data, level.start, record * level.width, level.word_bits)
            probability, backoff = trie_weights(data, level, record)
            if not (previous < word < word_count and _are_weights(probability, backoff)):
                return level.start + record * level.width // 8
            previous = word
        poll(call, _NANOSECONDS_PER_NGRAM * (1 + last - first))
        first = last
    return 0


@inline
def _are_weights(probability: float, backoff: float) -> bool:
    return not math.isnan(probability) and backoff < math.inf
