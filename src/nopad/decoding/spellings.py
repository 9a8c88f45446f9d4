"""Every way in which labels spell a known text, and the way that fits some frames best."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nopad.cpu.jit import inline, subroutine
from nopad.cpu.runtime.call import Call, allocate, entry
from nopad.cpu.runtime.scheduler import poll
from nopad.decoding.scripts import is_mark
from nopad.decoding.subwords import to_bytes
from nopad.decoding.vocabulary import Vocabulary
from nopad.tensors.arrays import HostArray

SOURCE, TARGET, LABEL = range(3)  # the columns of an edge
_NO_SPACE, _MAY_BE_A_SPACE, _A_SPACE = range(3)
_LEAST_STRETCH = 256


class Graph(NamedTuple):
    """Paths from node 0 to either of the last two spell the text.

    Node 2i is before its byte i, not counting spaces, and node 2i + 1 is there after a space.
    """

    edges: HostArray  # in order of SOURCE
    offsets: list[int]  # of the words, in bytes
    unspelt: int | None  # the first word that no path gets past


def graph_of(vocabulary: Vocabulary, words: list[str], wildcard: str | None = None) -> Graph:
    """The wildcard's label is the one after the vocabulary's last."""
    # No label has the byte 0xFF in a longer piece, since no letter does.
    parts = [b"\xff" if word == wildcard else to_bytes(word) for word in words]
    text, offsets = b"".join(parts), np.cumsum([0, *map(len, parts)]).tolist()
    gaps = _gaps_in(vocabulary, words, offsets, wildcard)
    wild = {at for at, word in zip(offsets, words, strict=False) if word == wildcard}
    edges, reached = [], {0}
    for node in range(2 * len(text)):
        if node not in reached:
            continue
        if node // 2 in wild:
            steps = [(node // 2 * 2 + 2, len(vocabulary.pieces))]
        else:
            steps = [*_steps_from(vocabulary, text, gaps, node)]
        edges += [(node, target, label) for target, label in steps]
        reached.update(target for target, _ in steps)
    leads_on, kept = {2 * len(text), 2 * len(text) + 1}, []
    for edge in reversed(edges):
        if edge[TARGET] in leads_on:
            leads_on.add(edge[SOURCE])
            kept.append(edge)
    stuck_in = int(np.searchsorted(offsets, max(reached) // 2, "right")) - 1
    unspelt = None if 0 in leads_on else stuck_in
    return Graph(np.array(kept[::-1], np.int64).reshape(-1, 3), offsets, unspelt)


def _gaps_in(
    vocabulary: Vocabulary, words: list[str], offsets: list[int], wildcard: str | None
) -> list[int]:
    """What is before each byte, and after the last."""
    gaps, before_is_loose = [_NO_SPACE] * (offsets[-1] + 1), True
    for word, start in zip(words, offsets, strict=False):
        at, before_is_mark = start, False
        for letter in "*" if word == wildcard else word:
            is_loose = word == wildcard or vocabulary.stands_alone(letter)
            if is_loose or before_is_loose:
                gaps[at] = _MAY_BE_A_SPACE
            elif at == start:
                gaps[at] = _A_SPACE if " " in vocabulary.letters else _MAY_BE_A_SPACE
            elif before_is_mark or is_mark(letter):  # some tokenizers make a word of each mark
                gaps[at] = _MAY_BE_A_SPACE
            at += len(to_bytes(letter))
            before_is_loose, before_is_mark = is_loose, is_mark(letter)
    gaps[-1] = _MAY_BE_A_SPACE
    return gaps


def _steps_from(
    vocabulary: Vocabulary, text: bytes, gaps: list[int], node: int
) -> Iterator[tuple[int, int]]:
    """Each label that may come next, after the node that it leads to."""
    start, labels, pieces = node // 2, vocabulary.labels_by_bytes, vocabulary.pieces
    needs_a_space = gaps[start] == _A_SPACE and node % 2 == 0
    if needs_a_space:  # elsewhere a separator counts as a blank
        yield from ((node + 1, label) for label in labels[b""] if pieces[label])
    for end in range(start + 1, min(start + vocabulary.most_bytes, len(text)) + 1):
        for label in labels.get(text[start:end], ()):
            leads, trails = pieces[label][0] == " ", pieces[label][-1] == " "
            starts_well = gaps[start] != _NO_SPACE if leads else not needs_a_space
            if starts_well and not (trails and gaps[end] == _NO_SPACE):
                yield 2 * end + trails, label
        if gaps[end] == _A_SPACE:
            return


def likeliest_path(graph: Graph, scores: HostArray, blank: int) -> HostArray:
    """The edges of the best path through the frames or, if none fits, those of a shortest one."""
    edges, nodes = graph.edges, 2 * graph.offsets[-1] + 2
    if len(np.unique(edges[:, SOURCE])) == len(edges):
        return edges
    is_used = np.zeros(len(edges), np.int8)
    if _choose(scores, blank, edges, nodes, is_used):
        return edges[is_used != 0]
    lengths, best = np.zeros(nodes, np.int64), {}
    for at, (source, target, _) in reversed([*enumerate(edges.tolist())]):
        if source not in best or lengths[target] + 1 < lengths[source]:
            best[source], lengths[source] = at, lengths[target] + 1
    path = [best[0]]
    while (node := edges[path[-1], TARGET]) in best:
        path.append(best[node])
    return edges[path]


@entry
def _choose(
    call: Call, scores: HostArray, blank: int, edges: HostArray, nodes: int, is_used: HostArray
) -> bool:
    """Viterbi's search, whose states are a blank at each node and then the edges.

    It keeps the states at the start of each stretch of frames, and traces a stretch back by
    computing it again.
    """
    count, frames = nodes + len(edges), len(scores)
    stretch = max(_LEAST_STRETCH, int(math.sqrt(2.0 * frames)))
    stretches = (frames + stretch - 1) // stretch
    kept = allocate(call, (stretches + 1, count), np.float64)
    origins = allocate(call, (min(stretch, frames), count), np.int32)
    best = allocate(call, (nodes, 2), np.float64)
    best_states = allocate(call, (nodes, 2), np.int32)
    work = origins, best, best_states
    kept[0] = -np.inf
    kept[0, 0] = 0
    for index in range(stretches):
        for state in range(count):
            kept[index + 1, state] = kept[index, state]
        own = scores[index * stretch : (index + 1) * stretch]
        _sweep(call, own, blank, edges, kept[index + 1], work)
    _find_best(edges, kept[stretches], best, best_states)
    end = nodes - 2 + int(best[nodes - 1, 0] > best[nodes - 2, 0])
    if not best[end, 0] > -np.inf:
        return False
    state = int(best_states[end, 0])
    for index in range(stretches - 1, -1, -1):
        own = scores[index * stretch : (index + 1) * stretch]
        if index < stretches - 1:  # the last stretch's origins are still at hand
            _sweep(call, own, blank, edges, kept[index], work)
        for frame in range(len(own) - 1, -1, -1):
            if state >= nodes:
                is_used[state - nodes] = 1
            state = int(origins[frame, state])
    return True


@subroutine
def _sweep(
    call: Call, scores: HostArray, blank: int, edges: HostArray, states: HostArray, work: Any
) -> None:
    origins, best, best_states = work
    nodes = len(best)
    for frame in range(len(scores)):
        _find_best(edges, states, best, best_states)
        for node in range(nodes):
            states[node] = best[node, 0] + scores[frame, blank]
            origins[frame, node] = best_states[node, 0]
        for edge in range(len(edges)):
            source, label, state = edges[edge, SOURCE], edges[edge, LABEL], nodes + edge
            rank = int(_label_of(edges, best_states[source, 0] - nodes) == label)  # a repeat
            enters = best[source, rank] > states[state]
            origins[frame, state] = best_states[source, rank] if enters else state
            states[state] = max(best[source, rank], states[state]) + scores[frame, label]
        poll(call, 4.0 * len(states))


@subroutine
def _find_best(
    edges: HostArray, states: HostArray, best: HostArray, best_states: HostArray
) -> None:
    """For each node, the best state that is there, and the best that has another label."""
    nodes = len(best)
    for node in range(nodes):
        best[node, 0], best[node, 1] = states[node], -np.inf
        best_states[node, 0] = best_states[node, 1] = node
    for edge in range(len(edges)):
        node, score = edges[edge, TARGET], states[nodes + edge]
        if not score > best[node, 1]:
            continue
        is_other = _label_of(edges, best_states[node, 0] - nodes) != edges[edge, LABEL]
        if score > best[node, 0]:
            if is_other:
                best[node, 1], best_states[node, 1] = best[node, 0], best_states[node, 0]
            best[node, 0], best_states[node, 0] = score, nodes + edge
        elif is_other:
            best[node, 1], best_states[node, 1] = score, nodes + edge


@inline
def _label_of(edges: HostArray, edge: int) -> int:
    return edges[edge, LABEL] if edge >= 0 else -1
