"""The products of backward that wait for no step: the gradients of the input and of the weights."""

from typing import Any, NamedTuple

import numpy as np

from nopad.cpu.compiler.tracing import traced
from nopad.cpu.formats import FLOAT, format_of, room_for
from nopad.cpu.gemm import PANEL_VECTORS, Rows, leading, row_stride, whole_panels
from nopad.cpu.jit import inline
from nopad.cpu.packing import clear, copy, pack, transpose_square
from nopad.cpu.runtime.call import Call, allocate, allocate_zeros
from nopad.cpu.runtime.scheduler import Task, part_of, poll, run, span, task_count, team_for
from nopad.cpu.simd import flat, lanes, load, prefetch, splat, store
from nopad.ops.rnn.cpu import operands
from nopad.ops.rnn.cpu.layout import Layout
from nopad.ops.rows.cpu.indices import row_starts
from nopad.tensors.arrays import HostArray

_NANOSECONDS_PER_MULTIPLY_ADD = 1 / 40
_NANOSECONDS_PER_COPY = 0.3
_INPUT_ROWS = 96
_BLOCK_UNITS = 96  # the most rows of a weight's gradient in one task
# Sums start again from zero this often, so that rounding does not grow with the batch.
_PASS_ROWS = 496


@inline
def input_gradient(
    call: Call, layout: Layout, packed: HostArray, records: HostArray, d_x: HostArray
) -> None:
    """The gradient of x: over the directions, the gates' gradients times the input weights."""
    team = team_for(call, len(d_x) * packed.size * _NANOSECONDS_PER_MULTIPLY_ADD + d_x.size)
    stride = row_stride(whole_panels(layout.inputs, d_x), d_x.itemsize)
    sums, turn = allocate(call, (team.size, _INPUT_ROWS * stride), d_x), team.size * _INPUT_ROWS
    at = row_starts(call, _INPUT_ROWS, records.shape[2]), row_starts(call, _INPUT_ROWS, stride)
    room_stride = room_for(layout.aux, packed)
    rooms = allocate(call, (team.size, _INPUT_ROWS * room_stride), packed)
    room = rooms, row_starts(call, _INPUT_ROWS, room_stride)
    tasks = min(len(d_x), (len(d_x) + turn - 1) // turn * team.size)
    run(team, _input_gradient, tasks, layout, records, packed, d_x, sums, at, room)


@inline
def _input_gradient(
    task: Task,
    layout: Layout,
    records: HostArray,
    packed: HostArray,
    d_x: HostArray,
    all_sums: HostArray,
    at: tuple[HostArray, HostArray],
    rooms: tuple[HostArray, HostArray],
) -> None:
    (first, last), inputs, n = span(task, len(d_x)), layout.inputs, layout.hidden
    if not inputs:  # x came multiplied already
        for row in range(first, last):
            for number in range(layout.directions * layout.gates):
                direction, gate = divmod(number, layout.gates)
                copy(records[direction, row], gate * layout.block, d_x[row], number * n, n)
        return
    sums, columns = Rows(all_sums[task.worker], at[1], 0), leading(whole_panels(inputs, d_x))
    room = Rows(rooms[0][task.worker], rooms[1], 0)
    clear(sums.data, 0, (last - first) * at[1][1])
    for direction in range(len(records)):
        gates = Rows(flat(records[direction]), at[0], first * records.shape[2])
        matrix = packed[direction]
        operands.product(sums, sums, gates, matrix, last - first, layout.aux, columns, room)
    for row in range(first, last):
        copy(sums.data, sums.at[row - first], d_x[row], 0, inputs)


class Product(NamedTuple):
    """`out[d, g, u, n]` is to be the sum over rows of unit u of gate g, times column n of `source`.

    `totals[d, g, u]` gets the plain sum of that unit: the gradient of a bias.
    """

    gates: int  # how many
    first_unit: int  # where in a record the first starts
    source: HostArray  # a matrix per direction, or one that serves both
    first_column: int
    out: HostArray
    totals: HostArray
    first_gate: int  # where in those two the first goes


@inline
def weight_gradient(call: Call, records: HostArray, product: Product, like: HostArray) -> None:
    """One task owns each block of the result, so the sums have one order at any thread count."""
    (directions, rows, _), (_, _, size, columns) = records.shape, product.out.shape
    units, width = product.gates * whole_panels(size, records), whole_panels(columns, records)
    panels = allocate(call, (len(product.source), rows * width), records)
    team = team_for(call, _NANOSECONDS_PER_COPY * panels.size)
    run(team, _pack_source, task_count(team, rows), product, panels)
    _round_passes(team, panels, width, like)

    team = team_for(call, directions * rows * units * (width + 16) * _NANOSECONDS_PER_MULTIPLY_ADD)
    turn = team.size // directions if team.size % directions == 0 else team.size
    strips = units // (PANEL_VECTORS * lanes(records))
    blocks = min(strips, (units + turn * _BLOCK_UNITS - 1) // (turn * _BLOCK_UNITS) * turn)
    most = (strips + blocks - 1) // blocks * PANEL_VECTORS * lanes(records)
    # A worker has a row for each unit: its values in a pass, then its products. One more
    # holds the units' sums, then zeros.
    stride = row_stride(_PASS_ROWS + width, records.itemsize)
    scratch = allocate(call, (team.size, most + 1, stride), records)
    at = row_starts(call, most, stride), allocate_zeros(call, most, np.int64)
    words = operands.as_words(panels, like)
    run(team, _weight_gradient, directions * blocks, records, product, words, scratch, at)


@traced
def _round_passes(team: Any, panels: Any, width: Any, like: Any) -> None:
    if format_of(like) is not FLOAT:
        run(team, _round_pass, team.size, panels, width, like)


@inline
def _round_pass(task: Task, panels: HostArray, width: int, like: HostArray) -> None:
    size = _PASS_ROWS * max(width, 1)
    for matrix in range(len(panels)):
        for start in range(task.number * size, panels.shape[1], task.total * size):
            own = panels[matrix, start : start + size]
            operands.round_panels(own, len(own) // width, like)


@inline
def _pack_source(task: Task, product: Product, panels: HostArray) -> None:
    """Each pass of rows becomes an operand of its own."""
    (_, rows, stride), columns = product.source.shape, product.out.shape[3]
    (first, last), width = span(task, rows), PANEL_VECTORS * lanes(panels)
    for matrix in range(len(panels)):
        row, source = first, flat(product.source[matrix])
        while row < last:
            start = row - row % _PASS_ROWS
            depth = min(_PASS_ROWS, rows - start)
            count = min(last, start + depth) - row
            at = start * whole_panels(columns, panels) + (row - start) * width
            source_at = row * stride + product.first_column
            pack(source, source_at, stride, count, columns, panels[matrix, at:], depth)
            row += count


@inline
def _weight_gradient(
    task: Task,
    records: HostArray,
    product: Product,
    panels: HostArray,
    scratch: HostArray,
    at: tuple[HostArray, HostArray],
) -> None:
    directions, _, size, columns = product.out.shape
    number, direction = divmod(task.number, directions)
    matrix, right = records[direction], panels[min(direction, len(panels) - 1)]
    out, totals = product.out[direction], product.totals[direction]
    width, rows = PANEL_VECTORS * lanes(out), len(matrix)
    block, padded_columns = whole_panels(size, out), whole_panels(columns, out)
    first, last = part_of(number, task.total // directions, product.gates * block // width)
    first, units, own = first * width, (last - first) * width, scratch[task.worker]
    left = Rows(flat(own), at[0], 0)
    products = Rows(flat(own), at[0], _PASS_ROWS)
    spare = own[len(own) - 1]
    zeros = Rows(spare, at[1], _PASS_ROWS)
    room = Rows(operands.as_words(flat(own), right), at[0], 0)
    clear(spare, _PASS_ROWS, padded_columns)

    for start in range(0, max(rows, 1), _PASS_ROWS):
        depth = min(_PASS_ROWS, rows - start)
        _transpose(matrix[start : start + depth], product.first_unit + first, units, own, spare)
        packed = right[start * padded_columns :]
        operands.product(products, zeros, left, packed, units, depth, leading(padded_columns), room)
        for i in range(units):
            gate, unit = divmod(first + i + product.first_gate * block, block)
            if unit < size:
                line = out[gate, unit]
                totals[gate, unit] = totals[gate, unit] + spare[i] if start else spare[i]
                for j in range(0, columns, lanes(out)):
                    total, count = load(own[i], _PASS_ROWS + j), columns - j
                    store(line, j, load(line, j, count) + total if start else total, count)
        poll(task, depth * units * padded_columns * _NANOSECONDS_PER_MULTIPLY_ADD)


@inline
def _transpose(matrix: HostArray, first: int, count: int, out: HostArray, sums: HostArray) -> None:
    """Make rows of `count` columns of `matrix`, and add each up."""
    (rows, stride), size = matrix.shape, lanes(out)
    whole = rows - rows % size
    clear(sums, 0, count)
    for row in range(0, rows, size):
        for column in range(0, count, size):
            at = row * stride + first + column
            total = splat(0, out)
            for k in range(min(size, rows - row)):
                prefetch(matrix, at + (k + 2 * size) * stride)
                total += load(matrix, at + k * stride)
            store(sums, column, load(sums, column) + total)
            if row < whole:
                transpose_square(matrix, at, stride, out, column * out.shape[1] + row, out.shape[1])
    for row in range(whole, rows):
        for column in range(count):
            out[column, row] = matrix[row, first + column]
