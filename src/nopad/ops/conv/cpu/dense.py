"""Filters that mix channels: a matrix product per tap, over the rows where that tap is inside."""

import numpy as np

from nopad.cpu.gemm import PANEL_VECTORS, Rows, leading, multiply, whole_panels
from nopad.cpu.jit import inline
from nopad.cpu.packing import copy, copy_padded, pack_transposed
from nopad.cpu.runtime.call import Call, allocate, entry, flush_denormals
from nopad.cpu.runtime.scheduler import Task, poll, run, span, task_count, team_for
from nopad.cpu.simd import flat, gather, lanes, store
from nopad.ops.conv.cpu.windows import NANOSECONDS_PER_MULTIPLY_ADD, Windows, locate, source_row
from nopad.tensors.arrays import HostArray

_ROWS = 144  # the most in a task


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
    """`filters` is `(groups, outputs, inputs * taps)`. For a gradient, x has the outputs."""
    flush_denormals(call)
    groups, width = len(filters), PANEL_VECTORS * lanes(x)
    depth, columns = x.shape[1] // groups, whole_panels(out.shape[1] // groups, x)
    # Packed on each call, since nothing tells reliably whether weights have changed.
    packed = allocate(call, (groups, windows.taps, columns // width, depth, width), x)
    team, panels = team_for(call, 0.3 * packed.size), groups * columns // width
    if is_gradient:
        steps = allocate(call, columns, np.int64)
        for i in range(columns):  # columns past the last are dropped, so they may repeat it
            steps[i] = min(i, out.shape[1] // groups - 1) * windows.taps
        run(team, _pack_reversed, task_count(team, panels), filters, steps, packed)
    else:
        spare = allocate(call, (team.size, filters.shape[2] * width), x)
        run(team, _pack, task_count(team, panels), filters, spare, packed)

    team = team_for(call, len(out) * (packed.size * NANOSECONDS_PER_MULTIPLY_ADD + out.shape[1]))
    sums = allocate(call, (team.size, _ROWS, columns + width // 2), x)  # apart in the cache's sets
    at, turn = allocate(call, (team.size, 2, _ROWS), np.int64), team.size * _ROWS
    tasks = min(len(out), (len(out) + turn - 1) // turn * team.size)
    run(team, _convolve, tasks, windows, locate(call, windows), (x, packed, bias, out), sums, at)


@inline
def _pack(task: Task, filters: HostArray, spare: HostArray, packed: HostArray) -> None:
    groups, taps, panels, depth, width = packed.shape
    (first, last), own = span(task, groups * panels), spare[task.worker]
    for number in range(first, last):
        group, panel = divmod(number, panels)
        count = min(width, filters.shape[1] - panel * width)
        pack_transposed(filters[group], panel * width, count, own)
        for tap in range(taps):
            for k in range(depth):
                copy(own, (k * taps + tap) * width, packed[group, tap, panel, k], 0, width)


@inline
def _pack_reversed(task: Task, filters: HostArray, steps: HostArray, packed: HostArray) -> None:
    groups, taps, panels, depth, width = packed.shape
    first, last = span(task, groups * panels)
    for number in range(first, last):
        group, panel = divmod(number, panels)
        for k in range(depth):
            for tap in range(taps):
                for j in range(0, width, lanes(packed)):
                    taken = gather(filters[group, k], tap, steps, panel * width + j, packed)
                    store(packed[group, taps - 1 - tap, panel, k], j, taken)


@inline
def _convolve(
    task: Task,
    windows: Windows,
    places: HostArray,
    arrays: tuple,
    scratch: HostArray,
    at: HostArray,
) -> None:
    x, packed, bias, out = arrays
    groups, taps, panels, depth, width = packed.shape
    (first, last), size, own = span(task, len(out)), out.shape[1] // groups, scratch[task.worker]
    sums = Rows(flat(own), at[task.worker, 0], 0)
    for group in range(groups):
        inputs = Rows(flat(x), at[task.worker, 1], group * depth)
        for i in range(last - first):
            copy_padded(bias, group * size, size, own[i], 0, panels * width)
        for tap in range(taps):
            count = 0
            for i in range(last - first):
                source = source_row(windows, places[first + i], tap * windows.dilation)
                sums.at[count], inputs.at[count] = i * own.shape[1], source * x.shape[1]
                count += source >= 0
            right = flat(packed[group, tap])
            multiply(sums, sums, inputs, 1, right, count, depth, leading(panels * width))
            poll(task, count * len(right) * NANOSECONDS_PER_MULTIPLY_ADD)
        for i in range(last - first):
            copy(own[i], 0, out[first + i], group * size, size)
