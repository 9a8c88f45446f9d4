"""The products of backward that wait for no step: the gradients of the input and of the weights."""

import math
from typing import NamedTuple

import numpy as np

from nopad.cpu import memory
from nopad.cpu.gemm import PANEL_VECTORS, Rows, leading, multiply, padded, panel_width
from nopad.cpu.jit import inline
from nopad.cpu.launch import Task, kernel, span
from nopad.cpu.packing import clear, copy, flat, pack, transpose_square
from nopad.cpu.simd import lanes, load, prefetch, splat, store
from nopad.cpu.threads import Team
from nopad.ops.rnn.cpu.layout import Layout, row_stride
from nopad.tensors.arrays import HostArray

_NANOSECONDS_PER_MULTIPLY_ADD = 1 / 40
_NANOSECONDS_PER_COPY = 0.3
_INPUT_ROWS = 96
_BLOCK_UNITS = 96  # the most rows of a weight's gradient in one task
# Sums start again from zero this often, so that rounding does not grow with the batch.
_PASS_ROWS = 496


def input_gradient(layout: Layout, packed: HostArray, records: HostArray) -> HostArray:
    """The gradient of x: over the directions, the gates' gradients times the input weights."""
    rows, dtype = records.shape[1], records.dtype
    if not layout.inputs:
        gates = records[:, :, : layout.aux].reshape(len(records), rows, layout.gates, layout.block)
        d_x = np.array(gates[..., : layout.hidden].swapaxes(0, 1), order="C")
        return d_x.reshape(rows, layout.directions * layout.gates * layout.hidden)
    d_x = memory.empty((rows, layout.inputs), dtype)
    team = Team(rows * packed.size * _NANOSECONDS_PER_MULTIPLY_ADD)
    stride = row_stride(padded(layout.inputs, dtype), dtype.itemsize)
    sums = memory.empty((team.size, _INPUT_ROWS, stride), dtype)
    steps = np.arange(_INPUT_ROWS)
    tasks = min(rows, team.size * math.ceil(rows / (team.size * _INPUT_ROWS)))
    at = steps * records.shape[2], steps * stride
    team.run(_input_gradient, tasks, records, packed, layout.aux, d_x, sums, at)
    return d_x


@kernel
def _input_gradient(
    task: Task,
    records: HostArray,
    packed: HostArray,
    depth: int,
    d_x: HostArray,
    all_sums: HostArray,
    at: tuple[HostArray, HostArray],
) -> None:
    first, last = span(task, len(d_x))
    sums, inputs = Rows(flat(all_sums[task.worker]), at[1], 0), d_x.shape[1]
    clear(sums.data, 0, (last - first) * all_sums.shape[2])
    for direction in range(len(records)):
        gates = Rows(flat(records[direction]), at[0], first * records.shape[2])
        columns = packed.shape[1] // depth
        multiply(sums, sums, gates, 1, packed[direction], last - first, depth, leading(columns))
    for row in range(first, last):
        copy(sums.data, sums.at[row - first], d_x, row * inputs, inputs)


class Operand(NamedTuple):
    """The columns from `first` on of a matrix per direction, or of one that serves both."""

    matrices: HostArray
    first: int


def weight_gradient(gates: Operand, source: Operand, out: HostArray) -> HostArray:
    """Set `out[d, g, u, n]` to the sum over rows of unit u of gate g times column n of `source`.

    Returns the plain sums over rows of the units, `out.shape[:3]`: the gradient of a bias.
    One task owns each block of `out`, so the sums have one order at any thread count.
    """
    directions, count, size, columns = out.shape
    dtype, rows = out.dtype, gates.matrices.shape[1]
    units, width = count * padded(size, dtype), padded(columns, dtype)
    panels = memory.empty((len(source.matrices), rows * width), dtype)
    if panels.size:
        team = Team(_NANOSECONDS_PER_COPY * panels.size)
        team.run(_pack_source, team.task_count(rows), source, columns, panels)

    team = Team(directions * rows * units * (width + 16) * _NANOSECONDS_PER_MULTIPLY_ADD)
    unit, strips = team.size // math.gcd(team.size, directions), units // panel_width(dtype)
    blocks = min(strips, unit * math.ceil(units / (unit * _BLOCK_UNITS)))
    most = math.ceil(strips / blocks) * panel_width(dtype)
    # A worker has a row for each unit: its values in a pass, then its products. One more
    # holds the units' sums, then zeros.
    stride = row_stride(_PASS_ROWS + width, dtype.itemsize)
    scratch = memory.empty((team.size, most + 1, stride), dtype)
    at = np.zeros((2, most), np.int64)
    at[0] = np.arange(0, most * stride, stride)
    totals = np.empty(out.shape[:3], dtype)
    team.run(_weight_gradient, directions * blocks, gates, panels, out, totals, scratch, at)
    return totals


@kernel
def _pack_source(task: Task, source: Operand, columns: int, panels: HostArray) -> None:
    """Each pass of rows becomes an operand of its own."""
    _, rows, stride = source.matrices.shape
    first, last = span(task, rows)
    for matrix in range(len(panels)):
        row = first
        while row < last:
            start = row - row % _PASS_ROWS
            depth = min(_PASS_ROWS, rows - start)
            count = min(last, start + depth) - row
            out = panels[matrix][start * (panels.shape[1] // rows) :]
            out = out[(row - start) * PANEL_VECTORS * lanes(out) :]
            pack(
                source.matrices[matrix],
                row * stride + source.first,
                stride,
                count,
                columns,
                out,
                depth,
            )
            row += count


@kernel
def _weight_gradient(
    task: Task,
    gates: Operand,
    panels: HostArray,
    out: HostArray,
    totals: HostArray,
    scratch: HostArray,
    at: HostArray,
) -> None:
    directions, count, size, columns = out.shape
    number, direction = divmod(task.number, directions)
    matrix, right = gates.matrices[direction], panels[min(direction, len(panels) - 1)]
    width, rows = PANEL_VECTORS * lanes(out), len(matrix)
    block, padded_columns = -(-size // width) * width, -(-columns // width) * width
    first, last = span(Task(number, task.total // directions, 0), count * block // width)
    first, units = first * width, (last - first) * width
    own, spare = scratch[task.worker], scratch[task.worker, -1]
    left, products = Rows(flat(own), at[0], 0), Rows(flat(own), at[0], _PASS_ROWS)
    zeros = Rows(spare, at[1], _PASS_ROWS)
    clear(spare, _PASS_ROWS, padded_columns)

    for start in range(0, max(rows, 1), _PASS_ROWS):
        depth = min(_PASS_ROWS, rows - start)
        _transpose(matrix[start : start + depth], gates.first + first, units, own, spare)
        packed = right[start * padded_columns :]
        multiply(products, zeros, left, 1, packed, units, depth, leading(padded_columns))
        for i in range(units):
            gate, unit = divmod(first + i, block)
            if unit < size:
                line, earlier = out[direction, gate, unit], totals[direction, gate, unit]
                totals[direction, gate, unit] = earlier + spare[i] if start else spare[i]
                for j in range(0, columns, lanes(out)):
                    product = load(own[i], _PASS_ROWS + j)
                    store(
                        line,
                        j,
                        load(line, j, columns - j) + product if start else product,
                        columns - j,
                    )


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
