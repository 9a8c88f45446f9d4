"""Packing of a layer's weights into panels, for the forward and for the backward products."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from nopad.cpu.compiler.jit import inline, routine
from nopad.cpu.compiler.tracing import traced
from nopad.cpu.gemm import PANEL_VECTORS, whole_panels
from nopad.cpu.packing import clear, copy, pack, pack_transposed
from nopad.cpu.runtime.call import Call, allocate, allocate_zeros
from nopad.cpu.runtime.scheduler import Task, run, span, team_for
from nopad.cpu.simd import flat, lanes, load, store, where
from nopad.ops.rnn.cpu.layout import GRU_RESET_AFTER, GRU_RESET_BEFORE, Layout
from nopad.ops.rnn.shapes import Network
from nopad.tensors.arrays import HostArray

_NANOSECONDS_PER_WEIGHT = 0.3


class Weights(NamedTuple):
    """Those of one direction. Any that the layer lacks is empty."""

    matrices: tuple[HostArray, ...]  # of the input, recurrent and second product: (gates, units, n)
    bias_ih: HostArray
    bias_hh: HostArray
    peepholes: HostArray


class Packed(NamedTuple):
    """Each array has a row per direction."""

    matrices: tuple[Any, ...]  # panels, or in int8 `rounding.Guarded`
    vectors: HostArray  # a record's starting values up to `saved`, then the peepholes


def by_direction(layout: Layout, layer: Network, weights: Sequence[HostArray]) -> Any:
    """Always two `Weights`, so that one compiled version serves one direction and two."""
    roles, directions = layer.roles(), []
    for first in range(0, len(weights), len(roles)):
        own = dict(zip(roles, weights[first:], strict=False))
        w_hh = own["weight_hh"].reshape(layout.gates, layout.hidden, -1)
        no_matrix, no_vector = w_hh[:0], w_hh[0, 0, :0]
        w_ih = own["weight_ih"].reshape(*w_hh.shape[:2], -1) if layout.inputs else no_matrix
        second = own["weight_hr"][None] if layer.projection else no_matrix
        if layout.cell in (GRU_RESET_AFTER, GRU_RESET_BEFORE):
            w_hh, second = w_hh[:2], w_hh[2:]
        bias_ih, bias_hh = own.get("bias_ih", no_vector), own.get("bias_hh", no_vector)
        peepholes = own.get("weight_peephole", no_vector).reshape(-1)
        directions.append(Weights((w_ih, w_hh, second), bias_ih, bias_hh, peepholes))
    return directions[0], directions[-1]


@traced
def allocate_packed(call: Call, layout: Any, weights: Any, transposed: Any) -> Packed:
    """Forward multiplies by the transposed weights, and backward by the plain ones."""
    sizes = []
    for matrix in weights[0].matrices:
        gates, units, columns = matrix.shape
        across = where(transposed, columns, whole_panels(columns, matrix))
        sizes.append((layout.directions, gates * whole_panels(units, matrix) * across))
    width = layout.saved + 3 * layout.block
    vectors = allocate_zeros(call, (layout.directions, width), matrix)
    return Packed(tuple(allocate(call, size, matrix) for size in sizes), vectors)


@routine
def pack_for_forward(call: Call, layout: Layout, weights: Any, out: Packed) -> None:
    """The vectors must come as zeros."""
    _pack(call, _pack_transposed, layout, weights, out)
    for direction in range(layout.directions):
        bias_ih, bias_hh = weights[direction].bias_ih, weights[direction].bias_hh
        vectors = out.vectors[direction]
        for gate in range(len(bias_ih) // layout.hidden):
            # The reset gate scales b_hn, but not b_in.
            apart = layout.block if gate == 2 and layout.cell == GRU_RESET_AFTER else 0
            at, out_at = gate * layout.hidden, gate * layout.block
            copy(bias_ih, at, vectors, out_at, layout.hidden)
            for j in range(0, layout.hidden, lanes(vectors)):
                added = load(bias_hh, at + j, layout.hidden - j)
                store(vectors, out_at + apart + j, load(vectors, out_at + apart + j) + added)


@inline
def pack_for_backward(call: Call, layout: Layout, weights: Any, out: Packed) -> None:
    _pack(call, _pack_plain, layout, weights, out)


@inline
def _pack(call: Call, kernel: Any, layout: Layout, weights: Any, out: Packed) -> None:
    for direction in range(layout.directions):
        peepholes, n = weights[direction].peepholes, layout.hidden
        for gate in range(len(peepholes) // n):
            copy(peepholes, gate * n, out.vectors[direction], layout.saved + gate * layout.block, n)
    first, second, third = out.matrices
    team = team_for(call, _NANOSECONDS_PER_WEIGHT * (first.size + second.size + third.size))
    run(team, _pack_strips, team.size, kernel, weights, out.matrices)


@inline
def _pack_strips(task: Task, pack_strip: Any, weights: Any, packed: Any) -> None:
    """Pack each matrix a panel's width of rows at a time, with each gate padded."""
    for number in range(3 * len(packed[0])):
        direction, product = divmod(number, 3)
        matrix, out = weights[direction].matrices[product], packed[product][direction]
        width, block = PANEL_VECTORS * lanes(out), whole_panels(matrix.shape[1], out)
        first, last = span(task, len(matrix) * block // width)
        for row in range(first * width, last * width, width):
            gate, unit = divmod(row, block)
            pack_strip(matrix[gate, unit : unit + width], row, len(matrix) * block, out)


@inline
def _pack_transposed(strip: HostArray, row: int, _rows: int, out: HostArray) -> None:
    pack_transposed(strip, 0, len(strip), out[row * strip.shape[1] :])


@inline
def _pack_plain(strip: HostArray, row: int, rows: int, out: HostArray) -> None:
    (count, columns), width = strip.shape, PANEL_VECTORS * lanes(out)
    pack(flat(strip), 0, columns, count, columns, out[row * width :], rows)
    for column in range(0, columns, width):
        clear(out, column * rows + (row + count) * width, (width - count) * width)
