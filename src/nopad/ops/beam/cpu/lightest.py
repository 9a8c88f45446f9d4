"""pyctcdecode's choice of frames: where paths merge, those of the lightest that is still alive.

It ranks the two endings of a prefix apart, visits them best first, and keeps the frames that it
saw last. Only marks are chosen here, so texts and scores are the same with or without.
"""

import numpy as np

from nopad.cpu.jit import inline, subroutine
from nopad.ops.beam.cpu.slots import (
    BEST_MARK,
    BLANK_MARK,
    BONUS,
    HEAVIEST,
    IN_BLANK,
    IN_LABEL,
    LABEL_MARK,
    LAST,
    ORIGIN,
    PARENT,
    SIZE,
    STAYED,
    Beam,
)
from nopad.ops.beam.cpu.words import NONE, Spellings


@subroutine
def choose_marks(beam: Beam, spellings: Spellings, margin: float) -> None:
    """Overrule the marks that this frame's paths will go on from."""
    scores, best = beam.scores, -np.inf
    for at in range(beam.counts[SIZE]):
        slot = beam.members[at]
        best = max(best, max(scores[slot, IN_BLANK], scores[slot, IN_LABEL]) + scores[slot, BONUS])
    for at in range(beam.counts[SIZE]):
        _choose(beam, spellings, beam.members[at], best - margin)


@inline
def _choose(beam: Beam, spellings: Spellings, slot: int, bar: float) -> None:
    links, label, parent = beam.links, beam.links[slot, LAST], beam.links[slot, PARENT]
    if label == NONE:
        return
    in_blank, in_label = _rank(beam, slot, IN_BLANK, bar), _rank(beam, slot, IN_LABEL, bar)
    if min(in_blank, in_label) < np.inf:
        links[slot, BEST_MARK] = links[slot, BLANK_MARK if in_blank < in_label else LABEL_MARK]
    lowest, origin = in_label, int(STAYED)
    letters = spellings.offsets[label + 1] - spellings.offsets[label] - spellings.spaces[label]
    if letters == 0 and in_blank < lowest:  # a second separator adds no text
        lowest, origin = in_blank, links[slot, BLANK_MARK]
    if parent != NONE:
        rank = _rank(beam, parent, IN_BLANK, bar)
        if rank < lowest:
            lowest, origin = rank, links[parent, BLANK_MARK]
        rank = _rank(beam, parent, IN_LABEL, bar)
        if rank < lowest and links[parent, LAST] != label:
            lowest, origin = rank, links[parent, LABEL_MARK]
    if lowest < np.inf:
        links[slot, ORIGIN], beam.scores[slot, HEAVIEST] = origin, np.inf


@inline
def _rank(beam: Beam, slot: int, ending: int, bar: float) -> float:
    """Infinite for an ending that pyctcdecode would have dropped."""
    rank = beam.scores[slot, ending] + beam.scores[slot, BONUS]
    return rank if rank > bar else np.inf
