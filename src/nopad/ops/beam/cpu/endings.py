"""With a closed lexicon, the beam always keeps a prefix that may end the text.

Otherwise it could fill with unfinished words, and have no result. Such a prefix lives on blanks
where nothing better comes, so its score stays that of real paths.
"""

import numpy as np

from nopad.cpu.jit import inline, subroutine
from nopad.ops.beam.cpu import reading, words
from nopad.ops.beam.cpu.slots import (
    NEXT_BLANK,
    NEXT_LABEL,
    NEXT_TOTAL,
    PARENT,
    REVIVED,
    SIZE,
    TOTAL,
    Beam,
)
from nopad.ops.beam.cpu.words import NONE, Scorer


@inline
def _may_end(beam: Beam, scorer: Scorer, slot: int) -> bool:
    readings = beam.readings
    return words.earned(readings, reading.ended(scorer, readings, 2 * slot)) > -np.inf


@subroutine
def first(beam: Beam, scorer: Scorer, count: int) -> int:
    """The rank of the best of the sorted candidates that may end, or NONE."""
    for at in range(count):
        if beam.ranks[0, at] > -np.inf and _may_end(beam, scorer, beam.order[0, at]):
            return at
    return NONE


@inline
def keep_one(beam: Beam, scorer: Scorer, count: int) -> None:
    """Give it the beam's last place, if it would be cut."""
    order, ranks, last = beam.order[0], beam.ranks[0], len(beam.members) - 1
    at = first(beam, scorer, count)
    if at > last:
        order[at], order[last] = order[last], order[at]
        ranks[at], ranks[last] = ranks[last], ranks[at]


@subroutine
def revive(beam: Beam, scorer: Scorer, in_blank: float) -> None:
    """Let the best prefix that may end take a blank that is under the floor, if it needs to.

    Such a prefix, and what comes of it, is reported only as the best.
    """
    scores, links, is_found = beam.scores, beam.links, False
    for rank in range(beam.counts[SIZE]):
        slot = beam.members[rank]
        if links[slot, PARENT] != NONE and scores[slot, NEXT_LABEL] > -np.inf:
            links[slot, REVIVED] &= links[links[slot, PARENT], REVIVED]
        if not is_found and _may_end(beam, scorer, slot):
            is_found = True
            if scores[slot, NEXT_TOTAL] == -np.inf:
                scores[slot, NEXT_TOTAL] = scores[slot, NEXT_BLANK] = scores[slot, TOTAL] + in_blank
                links[slot, REVIVED] = 1
