"""The forward and backward recursions of one sequence, over a segment of its frames.

Both update their states in place, a vector of pairs at a time. Going forward, a label is paired
with the blank before it; going backward, with the blank after it. That makes them mirror images.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from nopad.cpu import wide
from nopad.cpu.compiler.tracing import VectorType, coerce, loop, traced
from nopad.cpu.jit import inline, routine
from nopad.cpu.runtime.scheduler import Task, poll
from nopad.cpu.simd import Vector, any_lane, gather, lane, lanes, load, minimum, splat, sum_lanes
from nopad.cpu.wide import Row, Wide
from nopad.ops.ctc.cpu.lattice import Lattice, band
from nopad.ops.rows.cpu.softmax import MARGIN, SHIFT, fill_norms, frames_per_block
from nopad.tensors.arrays import HostArray

# A mantissa grows less than ninefold a frame, and must fit the float32 of a trail.
_RENORMALIZE_EVERY = 32


class Segment(NamedTuple):
    """Frames `[first, last)` of a sequence of `frames`."""

    first: int
    last: int
    frames: int


@traced
def _rows(states: Any) -> tuple[Row, Row]:
    """The blanks and the labels of `(4, MARGIN + pairs + MARGIN)` states."""
    return Row(states[0], states[1]), Row(states[2], states[3])


@inline
def start_in_blank(states: HostArray, labels: int, pair: int) -> None:
    """Put all the probability on one blank."""
    for at in range(min(labels + 3 * MARGIN, states.shape[1])):
        states[0, at] = states[2, at] = 1
        states[1, at] = states[3, at] = -np.inf
    states[1, MARGIN + pair] = 0


@traced
def total_at_end(states: Any, labels: Any) -> tuple[float, float]:
    """The probability of the last label and the last blank, with a mantissa in [1, 2)."""
    at = MARGIN + labels
    blank = splat(states[0, at], states), splat(states[1, at], states)
    label = splat(states[2, at - 1], states), splat(states[3, at - 1], states)
    mantissa, exponent = wide.renormalized(wide.plus(blank, label))
    return lane(mantissa, 0), lane(exponent, 0)


@traced
def _margin_of_zeros() -> Vector:
    """As wide as the padding allows, so that several exponentials are in flight."""
    return coerce(0, VectorType(types.float64, MARGIN))


@routine
def tabulate(
    task: Task,
    logits: HostArray,
    norms: HostArray,
    has_norms: bool,
    lattice: Lattice,
    emissions: HostArray,
) -> int:
    """Exponentiate each frame's score for each slot. Return whether any was NaN or +inf.

    Norms that are missing are filled on the way, so that the logits leave memory once.
    """
    zeros, block = _margin_of_zeros(), frames_per_block(logits)
    valid = zeros == 0
    for start in range(0, len(logits), block):
        if not has_norms:
            fill_norms(logits[start : start + block], norms[start:])
        for frame in range(start, min(start + block, len(logits))):
            row, table, shift = logits[frame], emissions[frame], norms[frame, SHIFT]
            for at in range(0, lattice.slot_count, MARGIN):
                scores = gather(row, 0, lattice.classes, at, zeros) - shift
                valid &= scores < np.inf
                wide.write_table(table, at, wide.from_log(scores))
        poll(task, block * logits.shape[1])
    return any_lane(~valid)


@traced
def _step(blank: Wide, label: Wide, neighbour: Wide, skips: Vector) -> tuple[Wide, Wide]:
    """What flows into a blank and its label. `neighbour` is the label across that blank."""
    into_blank = wide.plus(blank, neighbour)
    return into_blank, wide.plus(label, wide.either(skips < 0, into_blank, blank))


@traced
def _renormalize(states: Any, low: Any, high: Any) -> None:
    with loop((high - low) // states.lanes) as vector:
        at = MARGIN + low + vector * states.lanes
        for row in _rows(states):
            wide.write(row, at, wide.renormalized(wide.read(row, at)))


@routine
def advance(
    task: Task,
    lattice: Lattice,
    segment: Segment,
    emissions: HostArray,
    states: HostArray,
    trail: Row,
    leave_trail: bool,
) -> int:
    """Move the forward states through a segment, and return the length of their trail.

    The trail holds the band of label states of each frame, end to end.
    """
    blanks, labels = _rows(states)
    width, length = lanes(states), 0
    for frame in range(segment.first, segment.last):
        low, high = band(frame, segment.frames - 1 - frame, lattice.labels - 1, lattice.labels)
        table = emissions[frame - segment.first]
        blank_emission = wide.repeat_entry(table, 0)
        before = wide.read(labels, MARGIN + low - width)
        for at in range(low, high, width):
            blank, label = wide.read(blanks, MARGIN + at), wide.read(labels, MARGIN + at)
            neighbour, before = wide.shift_up(before, label), label
            blank, label = _step(blank, label, neighbour, load(lattice.skips, at))
            label = wide.times(label, wide.look_up(table, lattice.slots, at))
            wide.write(blanks, MARGIN + at, wide.times(blank, blank_emission))
            wide.write(labels, MARGIN + at, label)
            if leave_trail:
                wide.write(trail, length, label)
                length += width
        if (frame + 1) % _RENORMALIZE_EVERY == 0:
            _renormalize(states, low, high)
            poll(task, _RENORMALIZE_EVERY * (high - low))
    return length


@traced
def _add_to_slots(occupancy: Any, slots: Any, at: Any, shares: Vector) -> None:
    shares = shares.astype(occupancy.dtype)
    for i in range(shares.lanes):
        slot = slots[at + i]
        occupancy[slot] = occupancy[slot] + lane(shares, i)


@routine
def retreat(
    task: Task,
    lattice: Lattice,
    segment: Segment,
    emissions: HostArray,
    states: HostArray,
    trail: Row,
    length: int,
    total: tuple[float, float],
    occupancy: HostArray,
) -> None:
    """Move the backward states through a segment, adding to its zeroed rows of `occupancy`.

    A slot's occupancy is the share of `total` that belongs to paths in that class at that frame.
    """
    blanks, labels = _rows(states)
    width = lanes(states)
    inverse = splat(2 / total[0], states), splat(-1 - total[1], states)
    # Most of the band holds next to nothing, and is spared the scalar additions.
    negligible = 2.0**-40 if occupancy.itemsize == 4 else 2.0**-70
    for frame in range(segment.last - 1, segment.first - 1, -1):
        low, high = band(frame, segment.frames - 1 - frame, lattice.labels - 1, lattice.labels)
        table, row = emissions[frame - segment.first], occupancy[frame - segment.first]
        blank_emission = wide.repeat_entry(table, 0)
        after = wide.read(labels, MARGIN + high)
        in_labels = splat(0, states)
        for at in range(high - width, low - 1, -width):
            blank, label = wide.read(blanks, MARGIN + at), wide.read(labels, MARGIN + at)
            neighbour, after = wide.shift_down(label, after), label
            blank, label = _step(blank, label, neighbour, load(lattice.skips, at + 1))
            emission = wide.look_up(table, lattice.slots, at)
            wide.write(blanks, MARGIN + at, wide.times(blank, blank_emission))
            wide.write(labels, MARGIN + at, wide.times(label, emission))

            length -= width
            mantissa, exponent = wide.times(wide.times(wide.read(trail, length), label), inverse)
            # The bounds bite only when the total's exponent is too large to be exact.
            shares = minimum(mantissa * wide.power_of_two(minimum(0, exponent)), 1)
            if any_lane(shares > negligible):
                in_labels += shares
                _add_to_slots(row, lattice.slots, at, shares)
        # The blanks hold the rest, which is why they leave no trail.
        row[0] = 0 if table[1] == -np.inf else max(0.0, 1 - sum_lanes(in_labels))
        if frame % _RENORMALIZE_EVERY == 0:
            _renormalize(states, low, high)
            poll(task, _RENORMALIZE_EVERY * (high - low))
