"""How a batch is shared among threads.

Sequences are cut into *groups* that advance in lockstep, and each direction of a group is a *run*.
Threads with a run each never meet. When sequences are few or uneven, a *crew* of threads shares a
run instead, each with its slice of the units, and so of the weights; they meet at every step.
"""

import math
from typing import NamedTuple

import numpy as np

from nopad.cpu.jit import inline, serial, subroutine
from nopad.cpu.threads import Team
from nopad.ops.rnn.cpu.layout import Layout
from nopad.tensors.arrays import HostArray

_USUAL_GROUP, _LARGEST_GROUP = 96, 128
_LARGEST_CREW = 16
_NANOSECONDS_PER_WINDOW = 200_000_000

# The cost model. It only chooses between plans, which all give the same bits.
_MULTIPLY_ADDS_PER_NANOSECOND = 40
_POINTWISE_DEPTH = 32  # a gate's activation costs as much as this many multiply-adds
_ROWS_PER_STEP = 2  # a step streams all the recurrent weights, however few rows are live
_NANOSECONDS_PER_MEETING = 350  # for each member of the crew
_NANOSECONDS_PER_SHARED_UNIT = 1.5  # the cores of a crew read each other's results


class Groups(NamedTuple):
    """Group g is `order[bounds[g]:bounds[g + 1]]`."""

    offsets: HostArray
    order: HostArray  # longest first, so the live sequences of a group are always a prefix
    bounds: HostArray
    crew: int  # the tasks of each run
    slices: int  # either `crew`, or 1 if only the input product is worth sharing


class Plan(NamedTuple):
    team: Team
    nanoseconds: float  # of a window
    windows: int  # each takes every run some steps further; Ctrl-C is noticed between them
    groups: Groups
    largest: int  # the most sequences in a group
    runs: int

    @property
    def slots(self) -> int:
        """How many runs need scratch memory of their own."""
        return self.runs if self.groups.crew > 1 else self.team.size


class _Costs(NamedTuple):
    """In nanoseconds, for one direction."""

    input_row: float
    recurrent_row: float
    shared_row: float
    meetings_per_step: int


def make_plan(layout: Layout, offsets: HostArray, width: int, backward: bool) -> Plan:
    """Plan the time loop, forward or backward, for panels of the given width."""
    per_depth = layout.gates * layout.block / _MULTIPLY_ADDS_PER_NANOSECOND
    costs = _Costs(
        input_row=0.0 if backward else per_depth * layout.inputs,
        recurrent_row=per_depth * (layout.outputs + _POINTWISE_DEPTH),
        shared_row=_NANOSECONDS_PER_SHARED_UNIT * (layout.aux if backward else layout.outputs),
        meetings_per_step=layout.stages + backward,
    )
    negated = offsets[:-1] - offsets[1:]
    order = negated.argsort(kind="stable")
    lengths = -negated[order]
    rows, longest = int(offsets[-1]), int(lengths[0]) if len(lengths) else 0
    nanoseconds = layout.directions * _cost(costs, rows, longest, 1, 1)
    team = Team(nanoseconds)

    bounds = np.empty(len(order) + 1, np.int64)
    limits = team.size, layout.directions, layout.block // width
    count, largest, crew, slices, slowest = _choose(lengths, costs, limits, bounds)
    windows = max(1, min(longest, math.ceil(slowest / _NANOSECONDS_PER_WINDOW)))
    if windows > 1:
        team = Team(nanoseconds := nanoseconds / windows)
    groups = Groups(offsets, order, bounds[: count + 1], crew, slices)
    return Plan(team, nanoseconds, windows, groups, largest, count * layout.directions)


@inline
def _cost(costs: _Costs, rows: int, steps: int, crew: int, slices: int) -> float:
    """How long a run takes."""
    total = rows * costs.input_row / crew
    total += (rows + steps * _ROWS_PER_STEP) * costs.recurrent_row / slices
    if slices > 1:
        total += steps * costs.meetings_per_step * slices * _NANOSECONDS_PER_MEETING
    return total + (rows * costs.shared_row if crew > 1 else 0)


@serial
def _choose(
    lengths: HostArray, costs: _Costs, limits: tuple[int, int, int], bounds: HostArray
) -> tuple[int, int, int, int, float]:
    """Try every size of crew, and leave the groups of the best in `bounds`.

    Returns:
        The number of groups, the size of the largest, the crew, its slices, and the slowest run.
    """
    threads, directions, panels = limits
    best = math.inf, 1, 1
    for crew in range(1, min(threads, _LARGEST_CREW) + 1):
        count = _cut(lengths, costs, threads // crew, directions, bounds)
        for slices in (1, crew):
            # Sharing the input product alone is no use where there is none.
            if slices <= panels and (slices == crew or costs.input_row > 0):
                slowest, total = _survey(lengths, costs, bounds[: count + 1], crew, slices)
                # The members with the most panels set the pace.
                uneven = math.ceil(panels / slices) * slices / panels
                time = uneven * max(slowest, total * directions / (threads // crew))
                if time < best[0]:
                    best = time, crew, slices
    _, crew, slices = best
    count = _cut(lengths, costs, threads // crew, directions, bounds)
    largest = 0
    for group in range(count):
        largest = max(largest, bounds[group + 1] - bounds[group])
    return (
        count,
        largest,
        crew,
        slices,
        _survey(lengths, costs, bounds[: count + 1], crew, slices)[0],
    )


@inline
def _survey(
    lengths: HostArray, costs: _Costs, bounds: HostArray, crew: int, slices: int
) -> tuple[float, float]:
    """The time of the slowest group, and of all together."""
    slowest = total = 0.0
    for group in range(len(bounds) - 1):
        rows = 0
        for i in range(bounds[group], bounds[group + 1]):
            rows += lengths[i]
        time = _cost(costs, rows, lengths[bounds[group]], crew, slices)
        slowest, total = max(slowest, time), total + time
    return slowest, total


@subroutine
def _cut(lengths: HostArray, costs: _Costs, crews: int, directions: int, bounds: HostArray) -> int:
    """Cut sorted lengths into groups such that the costliest is as cheap as can be.

    Neighbours in length stay together, so that a group keeps its height almost to the end.
    """
    # As many runs as a multiple of the crews, so that all finish together.
    unit = max(1, crews // directions) if crews % directions == 0 else crews
    wanted = unit * max(1, len(lengths) // (unit * _USUAL_GROUP))
    low = high = 0.0
    for length in lengths:
        high += _cost(costs, length, length, 1, 1)
    # With fewer sequences than wanted, every limit fits. Those below one row's cost are all alike.
    while wanted > 1 and high - low > 0.005 * high and high > costs.recurrent_row:
        middle = (low + high) / 2
        if _fill(lengths, costs, middle, len(lengths), bounds) <= wanted:
            high = middle
        else:
            low = middle
    return _fill(lengths, costs, high, _LARGEST_GROUP, bounds)


@inline
def _fill(lengths: HostArray, costs: _Costs, limit: float, largest: int, bounds: HostArray) -> int:
    """Fill groups in turn, each up to a cost of `limit`, and split those with too many members."""
    count = first = bounds[0] = 0
    while first < len(lengths):
        last, rows = first + 1, lengths[first]
        while last < len(lengths):
            rows += lengths[last]
            if _cost(costs, rows, lengths[first], 1, 1) > limit:
                break
            last += 1
        pieces = (last - first + largest - 1) // largest
        for piece in range(1, pieces + 1):
            count += 1
            bounds[count] = first + (last - first) * piece // pieces
        first = last
    return count
