"""How a batch is shared among threads: sequences in groups, and steps in windows."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nopad.cpu.jit import inline, serial
from nopad.cpu.packing import copy, copy_padded
from nopad.cpu.threads import Team
from nopad.ops.rnn.cpu.layout import Layout
from nopad.tensors.arrays import HostArray

_USUAL_GROUP, _LARGEST_GROUP = 64, 192
# A step streams all the recurrent weights, however few rows are live. This is that cost in rows.
_ROWS_PER_STEP = 1
_NANOSECONDS_PER_WINDOW = 150_000_000
_MULTIPLY_ADDS_PER_NANOSECOND = 40


class Groups(NamedTuple):
    """Group g is `order[bounds[g]:bounds[g + 1]]`. Each of its directions is a *run*, a task."""

    offsets: HostArray
    order: HostArray  # longest first, so the live sequences of a group are always a prefix
    bounds: HostArray


class Plan(NamedTuple):
    team: Team
    nanoseconds: float  # of a window
    windows: list[tuple[int, int]]  # ranges of steps; Ctrl-C is noticed between them
    groups: Groups
    largest: int  # the most sequences in a group
    runs: int
    slow_runs: int  # the first runs are so long that other threads should help them


def make_plan(layout: Layout, offsets: HostArray, inputs: int) -> Plan:
    """Plan a pass in which each row is also multiplied by `inputs` columns of input weights."""
    negated = offsets[:-1] - offsets[1:]
    order = negated.argsort(kind="stable")
    lengths = -negated[order]
    per_row = layout.gates * layout.block * (inputs + layout.outputs + 32)
    nanoseconds = layout.directions * int(offsets[-1]) * per_row / _MULTIPLY_ADDS_PER_NANOSECOND
    windows = _windows(lengths, math.ceil(nanoseconds / _NANOSECONDS_PER_WINDOW))
    nanoseconds /= len(windows)
    team = Team(nanoseconds)

    # As many runs as a multiple of the threads, so that all finish together.
    unit = team.size // math.gcd(team.size, layout.directions)
    wanted = unit * math.ceil(len(order) / (unit * _USUAL_GROUP))
    bounds = np.empty(len(order) + 1, np.int64)
    count, largest, slow = _cut(lengths, wanted, team.size / layout.directions, bounds)
    groups = Groups(offsets, order, bounds[: count + 1])
    runs, slow_runs = count * layout.directions, slow * layout.directions
    return Plan(team, nanoseconds, windows, groups, largest, runs, slow_runs)


def _windows(lengths: HostArray, count: int) -> list[tuple[int, int]]:
    """Cut the steps into about `count` ranges that hold equally many rows."""
    longest = int(lengths[0]) if len(lengths) else 0
    if count <= 1:
        return [(0, longest)]
    rows_so_far = np.cumsum(len(lengths) - np.cumsum(np.bincount(lengths))[:-1])
    cuts = np.searchsorted(rows_so_far, np.linspace(0, rows_so_far[-1], count + 1)[1:-1])
    return list(pairwise(sorted({0, *cuts.tolist(), longest})))


@inline
def _fill(lengths: HostArray, limit: int, bounds: HostArray) -> int:
    """Fill groups in turn, each up to a cost of `limit`, and return how many it takes."""
    count = cost = bounds[0] = 0
    for i in range(len(lengths)):
        if i == 0 or cost + lengths[i] > limit or i - bounds[count - 1] == _LARGEST_GROUP:
            count += 1
            cost = lengths[i] * _ROWS_PER_STEP
        cost += lengths[i]
        bounds[count] = i + 1
    return count


@serial
def _cut(
    lengths: HostArray, wanted: int, threads: float, bounds: HostArray
) -> tuple[int, int, int]:
    """Cut sorted lengths into groups such that the costliest is as cheap as can be.

    Neighbours in length stay together, so that a group keeps its height almost to the end.
    Returns the number of groups, the size of the largest, and how many leading ones are slow.
    """
    low = high = 0
    for length in lengths:
        high += length * (1 + _ROWS_PER_STEP)
    while low < high:
        middle = (low + high) // 2
        if _fill(lengths, middle, bounds) <= wanted:
            high = middle
        else:
            low = middle + 1
    count = _fill(lengths, low, bounds)
    rows = largest = slow = 0
    for length in lengths:
        rows += length
    for group in range(count):
        largest = max(largest, bounds[group + 1] - bounds[group])
        own = 0
        for i in range(bounds[group], bounds[group + 1]):
            own += lengths[i]
        if slow == group and threads >= 1 and own * threads > 1.3 * rows:
            slow += 1
    return count, largest, slow


@inline
def length_of(groups: Groups, sequence: int) -> int:
    return groups.offsets[sequence + 1] - groups.offsets[sequence]


@inline
def count_live(groups: Groups, members: HostArray, step: int) -> int:
    """How many of a group's sequences are longer than `step`."""
    low, high = 0, len(members)
    while low < high:
        middle = (low + high) // 2
        if length_of(groups, members[middle]) > step:
            low = middle + 1
        else:
            high = middle
    return low


@inline
def row_of(groups: Groups, sequence: int, step: int, backwards: bool) -> int:
    offsets = groups.offsets
    return offsets[sequence + 1] - 1 - step if backwards else offsets[sequence] + step


@inline
def fetch_states(
    layout: Layout, h: HostArray, c: HostArray, members: HostArray, states: HostArray
) -> None:
    """Copy a group's rows of `h` and `c` to a worker's own padded `states`."""
    cell, cell_block = c.shape[1], layout.state_width - layout.out_block
    for i in range(len(members)):
        at = i * states.shape[1]
        copy_padded(h, members[i] * layout.outputs, layout.outputs, states, at, layout.out_block)
        copy_padded(c, members[i] * cell, cell, states, at + layout.out_block, cell_block)


@inline
def return_states(
    layout: Layout, states: HostArray, members: HostArray, h: HostArray, c: HostArray
) -> None:
    for i in range(len(members)):
        at = i * states.shape[1]
        copy(states, at, h, members[i] * layout.outputs, layout.outputs)
        copy(states, at + layout.out_block, c, members[i] * c.shape[1], c.shape[1])
