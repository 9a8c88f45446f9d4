"""The gradients of dense filters and of a bias. Each sum has one owner, and so one order."""

import numpy as np

from nopad.cpu.gemm import PANEL_VECTORS, Rows, leading, multiply, whole_panels
from nopad.cpu.jit import inline
from nopad.cpu.packing import clear, copy_padded, transpose_square
from nopad.cpu.runtime.call import Call, allocate, allocate_zeros, entry, flush_denormals
from nopad.cpu.runtime.scheduler import Task, part_of, poll, run, span, task_count, team_for
from nopad.cpu.simd import flat, lanes, load, splat, store
from nopad.ops.conv.cpu.windows import NANOSECONDS_PER_MULTIPLY_ADD, Windows, locate, source_row
from nopad.tensors.arrays import HostArray

# Sums start again from zero this often, so that rounding does not grow with the batch. It is an
# odd number of cache lines of float32.
_PASS = 240
_PANELS = 2  # in a task: as many as the widest tile spans
_BIAS_ROWS = 16


@entry
def filter_gradient(
    call: Call, windows: Windows, x: HostArray, d_out: HostArray, d_filters: HostArray
) -> None:
    """`d_filters` is `(groups, outputs, inputs, taps)`."""
    flush_denormals(call)
    (groups, outputs, inputs, taps), width = d_filters.shape, PANEL_VECTORS * lanes(x)
    passes = (len(d_out) + _PASS - 1) // _PASS
    left = allocate(call, (passes, d_out.shape[1], _PASS), x)
    team = team_for(call, 0.3 * d_out.size)
    run(team, _transpose, task_count(team, passes), d_out, left)

    # A strip is a few panels of columns, which run through one tap's inputs and then the next's.
    strips = (taps * whole_panels(inputs, x) // width + _PANELS - 1) // _PANELS
    totals = allocate(call, (groups, outputs, strips * _PANELS * width), x)
    team = team_for(call, len(d_out) * totals.size * NANOSECONDS_PER_MULTIPLY_ADD + totals.size)
    blocks = 1 if team.size == 1 else min(4 * team.size // (groups * strips), outputs // 24)
    at = allocate_zeros(call, (3, outputs), np.int64)
    for i in range(outputs):
        at[0, i], at[1, i] = i * _PASS, i * _PANELS * width
    scratch = allocate(call, (team.size, 1 + _PASS + outputs, _PANELS * width), x)
    given, tasks = (windows, locate(call, windows), x, left), groups * strips * max(blocks, 1)
    run(team, _sum_strip, tasks, given, at, scratch, totals)

    team = team_for(call, 0.5 * d_filters.size)
    run(team, _interleave, task_count(team, groups * outputs), totals, d_filters)


@inline
def _transpose(task: Task, d_out: HostArray, left: HostArray) -> None:
    (first, last), size, columns = span(task, len(left)), lanes(left), d_out.shape[1]
    for number in range(first, last):
        rows, out = d_out[number * _PASS : (number + 1) * _PASS], left[number]
        for i in range(0, len(rows), size):
            whole = columns & -size if i + size <= len(rows) else 0
            for j in range(0, whole, size):
                transpose_square(rows, i * columns + j, columns, out, j * _PASS + i, _PASS)
            for j in range(whole, columns):
                for row in range(i, min(i + size, len(rows))):
                    out[j, row] = rows[row, j]


@inline
def _sum_strip(
    task: Task, given: tuple, at: HostArray, scratch: HostArray, totals: HostArray
) -> None:
    (windows, places, x, left), (groups, outputs, columns) = given, totals.shape
    own, width, inputs = scratch[task.worker], PANEL_VECTORS * lanes(x), x.shape[1] // groups
    strips, per_tap = columns // (_PANELS * width), whole_panels(inputs, x) // width
    block, number = divmod(task.number, groups * strips)
    group, strip = divmod(number, strips)
    first, last = part_of(block, task.total // (groups * strips), outputs)
    panels, column = min(_PANELS, windows.taps * per_tap - strip * _PANELS), strip * _PANELS * width
    zeros, right, sums = own[0], flat(own[1 : 1 + _PASS]), own[1 + _PASS :]
    clear(zeros, 0, _PANELS * width)
    for i in range(first, last):
        clear(totals[group, i], column, panels * width)
    for start in range(0, len(places), _PASS):
        depth = min(_PASS, len(places) - start)
        for panel in range(panels):
            tap, part = divmod(strip * _PANELS + panel, per_tap)
            for k in range(depth):
                source = source_row(windows, places[start + k], tap * windows.dilation)
                source_at, to = source * x.shape[1] + group * inputs, (panel * depth + k) * width
                if source < 0:
                    clear(right, to, width)
                else:
                    copy_padded(
                        x, source_at + part * width, inputs - part * width, right, to, width
                    )
        upstream = Rows(flat(left[start // _PASS]), at[0], (group * outputs + first) * _PASS)
        result, begin = Rows(flat(sums), at[1], 0), Rows(zeros, at[2], 0)
        multiply(result, begin, upstream, 1, right, last - first, depth, leading(panels * width))
        for i in range(first, last):
            line = totals[group, i, column:]
            for j in range(0, panels * width, lanes(x)):
                store(line, j, load(line, j) + load(sums[i - first], j))
        poll(task, depth * (last - first) * panels * width * NANOSECONDS_PER_MULTIPLY_ADD)


@inline
def _interleave(task: Task, totals: HostArray, d_filters: HostArray) -> None:
    groups, outputs, inputs, taps = d_filters.shape
    first, last = span(task, groups * outputs)
    for number in range(first, last):
        group, output = divmod(number, outputs)
        for tap in range(taps):
            line = totals[group, output, tap * whole_panels(inputs, totals) :]
            for i in range(inputs):
                d_filters[group, output, i, tap] = line[i]


@entry
def bias_gradient(call: Call, d_out: HostArray, d_bias: HostArray) -> None:
    """The sum of the rows of `d_out`."""
    sums = allocate(
        call, ((len(d_out) + _PASS - 1) // _PASS, whole_panels(len(d_bias), d_out)), d_out
    )
    team = team_for(call, 0.1 * d_out.size)
    run(team, _sum_passes, task_count(team, len(sums)), d_out, sums)
    for j in range(0, len(d_bias), lanes(d_out)):
        total = splat(0, d_out)
        for number in range(len(sums)):
            total += load(sums[number], j)
        store(d_bias, j, total, len(d_bias) - j)


@inline
def _sum_passes(task: Task, d_out: HostArray, sums: HostArray) -> None:
    (first, last), columns = span(task, len(sums)), d_out.shape[1]
    for number in range(first, last):
        line, end = sums[number], min((number + 1) * _PASS, len(d_out))
        clear(line, 0, len(line))
        for start in range(number * _PASS, end, _BIAS_ROWS):
            for j in range(0, columns, lanes(line)):
                total = splat(0, line)
                for row in range(start, min(start + _BIAS_ROWS, end)):
                    total += load(d_out[row], j, columns - j)
                store(line, j, load(line, j) + total)
