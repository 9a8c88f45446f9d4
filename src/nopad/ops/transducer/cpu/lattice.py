"""The sum over each utterance's paths, and each move's share of it, in `wide` numbers.

A strip of prefixes, one in each lane, stays in registers while it passes through the frames. Lane i
is i frames behind lane 0, so a step is part of a diagonal. A strip hands the next one only what
leaves its last lane, its *edge*. The way back computes each strip again from the edge before it.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from nopad.cpu import wide
from nopad.cpu.compiler.tracing import traced
from nopad.cpu.jit import inline, routine, subroutine
from nopad.cpu.runtime.call import Call, allocate
from nopad.cpu.runtime.scheduler import Task, poll, run, team_for
from nopad.cpu.simd import (
    Vector,
    any_lane,
    iota,
    lane,
    lanes,
    load_as,
    load_two,
    minimum,
    splat,
    store,
    where,
)
from nopad.cpu.wide import Wide, either, plus, renormalized, times
from nopad.ops.transducer.cpu.cells import Batch, Grid, grid_of
from nopad.ops.transducer.tape import BLANK, LABEL, REST, SHIFT
from nopad.tensors.arrays import HostArray

_NANOSECONDS_PER_CELL = 4
_REACHED, _BY_BLANK, _BY_LABEL = range(3)  # the trail has these for each step of a strip


class _Strip(NamedTuple):
    grid: Grid
    first: int  # prefix
    width: int  # how many lanes have a prefix
    steps: int


@inline
def sum_paths(
    call: Call, batch: Batch, tape: HostArray, goes_back: bool, losses: HostArray
) -> None:
    """Fill `losses`, and if `goes_back`, replace the tape's scores by shares."""
    size, most_steps, most_edges = 2 * lanes(np.float64), 0, 0
    for utterance in range(len(losses)):
        grid = grid_of(batch, utterance)
        most_steps = max(most_steps, grid.frames + size)
        most_edges = max(most_edges, (grid.prefixes // size + 2) * (grid.frames + 2 * size))
    team = team_for(call, (3 if goes_back else 1) * _NANOSECONDS_PER_CELL * tape.shape[1])
    workers = min(team.size, len(losses))
    edges = allocate(call, (workers, most_edges, 2), np.float64)
    trails = allocate(call, (workers, most_steps, 3, 2 * size), np.float64)
    run(team, _sum_utterance, len(losses), batch, tape, goes_back, edges, trails, losses)


@routine
def _sum_utterance(
    task: Task,
    batch: Batch,
    tape: HostArray,
    goes_back: bool,
    all_edges: HostArray,
    trails: HostArray,
    losses: HostArray,
) -> None:
    utterance, edges, trail = batch.order[task.number], all_edges[task.worker], trails[task.worker]
    grid, size = grid_of(batch, utterance), 2 * lanes(np.float64)
    if grid.frames == 0:
        losses[utterance] = 0 if grid.prefixes == 1 else np.inf
        return
    # An edge has frame t at t + size - 1, the step at which the last lane is there.
    strips, length = (grid.prefixes - 1) // size + 1, grid.frames + 2 * size
    _fill_with_zeros(edges[:length])
    edges[size - 1, 1] = 0
    has_nan, total = False, (1.0, 0.0)
    for index in range(strips):
        strip = _strip_of(grid, index, size)
        meets_nan, total = _advance(strip, tape, edges[index * length :], length, trail)
        has_nan |= meets_nan
        poll(task, strip.steps * size * _NANOSECONDS_PER_CELL)
    losses[utterance] = np.nan if has_nan else 0 - (math.log(total[0]) + total[1] * math.log(2.0))
    if not goes_back:
        return
    if not math.isfinite(losses[utterance]):  # it may have overflowed float32
        begin, end = grid.first_cell, batch.cell_offsets[utterance + 1]
        tape[BLANK, begin:end] = tape[LABEL, begin:end] = np.nan if has_nan else 0.0
        return
    back = edges[strips * length : (strips + 1) * length]
    _fill_with_zeros(back)
    for index in range(strips - 1, -1, -1):
        strip = _strip_of(grid, index, size)
        if index < strips - 1:  # the last one's trail is still at hand
            _advance(strip, tape, edges[index * length :], length, trail)
        _retreat(strip, trail, total, back, tape)
        poll(task, 2 * strip.steps * size * _NANOSECONDS_PER_CELL)


@inline
def _strip_of(grid: Grid, index: int, size: int) -> _Strip:
    width = min(size, grid.prefixes - index * size)
    return _Strip(grid, index * size, width, grid.frames + size - 1)


@inline
def _fill_with_zeros(edge: HostArray) -> None:
    for at in range(len(edge)):
        edge[at, 0], edge[at, 1] = 1, -np.inf


@subroutine
def _advance(
    strip: _Strip, tape: HostArray, edges: HostArray, length: int, trail: HostArray
) -> tuple[bool, tuple[float, float]]:
    """Read the edge at the start of `edges`, and write the trail and the edge at `length`.

    Lanes outside the grid hold rubbish, which reaches no lane inside it.

    Returns:
        Whether a cell has NaN, and what leaves the strip's last cell by the blank.
    """
    grid, like = strip.grid, load_two(trail, 0)
    size, row, rests = lanes(like), strip.first % grid.frames, splat(0, like)
    staying = moving = _repeat(1.0, -np.inf, like)
    for step in range(strip.steps):
        place = grid.first_cell + row * grid.prefixes + strip.first
        rest = load_as(like, tape[REST], place, strip.width)
        shift, scale = load_as(like, tape[SHIFT], place, strip.width), 1 / (rest + 1)
        by_blank = _probability(load_as(like, tape[BLANK], place, strip.width) - shift, scale)
        by_label = _probability(load_as(like, tape[LABEL], place, strip.width) - shift, scale)
        entering = _repeat(edges[step + size - 1, 0], edges[step + size - 1, 1], like)
        reached = renormalized(plus(staying, wide.shift_up(entering, moving)))
        staying = either(_is_inside(strip, step, like), times(reached, by_blank), staying)
        moving = times(reached, by_label)
        edges[length + step, 0], edges[length + step, 1] = _lane_of(moving, size - 1)
        _write(trail[step, _REACHED], reached)
        _write(trail[step, _BY_BLANK], by_blank)
        _write(trail[step, _BY_LABEL], by_label)
        row, rests = row + 1 if row + 1 < grid.frames else 0, rests + rest
    return any_lane(rests != rests), _lane_of(renormalized(staying), strip.width - 1)


@inline
def _retreat(
    strip: _Strip, trail: HostArray, total: tuple[float, float], edge: HostArray, tape: HostArray
) -> None:
    """Write the strip's shares. `edge` has what lies beyond its last lane, and gets its first."""
    grid, like = strip.grid, load_two(trail, 0)
    size, row = lanes(like), (strip.first + strip.steps - 1) % grid.frames
    # The probability of the rest of the path, over the total.
    is_last = iota(like) == grid.prefixes - 1 - strip.first
    rest = either(is_last, _repeat(2 / total[0], -1 - total[1], like), _repeat(1.0, -np.inf, like))
    for step in range(strip.steps - 1, -1, -1):
        place = grid.first_cell + row * grid.prefixes + strip.first
        inside, reached = _is_inside(strip, step, like), _read(trail[step, _REACHED])
        beyond = _repeat(edge[step, 0], edge[step, 1], like)
        by_blank = times(_read(trail[step, _BY_BLANK]), rest)
        by_label = times(_read(trail[step, _BY_LABEL]), wide.shift_down(rest, beyond))
        rest = either(inside, renormalized(plus(by_blank, by_label)), rest)
        edge[step + size - 1, 0], edge[step + size - 1, 1] = _lane_of(rest, 0)
        _write_share(tape[BLANK], place, strip.width, inside, times(reached, by_blank))
        _write_share(tape[LABEL], place, strip.width, inside, times(reached, by_label))
        row = row - 1 if row > 0 else grid.frames - 1


@traced
def _is_inside(strip: _Strip, step: Any, like: Vector) -> Vector:
    frame = step - iota(like)
    return (frame >= 0) & (frame < strip.grid.frames) & (iota(like) < strip.width)


@traced
def _probability(shifted: Vector, scale: Vector) -> Wide:
    mantissa, exponent = wide.from_log(shifted)
    return renormalized((mantissa * scale, exponent))


@traced
def _write_share(plane: Any, place: Any, count: Any, inside: Vector, share: Wide) -> None:
    """The bound bites only when the total is too small for its exponent to be exact."""
    value = share[0] * wide.power_of_two(minimum(0, share[1]))
    store(plane, place, where(inside, value, load_as(value, plane, place, count)), count)


@traced
def _repeat(mantissa: Any, exponent: Any, like: Vector) -> Wide:
    return splat(mantissa, like), splat(exponent, like)


@traced
def _lane_of(a: Wide, index: Any) -> tuple[Any, Any]:
    return lane(a[0], index), lane(a[1], index)


@traced
def _read(room: Any) -> Wide:
    return load_two(room, 0), load_two(room, 2 * room.lanes)


@traced
def _write(room: Any, a: Wide) -> None:
    store(room, 0, a[0])
    store(room, a[0].lanes, a[1])
