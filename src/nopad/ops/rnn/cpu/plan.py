"""How a batch is shared among threads.

Sequences are cut into *groups* that advance in lockstep, and each direction of a group is a *run*.
Threads with a run each never meet. When sequences are few or uneven, a *crew* of threads shares a
run instead, each with its slice of the units, and so of the weights; they meet at every step.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from nopad.cpu.formats import Format
from nopad.cpu.gemm import panel_width
from nopad.cpu.jit import inline, routine, subroutine
from nopad.cpu.runtime.call import Call, allocate, allocate_zeros
from nopad.cpu.runtime.crew import new_boards
from nopad.cpu.runtime.scheduler import Team, team_for
from nopad.ops.rnn.cpu.layout import Layout
from nopad.tensors.arrays import HostArray

_USUAL_GROUP, _LARGEST_GROUP = 128, 192
_LARGEST_CREW = 16

# The cost model. It only chooses between plans, which all give the same bits.
_WORDS_PER_NANOSECOND = 40  # multiplied and added
_POINTWISE_DEPTH = 32  # a gate's activation costs as much as this many words
_ROWS_PER_STEP = 2  # a step streams all the recurrent weights, however few rows are live
_NANOSECONDS_PER_MEETING = 150  # for each member of the crew
_NANOSECONDS_PER_SHARED_UNIT = 1.5  # the cores of a crew read each other's results


class Costs(NamedTuple):
    """In nanoseconds, for one direction."""

    input_row: float
    recurrent_row: float
    shared_row: float
    step: float
    meetings: float  # of a step
    directions: int
    panels: int  # the most slices


class Plan(NamedTuple):
    """Group g is `order[bounds[g]:bounds[g + 1]]`."""

    offsets: HostArray
    order: HostArray  # longest first, so the live sequences of a group are always a prefix
    bounds: HostArray
    boards: HostArray
    crew: int  # the tasks of each run
    slices: int  # either `crew`, or 1 if only the input product is worth sharing
    largest: int  # the most sequences in a group
    slots: int  # how many runs need scratch memory of their own
    row_nanoseconds: float


def costs_of(layout: Layout, dtype: Any, form: Format, backward: bool) -> Costs:
    per_word = layout.gates * layout.block / _WORDS_PER_NANOSECOND
    product = per_word * layout.outputs / form.per_word
    return Costs(
        input_row=0.0 if backward else per_word * layout.inputs / form.per_word,
        recurrent_row=product + per_word * _POINTWISE_DEPTH,
        shared_row=_NANOSECONDS_PER_SHARED_UNIT * (layout.aux if backward else layout.outputs),
        step=product * _ROWS_PER_STEP,
        meetings=float(_NANOSECONDS_PER_MEETING * (layout.stages + backward)),
        directions=layout.directions,
        panels=layout.block // panel_width(dtype),
    )


@inline
def make_plan(call: Call, costs: Costs, offsets: HostArray) -> tuple[Team, Plan]:
    """For a batch of at least one sequence. Its job has `len(plan.boards) * plan.crew` tasks."""
    ranked = allocate(call, (2, len(offsets) - 1), np.int64)
    order, lengths = ranked[0], ranked[1]
    _rank(call, offsets, order, lengths)
    team = team_for(call, costs.directions * _cost(costs, offsets[len(order)], lengths[0], 1, 1))
    choice = allocate(call, 5 + len(order), np.int64)
    _choose(lengths, costs, team.size, choice)
    runs, crew = choice[0] * costs.directions, choice[1]
    slots, per_row = runs if crew > 1 else team.size, costs.input_row + costs.recurrent_row
    boards = new_boards(call, runs, crew)
    return team, Plan(
        offsets, order, choice[4:], boards, crew, choice[2], choice[3], slots, per_row
    )


@routine
def _rank(call: Call, offsets: HostArray, order: HostArray, lengths: HostArray) -> None:
    """Sort the sequences by counting, longest first."""
    longest, shortest = 0, offsets[1]
    for i in range(len(order)):
        length = offsets[i + 1] - offsets[i]
        longest, shortest = max(longest, length), min(shortest, length)
    places = allocate_zeros(call, longest - shortest + 2, np.int64)
    for i in range(len(order)):
        places[longest - offsets[i + 1] + offsets[i] + 1] += 1
    for at in range(1, len(places)):
        places[at] += places[at - 1]
    for i in range(len(order)):
        length = offsets[i + 1] - offsets[i]
        order[places[longest - length]], lengths[places[longest - length]] = i, length
        places[longest - length] += 1


@inline
def _cost(costs: Costs, rows: int, steps: int, crew: int, slices: int) -> float:
    """How long a run takes."""
    total = (
        rows * costs.input_row / crew + (rows * costs.recurrent_row + steps * costs.step) / slices
    )
    if slices > 1:
        total += steps * slices * costs.meetings
    return total + rows * costs.shared_row if crew > 1 else total


@routine
def _choose(lengths: HostArray, costs: Costs, threads: int, choice: HostArray) -> None:
    """Set `choice` to the number of groups, the crew, its slices, the largest group, the bounds."""
    bounds, least = choice[4:], math.inf
    choice[1] = choice[2] = 1
    for crew in range(1, min(threads, _LARGEST_CREW) + 1):
        count = _cut(lengths, costs, threads // crew, bounds)
        # Sharing the input product alone is no use where there is none.
        for slices in range(1 if costs.input_row else crew, crew + 1, max(crew - 1, 1)):
            slowest = total = 0.0
            for group in range(count):
                rows = 0
                for i in range(bounds[group], bounds[group + 1]):
                    rows += lengths[i]
                time = _cost(costs, rows, lengths[bounds[group]], crew, slices)
                slowest, total = max(slowest, time), total + time
            # The members with the most panels set the pace.
            uneven = (costs.panels + slices - 1) // slices * slices / costs.panels
            time = uneven * max(slowest, total * costs.directions / (threads // crew))
            if slices <= costs.panels and time < least:
                least, choice[1], choice[2] = time, crew, slices
    choice[0], choice[3] = _cut(lengths, costs, threads // choice[1], bounds), 0
    for group in range(choice[0]):
        choice[3] = max(choice[3], bounds[group + 1] - bounds[group])


@subroutine
def _cut(lengths: HostArray, costs: Costs, crews: int, bounds: HostArray) -> int:
    """Cut sorted lengths into groups such that the costliest is as cheap as can be.

    Neighbours in length stay together, so that a group keeps its height almost to the end.
    """
    # As many runs as a multiple of the crews, so that all finish together.
    unit = crews // costs.directions if crews % costs.directions == 0 else crews
    wanted = unit * ((len(lengths) - 1) // (unit * _USUAL_GROUP) + 1)
    low = high = 0.0
    for i in range(len(lengths)):
        high += _cost(costs, lengths[i], lengths[i], 1, 1)
    # With fewer sequences than wanted, every limit fits. Those below one row's cost are all alike.
    while wanted > 1 and high - low > 0.005 * high and high > costs.recurrent_row:
        middle = (low + high) / 2
        if _fill(lengths, costs, middle, bounds) <= wanted:
            high = middle
        else:
            low = middle
    return _fill(lengths, costs, high, bounds)


@subroutine
def _fill(lengths: HostArray, costs: Costs, limit: float, bounds: HostArray) -> int:
    """Fill groups in turn, each up to a cost of `limit`."""
    count = first = bounds[0] = 0
    while first < len(lengths):
        last, rows = first + 1, lengths[first]
        while last < min(len(lengths), first + _LARGEST_GROUP):
            rows += lengths[last]
            if _cost(costs, rows, lengths[first], 1, 1) > limit:
                break
            last += 1
        count += 1
        first = bounds[count] = last
    return count
