"""An Aho-Corasick automaton of hotwords, which start where words do.

It reads a space after each word, and no other. A mark that continues no phrase is passed over.
"""

from typing import NamedTuple

import numpy as np

from nopad.cpu.jit import inline, serial
from nopad.ops.beam.cpu.letters import MARK, SPACE, kind_of
from nopad.ops.beam.cpu.trie import NO_TEXTS, OUTSIDE, ROOT, Trie, child_of
from nopad.tensors.arrays import HostArray


class Hotwords(NamedTuple):
    trie: Trie
    fallbacks: HostArray  # the node of the longest suffix that also begins a phrase
    gains: HostArray  # the weights of the phrases that end here
    advances: HostArray  # lent to an unfinished phrase, to keep it in the beam
    most_gain: float = 0.0
    most_advance: float = 0.0


NO_HOTWORDS = Hotwords(NO_TEXTS, np.zeros(2, np.int64), np.zeros(2), np.zeros(2))


@inline
def continued(hotwords: Hotwords, node: int, symbol: int) -> int:
    """The node of the longest phrase that goes on with `symbol`, or OUTSIDE."""
    while node != OUTSIDE:
        child = child_of(hotwords.trie, node, symbol)
        if child != OUTSIDE:
            return child
        node = hotwords.fallbacks[node]
    return OUTSIDE


@inline
def follow(hotwords: Hotwords, node: int, symbol: int) -> int:
    child = continued(hotwords, node, symbol)
    return ROOT if child == OUTSIDE and symbol == SPACE else child


@inline
def unfinished(hotwords: Hotwords, node: int) -> int:
    """Leave the phrases that ended at a break, which have no bearing on the future."""
    while node != ROOT and hotwords.trie.children[node] == hotwords.trie.children[node + 1]:
        node = hotwords.fallbacks[node]
    return node


@inline
def _has_a_mark_next(trie: Trie, node: int, script: HostArray) -> bool:
    marks = 0
    for child in range(trie.children[node], trie.children[node + 1]):
        marks += kind_of(script, trie.letters[child]) == MARK
    return marks > 0


@serial
def link(hotwords: Hotwords, script: HostArray) -> None:
    """Fill in the fallbacks, which are OUTSIDE, and give each node what its suffixes earn."""
    trie, fallbacks, gains, advances, _, _ = hotwords
    for parent in range(ROOT, len(fallbacks)):
        for node in range(trie.children[parent], trie.children[parent + 1]):
            symbol = int(trie.letters[node])
            fallback = follow(hotwords, fallbacks[parent], symbol)
            gains[node] += gains[fallback]
            if fallback == OUTSIDE and kind_of(script, symbol) == MARK:
                # Other phrases go on past the mark, unless more marks could then earn again.
                may_earn = gains[node] != 0 or _has_a_mark_next(trie, node, script)
                fallback = max(fallbacks[parent], ROOT) if may_earn else parent
            fallbacks[node], advances[node] = fallback, max(advances[node], advances[fallback])
