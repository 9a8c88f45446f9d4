"""Pooling on the CPU.

A sequence is read in blocks of rows, so that memory streams in order at any width. A tile of the
running totals stays in registers for a block. Rows of one column would fill one lane, so they are
read a vector of rows at a time, and the lanes are then folded.
"""

import math
from typing import Any

from numba import types

from nopad.cpu import simd
from nopad.cpu.compiler.target import CACHE_LINE_BYTES
from nopad.cpu.compiler.tracing import Value, Variable, coerce, loop, traced, when
from nopad.cpu.jit import inline
from nopad.cpu.packing import copy
from nopad.cpu.runtime import memory
from nopad.cpu.runtime.call import Call, allocate, entry
from nopad.cpu.runtime.scheduler import Task, Team, poll, run, sequence_span, task_count, team_for
from nopad.cpu.simd import lanes, load, load_as, maximum, minimum, splat, store, where
from nopad.ops.rows.cpu.long_loops import fill, poll_at
from nopad.tensors.arrays import HostArray
from nopad.tensors.shape import Shape

MODES = ("sum", "mean", "sqrt", "first", "last", "max", "min")
EXTREMES = ("max", "min")
_SUM, _MEAN, _SQRT, _FIRST, _LAST = range(5)
_SIGNS = {"max": 1.0, "min": -1.0}

_TILE_VECTORS = 4  # of the input; as float64, they may fill twice as many registers
_BLOCK_ROWS = 16
_MOST_BYTES_AHEAD = 64 << 10  # what is prefetched must wait in the cache
_NANOSECONDS_PER_BYTE = 0.05
_NANOSECONDS_PER_ROW = 1


def forward(x: HostArray, shape: Shape, mode: str, pad_value: float) -> HostArray:
    out = memory.empty((shape.sequences, *x.shape[1:]), x.dtype)
    if out.size:
        options = out.size // len(out), MODES.index(mode), _SIGNS.get(mode), pad_value
        _forward(x.ravel(), shape.offsets, *options, out.ravel())
    return out


def sum_backward(grad: HostArray, shape: Shape, mode: str, rows: int) -> HostArray:
    """The gradient of every mode but max and min, none of which depends on the values."""
    grad_x = memory.empty((rows, *grad.shape[1:]), grad.dtype)
    if grad_x.size:
        width = grad_x.size // rows
        _sum_backward(grad.ravel(), shape.offsets, width, MODES.index(mode), grad_x.ravel())
    return grad_x


