"""A tree of the prefixes of many texts, in two flat arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nopad.cpu.jit import inline
from nopad.tensors.arrays import HostArray

OUTSIDE, ROOT = 0, 1  # the nodes of what begins no text, and of the empty prefix
_LETTER_BITS = 21


class Trie(NamedTuple):
    """Nodes are numbered by depth, so that a node's children are neighbours, in order of letter."""

    children: HostArray  # (nodes + 1,): where each node's begin
    letters: HostArray  # the code point that leads to each node


def code_points(texts: Sequence[str]) -> tuple[HostArray, HostArray]:
    """All the letters, and the offsets of the texts among them."""
    letters = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<i4")
    return letters.astype(np.int32), np.cumsum([0, *map(len, texts)], dtype=np.int64)


def build_trie(texts: Sequence[str]) -> tuple[Trie, HostArray, HostArray]:
    """Also return the node that each letter of the texts leads to, and the texts' offsets."""
    letters, offsets = code_points(texts)
    nodes, edges, count = np.empty(len(letters), np.int64), [np.zeros(ROOT + 1, np.int64)], ROOT + 1
    at, ends, parents = offsets[:-1], offsets[1:], np.full(len(texts), ROOT)
    while (goes_on := at < ends).any():
        at, ends, parents = at[goes_on], ends[goes_on], parents[goes_on]
        level, places = np.unique(parents << _LETTER_BITS | letters[at], return_inverse=True)
        nodes[at] = parents = count + places
        edges.append(level)
        at, count = at + 1, count + len(level)
    parents, letters = np.divmod(np.concatenate(edges), 1 << _LETTER_BITS)
    children = ROOT + 1 + np.searchsorted(parents[ROOT + 1 :], np.arange(count + 1))
    return Trie(children.astype(np.int32), letters.astype(np.int32)), nodes, offsets


NO_TEXTS = build_trie([])[0]


def parents_in(trie: Trie) -> HostArray:
    nodes = np.arange(len(trie.letters), dtype=np.int32)
    return np.concatenate([np.zeros(ROOT + 1, np.int32), np.repeat(nodes, np.diff(trie.children))])


@inline
def child_of(trie: Trie, node: int, letter: int) -> int:
    at = int(trie.children[node])
    count = trie.children[node + 1] - at
    while count > 1:
        half = count >> 1
        at += half if trie.letters[at + half] <= letter else 0
        count -= half
    return at if count == 1 and trie.letters[at] == letter else OUTSIDE
