"""The memory of one search: slots for prefixes, a hash table of them, and their ranking.

A prefix keeps one slot for as long as it lives. It has two endings: the paths now in a blank, and
those still in its last label. Each ending points into a shared log of marks, where a mark says that
a label began at a frame, after another mark.
"""

from typing import Any, NamedTuple

from numba import types

from nopad.cpu.compiler.tracing import Buffer, traced
from nopad.cpu.jit import inline, subroutine
from nopad.ops.beam.cpu.shortlist import BEYOND_THE_WIDTH
from nopad.ops.beam.cpu.words import NONE, PLACES, SUMS, Readings, Scorer, reads_text
from nopad.ops.rows.cpu.softmax import padded
from nopad.tensors.arrays import HostArray

# The columns of `Beam.scores`. The NEXT ones are after this frame, and HEAVIEST is the largest part
# of NEXT_LABEL. BONUS is from the text, and joins NEXT_TOTAL in the ranking.
TOTAL, IN_BLANK, IN_LABEL, NEXT_TOTAL, NEXT_BLANK, NEXT_LABEL, HEAVIEST, BONUS = range(8)
# The columns of `Beam.links`. ORIGIN is the mark behind HEAVIEST. KEY and ALIAS are hashes for the
# table, and KEPT is how many frames there were when the prefix was last kept, or NONE.
# REVIVED is 1 if all its paths went under the floor: see `endings`.
BEST_MARK, BLANK_MARK, LABEL_MARK, ORIGIN, LAST, KEY, ALIAS, PARENT_KEY, PARENT = range(9)
REVIVED, KEPT = 9, 10
# The columns of `Beam.marks`. Only a search for text has END, and MASS: the summed probability.
LABEL, FRAME, PREVIOUS, END, MASS = range(5)
MASS_OF_ONE = 2.0**32
# The entries of `Beam.counts`. The table's entries count from EPOCH, and lower ones are empty.
# TRIED counts the extensions of prefixes, as a measure of work.
SIZE, MARKS, FRAMES, SLOTS, SPARES, EPOCH, TRIED = range(7)
STAYED = -2  # as an ORIGIN: the paths were already in the label
_SORTED_RUN = 32


class Pruning(NamedTuple):
    width: int
    label_floor: float = -float("inf")  # a frame's less probable classes go, but for its best
    margin: float = float("inf")  # prefixes that are further behind the best go
    by_history: bool = False  # of prefixes that will earn the same, only the best stays
    shortlists: bool = False  # see `shortlist`


class Beam(NamedTuple):
    marks: HostArray  # a frame adds the width at most
    counts: HostArray
    norms: HostArray  # of this frame
    stays: HostArray  # rows by rank, for vector arithmetic
    members: HostArray  # the slots of the beam, best first
    spares: HostArray  # freed slots
    buckets: HostArray
    shortlist: HostArray
    order: HostArray  # (2, 2 * width): the slots of this frame's candidates, and room to sort them
    ranks: HostArray  # likewise, their scores
    scores: HostArray
    links: HostArray
    readings: Readings


@inline
def room_for(width: int, scorer: Scorer) -> int:
    """How many int64 hold all of a beam but its marks."""
    context = len(scorer.model.start)
    fixed = 17 + BEYOND_THE_WIDTH + context + scorer.lexicon.longest
    return fixed + (90 + 6 * (PLACES + SUMS) + 3 * context) * padded(width)


@inline
def mark_columns(scorer: Scorer) -> int:
    return MASS + 1 if reads_text(scorer) else PREVIOUS + 1


@inline
def beam_in(room: HostArray, marks: HostArray, width: int, scorer: Scorer) -> Beam:
    buckets = 8
    while buckets < 6 * width:
        buckets *= 2
    sizes = padded(width), buckets, len(scorer.model.start), scorer.lexicon.longest
    return _carve(room, marks, width, sizes)


