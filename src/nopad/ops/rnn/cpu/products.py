"""The products of backward that wait for no step: the gradients of the input and of the weights."""

import math
from typing import NamedTuple

import numpy as np

from nopad.cpu import memory
from nopad.cpu.gemm import PANEL_VECTORS, Rows, leading, multiply, padded, panel_width
from nopad.cpu.jit import inline
from nopad.cpu.launch import Task, kernel, span
from nopad.cpu.packing import clear, copy, flat, pack
from nopad.cpu.simd import lanes, load, store
from nopad.cpu.threads import Team
from nopad.ops.rnn.cpu.layout import Layout, row_stride
from nopad.tensors.arrays import HostArray

_NANOSECONDS_PER_MULTIPLY_ADD = 1 / 40
_INPUT_ROWS = 96
_BLOCK_UNITS, _BLOCK_COLUMNS = 288, 256  # the most of a weight's gradient in one task
_PACKED_ROWS = 128
# Sums start again from zero this often, so that rounding does not grow with the batch.
_SUMMED_ROWS = 16 * _PACKED_ROWS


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
    """The columns of a matrix from `first` on."""

    matrix: HostArray
    first: int


class _Scratch(NamedTuple):
    """A row per worker. `units` and `columns` are packed operands, `_PACKED_ROWS` deep."""

    units: HostArray
    columns: HostArray
    products: HostArray
    totals: HostArray
    unit_at: HostArray
    product_at: HostArray


def weight_gradient(gates: Operand, source: Operand, out: HostArray) -> HostArray:
    """Set `out[g, u, n]` to the sum over rows of unit u of gate g times column n of `source`.

    Returns the plain sums over rows of the units, `(gates, size)`: the gradient of a bias.
    One task owns each block of `out`, so the sums have one order at any thread count.
    """
    count, size, columns = out.shape
    dtype, width = out.dtype, panel_width(out.dtype)
    block = padded(size, dtype)
    totals = np.empty((count, size), dtype)
    team = Team(len(gates.matrix) * count * block * (columns + 8) * _NANOSECONDS_PER_MULTIPLY_ADD)
    panels = count * block // width
    across = max(1, math.ceil(columns / _BLOCK_COLUMNS))
    unit = team.size // math.gcd(team.size, across)
    down = min(panels, unit * math.ceil(count * block / (unit * _BLOCK_UNITS)))
    most_units = math.ceil(panels / down) * width
    most_columns = math.ceil(padded(columns, dtype) // width / across) * width
    stride, units = row_stride(most_columns, dtype.itemsize), np.arange(most_units)
    scratch = _Scratch(
        *(
            memory.empty((team.size, length), dtype)
            for length in (most_units * _PACKED_ROWS, most_columns * _PACKED_ROWS)
        ),
        products=memory.empty((team.size, most_units * stride), dtype),
        totals=np.empty((team.size, most_units), dtype),
        unit_at=units // width * (width * _PACKED_ROWS) + units % width,
        product_at=units * stride,
    )  # type: ignore[misc]
    team.run(_weight_gradient, down * across, gates, source, block, across, out, totals, scratch)
    return totals


@inline
def _panel_span(number: int, total: int, size: int, width: int) -> tuple[int, int]:
    first, last = span(Task(number, total, 0), (size + width - 1) // width)
    return first * width, min(last * width, size) - first * width


@kernel
def _weight_gradient(
    task: Task,
    gates: Operand,
    source: Operand,
    block: int,
    across: int,
    out: HostArray,
    out_totals: HostArray,
    scratch: _Scratch,
) -> None:
    width, rows = PANEL_VECTORS * lanes(out), len(gates.matrix)
    first_unit, units = _panel_span(
        task.number // across, task.total // across, len(out) * block, width
    )
    first_column, columns = _panel_span(task.number % across, across, out.shape[2], width)
    padded_columns = (columns + width - 1) // width * width
    left = Rows(scratch.units[task.worker], scratch.unit_at, 0)
    right, totals = scratch.columns[task.worker], scratch.totals[task.worker]
    products = Rows(scratch.products[task.worker], scratch.product_at, 0)
    gate_stride, source_stride = gates.matrix.shape[1], source.matrix.shape[1]

    for start in range(0, max(rows, 1), _SUMMED_ROWS):
        clear(products.data, 0, len(products.data))
        clear(totals, 0, units)
        for row in range(start, min(start + _SUMMED_ROWS, rows), _PACKED_ROWS):
            depth = min(_PACKED_ROWS, rows - row)
            at = row * gate_stride + gates.first + first_unit
            pack(gates.matrix, at, gate_stride, depth, units, left.data, _PACKED_ROWS)
            at = row * source_stride + source.first + first_column
            pack(source.matrix, at, source_stride, depth, columns, right, depth)
            multiply(products, products, left, width, right, units, depth, leading(padded_columns))
            if first_column == 0:
                _add_down(left, depth, units, totals)

        for i in range(units):
            gate, unit = divmod(first_unit + i, block)
            if unit < out.shape[1]:
                line = out[gate, unit][first_column:]
                for j in range(0, columns, lanes(out)):
                    earlier = load(line, j, columns - j if start else 0)
                    store(line, j, earlier + load(products.data, products.at[i] + j), columns - j)
                if first_column == 0:
                    out_totals[gate, unit] = (
                        totals[i] + out_totals[gate, unit] if start else totals[i]
                    )


@inline
def _add_down(packed: Rows, depth: int, units: int, totals: HostArray) -> None:
    """Add the column sums of packed panels to `totals`."""
    size = lanes(totals)
    for unit in range(0, units, 2 * size):
        at = packed.at[unit]
        low, high = load(packed.data, at), load(packed.data, at + size)
        for k in range(1, depth):
            low += load(packed.data, at + 2 * k * size)
            high += load(packed.data, at + (2 * k + 1) * size)
        store(totals, unit, load(totals, unit) + low)
        store(totals, unit + size, load(totals, unit + size) + high)
