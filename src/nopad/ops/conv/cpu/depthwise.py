"""A filter per channel, with a channel per lane.

A vector's worth of channels is first copied to a *line*, with its zeros. Rows of the input lie so
far apart that a window's would share a few cache sets, and a line has no edges to test for.
"""

from typing import Any

from nopad.cpu.compiler.tracing import Variable, loop, traced
from nopad.cpu.jit import inline, routine
from nopad.cpu.runtime.call import Call, allocate, allocate_zeros, entry, flush_denormals
from nopad.cpu.runtime.scheduler import Task, poll, run, span, task_count, team_for
from nopad.cpu.simd import fma, lanes, load, prefetch, splat, store, where
from nopad.ops.conv.cpu.windows import (
    END,
    FIRST_TAP,
    LENGTH,
    NANOSECONDS_PER_MULTIPLY_ADD,
    SOURCE,
    Windows,
    locate,
    source_row,
)
from nopad.tensors.arrays import HostArray

_SUMS = 8  # in flight: two FMA units with a latency of 4
_ROWS = 128  # whose line, and results, stay in L1
_COPY_TAPS = 16  # copying a row in and out costs as much as this many taps


@traced
def _tile(line: Any, steps: Any, factors: Any, terms: Any, out: Any, first: Any) -> None:
    (apart, onward), size = steps, lanes(out)
    sums = [Variable(splat(0, out)) for _ in range(_SUMS)]
    # Where the steps are 1, four terms share their loads: 15 for 32 multiply-adds, not 36.
    shared = where((apart == 1) & (onward == 1), terms & -4, 0)
    with loop(shared >> 2) as four:
        held = [load(factors, (4 * four + k) * size) for k in range(4)]
        for j in range(_SUMS + 3):  # each is used at once, so 13 registers suffice
            vector = load(line, (first + 4 * four + j) * size)
            for i in range(max(0, j - 3), min(j + 1, _SUMS)):
                sums[i].value = fma(vector, held[j - i], sums[i].value)
    with loop(terms - shared) as rest:
        term = shared + rest
        factor = load(factors, term * size)
        for i, total in enumerate(sums):
            at = (first + i) * apart + term * onward
            total.value = fma(load(line, at * size), factor, total.value)
    for i, total in enumerate(sums):
        store(out, (first + i) * size, total.value)


@routine
def _correlate(
    line: HostArray, steps: tuple, factors: HostArray, terms: int, out: HostArray, count: int
) -> None:
    """`out[i]` is the sum of `line[i * steps[0] + k * steps[1]] * factors[k]`, counting vectors.

    It rounds `count` up to whole tiles, for which both `line` and `out` must have room.
    """
    for first in range(0, count, _SUMS):
        _tile(line, steps, factors, terms, out, first)


@inline
def _whole_tiles(count: int) -> int:
    return (count + _SUMS - 1) & -_SUMS


@routine
def _fill(
    windows: Windows, place: HostArray, x: HostArray, column: int, stretch: tuple, line: HostArray
) -> None:
    """`stretch` has the distance from the first tap, the step and the count of what to copy."""
    (distance, step, count), size, columns = stretch, lanes(x), x.shape[1]
    low = high = count
    if step == 1 and windows.spacing == 1:  # the usual case needs no test per row
        first = place[FIRST_TAP] + distance
        low = min(count, max(0, -first))
        high = max(low, min(count, place[LENGTH] - first))
        for i in range(low, high):
            at = (place[SOURCE] + first + i) * columns + column
            prefetch(x, at + size)
            store(line, i * size, load(x, at, columns - column))
    for i in range(low):
        row = source_row(windows, place, distance + i * step)
        vector = load(x[row], column, columns - column) if row >= 0 else splat(0, x)
        store(line, i * size, vector)
    for i in range(high, count):
        store(line, i * size, splat(0, x))


@inline
def _read(
    windows: Windows, place: HostArray, rows: int, x: HostArray, column: int, line: HostArray
) -> tuple[int, int]:
    """Fill a line for some rows of a sequence. Returns the steps from row to row and tap to tap."""
    taps, stride, dilation = windows.taps, windows.stride, windows.dilation
    most_rows, most_taps = _whole_tiles(rows), _whole_tiles(taps)
    if (most_rows - 1) * stride + (most_taps - 1) * dilation < most_rows * most_taps:
        count = (rows - 1) * stride + (taps - 1) * dilation + 1
        _fill(windows, place, x, column, (0, 1, count), line)
        return stride, dilation
    for tap in range(taps):  # too sparse to copy all that lies between
        part = line[tap * most_rows * lanes(x) :]
        _fill(windows, place, x, column, (tap * dilation, stride, rows), part)
    return 1, most_rows