def extreme_backward(grad: HostArray, shape: Shape, x: HostArray, out: HostArray) -> HostArray:
    """Find the extremes again, which spares the forward pass from tracking their positions."""
    grad_x = memory.empty(x.shape, x.dtype)
    if x.size:
        arrays = grad.ravel(), x.ravel(), out.ravel(), grad_x.ravel()
        _extreme_backward(shape.offsets, x.size // len(x), arrays)
    return grad_x


@inline
def _team(call: Call, x: HostArray, width: int) -> Team:
    cost = _NANOSECONDS_PER_BYTE * x.itemsize + _NANOSECONDS_PER_ROW / width
    return team_for(call, len(x) * cost)


@traced
def _row_per_worker(team: Any, width: Any, like: Any) -> Any:
    """Each row has room for a last whole vector, and shares no cache line."""
    return allocate(team.call, (team.size, width + 2 * CACHE_LINE_BYTES & -CACHE_LINE_BYTES), like)


@inline
def _terms(mode: int, first: int, last: int) -> tuple[int, int, float]:
    """The rows that a mode reads of a sequence, and what it divides by."""
    if mode == _FIRST:
        return first, min(first + 1, last), 1.0
    if mode == _LAST:
        return max(last - 1, first), last, 1.0
    length = float(last - first)
    return first, last, length if mode == _MEAN else math.sqrt(length) if mode == _SQRT else 1.0


@entry
def _forward(
    call: Call,
    x: HostArray,
    offsets: HostArray,
    width: int,
    mode: int,
    sign: float | None,
    pad: float,
    out: HostArray,
) -> None:
    """`sign` is None for a sum, so that only the rule that is asked for is compiled."""
    team = _team(call, out if mode == _FIRST or mode == _LAST else x, width)  # noqa: SIM109
    totals = _row_per_worker(team, width, _kept_as(x, sign))
    tasks = task_count(team, len(offsets) - 1)
    run(team, _pool, tasks, x, offsets, width, mode, sign, pad, totals, out)


@inline
def _pool(
    task: Task,
    x: HostArray,
    offsets: HostArray,
    width: int,
    mode: int,
    sign: float | None,
    pad: float,
    totals: HostArray,
    out: HostArray,
) -> None:
    begin, end = sequence_span(task, offsets)
    for sequence in range(begin, end):
        terms = _terms(mode, offsets[sequence], offsets[sequence + 1])
        _reduce(task, x, terms, width, sign, pad, totals[task.worker], out[sequence * width :])


class _Sum:
    """Traces a sum in float64."""

    def __init__(self, x: Any) -> None:
        self.blank: Any = -0.0  # unlike +0, it keeps the sign of a lone -0
        self.start = splat(-0.0, x).astype(types.float64)

    def add(self, total: Value, vector: Value) -> Value:
        return total + vector.astype(types.float64)

    def fold(self, total: Value) -> Value:
        return simd.sum_lanes(total)

    def finish(self, total: Value, divisor: Value) -> Value:
        result = Variable(total)
        with when(divisor != 1):
            result.value = total / divisor
        return result.value


class _Extreme:
    """Traces a maximum or, with a `sign` of -1, a minimum."""

    def __init__(self, x: Any, sign: Value) -> None:
        self.start, self.sign = splat(-math.inf, x), sign.astype(x.dtype)
        self.blank = self.sign * -math.inf

    def add(self, top: Value, vector: Value) -> Value:
        return where(vector != vector, vector, simd.maximum(vector * self.sign, top))

    def fold(self, top: Value) -> Value:
        return where(simd.any_lane(top != top), math.nan, simd.max_lanes(top))

    def finish(self, top: Value, _: Value) -> Value:
        return top * self.sign


def _rule(x: Any, sign: Value | None) -> _Sum | _Extreme:
    return _Sum(x) if sign is None else _Extreme(x, sign)


@traced
def _kept_as(x: Any, sign: Any) -> Any:
    return _rule(x, sign).start


@traced
def _reduce(
    task: Any, x: Any, terms: Any, width: Any, sign: Any, pad: Any, totals: Any, out: Any
) -> None:
    """Reduce the rows that `terms` names into the start of `out`."""
    rule, (first, last, divisor), size = _rule(x, sign), terms, _TILE_VECTORS * x.lanes
    rows = last - first

    def finish(total: Value) -> Value:
        return where(rows == 0, coerce(pad, total.kind), rule.finish(total, divisor))

    with when(width == 1):
        total = Variable(rule.start)
        with loop((rows + x.lanes - 1) // x.lanes) as step:
            at = first + step * x.lanes
            total.value = rule.add(total.value, load(x, at, last - at, rule.blank))
            poll_at(task, step, 4)
        out[0] = finish(rule.fold(total.value))
    with when(width > 1), loop(maximum(rows - 1, 0) // _BLOCK_ROWS + 1) as number:
        top = first + number * _BLOCK_ROWS
        height = minimum(last - top, _BLOCK_ROWS)

        def resume(at: Value) -> Value:
            return where(number == 0, rule.start, load_as(rule.start, totals, at))

        def keep(tile: list[tuple[Value, Value]], count: Value | None) -> None:
            with when(top + height < last):
                for at, total in tile:
                    store(totals, at, total)
            with when(top + height == last):
                for at, total in tile:
                    store(out, at, finish(total), count)

        with loop((width + size - 1) // size) as step:
            _add_tile(rule, x[top * width :], height, width, step * size, resume, keep)
            poll_at(task, step, 200)
        with when(number > 0):
            poll(task, _BLOCK_ROWS * width // x.lanes)


def _add_tile(
    rule: _Sum | _Extreme,
    block: Any,
    height: Value,
    width: Value,
    column: Value,
    resume: Any,
    keep: Any,
) -> None:
    left = minimum(width - column, _TILE_VECTORS * block.lanes)
    line = CACHE_LINE_BYTES // block.itemsize
    # Between them, the tiles fetch the next block in order, which is the order that memory likes.
    ahead = minimum(_BLOCK_ROWS * width, _MOST_BYTES_AHEAD // block.itemsize) + column * height

    def add(columns: list[Value], count: Value | None = None) -> None:
        tile = [Variable(resume(at)) for at in columns]
        with loop(height) as row:
            for start in range(0, len(columns) * block.lanes, line):
                simd.prefetch(block, ahead + row * left + start)
            for at, total in zip(columns, tile, strict=True):
                total.value = rule.add(total.value, load(block, row * width + at, count))
        keep([(at, total.value) for at, total in zip(columns, tile, strict=True)], count)

    with when(left <= block.lanes):
        add([column], left)
    half = block.lanes
    while half < _TILE_VECTORS * block.lanes:
        # At the edge, the halves overlap, which saves masked accesses and most sizes of tile.
        with when((left > half) & (left <= 2 * half)):
            halves = column, column + left - half
            add([start + at for start in halves for at in range(0, half, block.lanes)])
        half *= 2


@entry
def _sum_backward(
    call: Call, grad: HostArray, offsets: HostArray, width: int, mode: int, grad_x: HostArray
) -> None:
    team = _team(call, grad_x, width)
    run(team, _spread, task_count(team, len(offsets) - 1), grad, offsets, width, mode, grad_x)


@inline
def _spread(
    task: Task, grad: HostArray, offsets: HostArray, width: int, mode: int, grad_x: HostArray
) -> None:
    begin, end = sequence_span(task, offsets)
    for sequence in range(begin, end):
        first, last, divisor = _terms(mode, offsets[sequence], offsets[sequence + 1])
        fill(task, grad_x[offsets[sequence] * width : first * width], 0)
        fill(task, grad_x[last * width : offsets[sequence + 1] * width], 0)
        share = splat(1 / divisor, grad)
        if width == 1:
            fill(task, grad_x[first:last], share * grad[sequence])
            continue
        for row in range(first, last):
            for column in range(0, width, lanes(grad)):
                vector = load(grad, sequence * width + column, width - column)
                store(grad_x, row * width + column, share * vector, width - column)
                poll_at(task, (row * width + column) // lanes(grad), 4)


@entry
def _extreme_backward(
    call: Call, offsets: HostArray, width: int, arrays: tuple[HostArray, ...]
) -> None:
    team = _team(call, arrays[1], width)
    scratch = _row_per_worker(team, width, arrays[1])
    run(team, _route, task_count(team, len(offsets) - 1), offsets, width, arrays, scratch)


@inline
def _route(
    task: Task, offsets: HostArray, width: int, arrays: tuple[HostArray, ...], scratch: HostArray
) -> None:
    # The first row that holds a column's extreme takes its gradient, and leaves 0 for the rest.
    grad, x, out, grad_x = arrays
    unclaimed = scratch[task.worker]
    begin, end = sequence_span(task, offsets)
    for sequence in range(begin, end):
        first, last = offsets[sequence], offsets[sequence + 1]
        if width == 1:
            fill(task, grad_x[first:last], 0)
            for row in range(first, last):
                if x[row] == out[sequence] or x[row] != x[row]:
                    grad_x[row] = grad[sequence]
                    break
                poll_at(task, row, 1)
            continue
        copy(grad, sequence * width, unclaimed, 0, width)
        for row in range(first, last):
            for column in range(0, width, lanes(x)):
                at, count = row * width + column, width - column
                vector, share = load(x, at, count), load(unclaimed, column)
                holds = (vector == load(out, sequence * width + column, count)) | (vector != vector)
                store(grad_x, at, where(holds, share, 0), count)
                store(unclaimed, column, where(holds, 0, share))
                poll_at(task, at // lanes(x), 6)