@traced
def _carve(room: Any, marks: Any, width: Any, sizes: Any) -> Beam:
    size, buckets, context, longest = sizes
    address, whole, real, slots = room.address, types.int64, types.float64, 3 * width

    def take(dtype: Any, *shape: Any) -> Any:
        nonlocal address
        part = Buffer.at_address(address, dtype, shape)
        address += part.itemsize * part.size
        return part

    return Beam(
        marks,
        take(whole, 8),
        take(real, 4, 2),
        take(real, 4, size),
        take(whole, width),
        take(whole, slots),
        take(whole, buckets),
        take(whole, width + BEYOND_THE_WIDTH),
        take(whole, 2, 2 * width),
        take(real, 2, 2 * width),
        take(real, slots, BONUS + 1),
        take(whole, slots, KEPT + 1),
        Readings(
            take(whole, 2 * slots, PLACES),
            take(real, 2 * slots, SUMS),
            take(types.int32, 2 * slots + 1, context),
            take(types.int32, longest + 1),
        ),
    )


@traced
def with_fixed_columns(beam: Beam) -> Beam:
    """The same beam. A routine gets all sizes at run time, and would multiply at each access."""

    def fixed(table: Any, columns: int) -> Any:
        return Buffer(table.dtype, table.data, (table.shape[0], columns))

    places, sums, *rest = beam.readings
    return beam._replace(
        scores=fixed(beam.scores, BONUS + 1),
        links=fixed(beam.links, KEPT + 1),
        readings=Readings(fixed(places, PLACES), fixed(sums, SUMS), *rest),
    )


@inline
def take_slot(beam: Beam) -> int:
    counts = beam.counts
    if counts[SPARES] == 0:
        counts[SLOTS] += 1
        return counts[SLOTS] - 1
    counts[SPARES] -= 1
    return beam.spares[counts[SPARES]]


@inline
def free_slot(beam: Beam, slot: int) -> None:
    beam.spares[beam.counts[SPARES]] = slot
    beam.counts[SPARES] += 1


@inline
def clear_table(beam: Beam) -> None:
    beam.counts[EPOCH] += len(beam.links)


@inline
def look_up(beam: Beam, column: int, key: int) -> tuple[int, int]:
    """The slot that has `key` in `column`, or NONE, and the bucket where it belongs."""
    buckets, epoch = beam.buckets, beam.counts[EPOCH]
    at = key & (len(buckets) - 1)
    while buckets[at] >= epoch:
        if beam.links[buckets[at] - epoch, column] == key:
            return buckets[at] - epoch, at
        at = (at + 1) & (len(buckets) - 1)
    return NONE, at


@inline
def enter(beam: Beam, column: int, slot: int) -> int:
    """Put a slot in the table, unless one has its key. Return the one that is there now."""
    found, bucket = look_up(beam, column, beam.links[slot, column])
    if found != NONE:
        return found
    beam.buckets[bucket] = beam.counts[EPOCH] + slot
    return slot


@inline
def rank_of(beam: Beam, slot: int) -> float:
    return beam.scores[slot, NEXT_TOTAL] + beam.scores[slot, BONUS]


@subroutine
def sort_candidates(order: HostArray, ranks: HostArray, count: int) -> None:
    """Best first, and of equals the earlier. It is quick on what is nearly in order."""
    for item in range(count):
        slot, rank, at = order[0, item], ranks[0, item], item
        while at > item & -_SORTED_RUN and ranks[0, at - 1] < rank:
            order[0, at], ranks[0, at] = order[0, at - 1], ranks[0, at - 1]
            at -= 1
        order[0, at], ranks[0, at] = slot, rank
    run = int(_SORTED_RUN)
    while run < count:
        for start in range(0, count - run, 2 * run):
            left, right, end = start, start + run, min(start + 2 * run, count)
            if ranks[0, right - 1] >= ranks[0, right]:
                continue
            for at in range(start, right):
                order[1, at], ranks[1, at] = order[0, at], ranks[0, at]
            at = start
            while left < start + run:
                if right < end and ranks[0, right] > ranks[1, left]:
                    order[0, at], ranks[0, at] = order[0, right], ranks[0, right]
                    right += 1
                else:
                    order[0, at], ranks[0, at] = order[1, left], ranks[1, left]
                    left += 1
                at += 1
        run *= 2