@inline
def _prepare(call: Call, windows: Windows, out: HostArray) -> tuple:
    """The team, and for each worker a line and room for two sets of rows or taps."""
    flush_denormals(call)
    team = team_for(call, out.size * (windows.taps + _COPY_TAPS) * NANOSECONDS_PER_MULTIPLY_ADD)
    taps, size = _whole_tiles(windows.taps), lanes(out)
    lines = allocate(call, (team.size, _ROWS * taps * size), out)
    return team, lines, allocate(call, (team.size, 2, max(_ROWS, taps) * size), out)


@entry
def convolve(
    call: Call,
    windows: Windows,
    x: HostArray,
    filters: HostArray,
    bias: HostArray,
    out: HostArray,
    is_gradient: bool,
) -> None:
    """`filters` is `(channels, 1, taps)`. A gradient takes the taps in reverse."""
    (team, lines, spare), size, taps = _prepare(call, windows, out), lanes(x), windows.taps
    packed = allocate_zeros(call, ((len(filters) + size - 1) // size, taps * size), x)
    for channel in range(len(filters)):
        for tap in range(taps):
            weight = filters[channel, 0, taps - 1 - tap if is_gradient else tap]
            packed[channel // size, tap * size + channel % size] = weight
    arrays, places = (x, packed, bias, out), locate(call, windows)
    run(team, _convolve, task_count(team, len(out)), windows, places, arrays, lines, spare)


@inline
def _convolve(
    task: Task,
    windows: Windows,
    places: HostArray,
    arrays: tuple,
    lines: HostArray,
    spare: HostArray,
) -> None:
    (x, packed, bias, out), line, sums = arrays, lines[task.worker], spare[task.worker, 0]
    (row, last), size, columns = span(task, len(out)), lanes(x), x.shape[1]
    while row < last:
        rows = min(_ROWS, last - row, places[row, END] - row)
        for column in range(0, columns, size):
            steps = _read(windows, places[row], rows, x, column, line)
            _correlate(line, steps, packed[column // size], windows.taps, sums, rows)
            shift = load(bias, column, columns - column)
            for i in range(rows):
                at = (row + i) * columns + column
                prefetch(out, at + size)
                store(out, at, load(sums, i * size) + shift, columns - column)
        poll(task, rows * columns * windows.taps * NANOSECONDS_PER_MULTIPLY_ADD)
        row += rows


@entry
def filter_gradient(
    call: Call, windows: Windows, x: HostArray, d_out: HostArray, d_filters: HostArray
) -> None:
    """`d_filters` is `(channels, 1, 1, taps)`. A task owns channels, so sums have one order."""
    (team, lines, spare), size = _prepare(call, windows, d_out), lanes(x)
    totals = allocate_zeros(call, ((len(d_filters) + size - 1) // size, windows.taps * size), x)
    arrays, places = (x, d_out, totals), locate(call, windows)
    run(team, _sum_channels, team.size, windows, places, arrays, lines, spare)
    for channel in range(len(d_filters)):
        for tap in range(windows.taps):
            d_filters[channel, 0, 0, tap] = totals[channel // size, tap * size + channel % size]


@inline
def _sum_channels(
    task: Task,
    windows: Windows,
    places: HostArray,
    arrays: tuple,
    lines: HostArray,
    spare: HostArray,
) -> None:
    (x, d_out, totals), line = arrays, lines[task.worker]
    upstream, sums = spare[task.worker, 0], spare[task.worker, 1]
    (first, last), size, columns, row = span(task, len(totals)), lanes(x), x.shape[1], 0
    while row < len(d_out):
        rows = min(_ROWS, places[row, END] - row)
        for number in range(first, last):
            column, total = number * size, totals[number]
            per_row, per_tap = _read(windows, places[row], rows, x, column, line)
            for i in range(rows):
                at = (row + i) * columns + column
                prefetch(d_out, at + size)
                store(upstream, i * size, load(d_out, at, columns - column))
            _correlate(line, (per_tap, per_row), upstream, rows, sums, windows.taps)
            for j in range(0, len(total), size):
                store(total, j, load(total, j) + load(sums, j))
        poll(task, rows * (last - first) * size * windows.taps * NANOSECONDS_PER_MULTIPLY_ADD)
        row += rows
