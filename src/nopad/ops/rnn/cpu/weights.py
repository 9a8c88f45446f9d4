"""Packing of a layer's weights into panels, for the forward and for the backward products."""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numba import types

from nopad.cpu.compiler.tracing import Buffer, traced
from nopad.cpu.gemm import PANEL_VECTORS, whole_panels
from nopad.cpu.jit import inline, routine
from nopad.cpu.packing import clear, copy, pack, pack_transposed
from nopad.cpu.runtime.call import Call, allocate, allocate_zeros
from nopad.cpu.runtime.scheduler import Task, run, span, team_for
from nopad.cpu.simd import flat, lanes, load, store, where
from nopad.ops.rnn.cpu.layout import GRU_RESET_AFTER, GRU_RESET_BEFORE, Layout
from nopad.ops.rnn.shapes import Network
from nopad.tensors.arrays import HostArray

_ROLES = "weight_ih", "weight_hh", "weight_hr", "bias_ih", "bias_hh", "weight_peephole"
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


def by_direction(layer: Network, weights: Sequence[HostArray]) -> tuple[Any, Any]:
    """For `shaped`. There are always two directions, so one compiled version serves any layer."""
    first, last, absent = _places(layer, weights[0].dtype)
    return first(weights := [*weights, *absent]), last(weights)


@functools.lru_cache(maxsize=256)
def _places(layer: Network, dtype: Any) -> tuple[Any, ...]:
    roles, absent = list(layer.roles()), (np.empty((0, 0), dtype), np.empty(0, dtype))

    def pick(first: int) -> Callable[..., Any]:
        places = {role: first + at for at, role in enumerate(roles)}
        return itemgetter(*(places.get(it, -1 if "bias" in it else -2) for it in _ROLES))

    return pick(0), pick(len(roles) * (layer.directions - 1)), absent


@traced
def shaped(layout: Any, directions: Any, needs_input: Any) -> tuple[Weights, ...]:
    """The weights of each product, gate by gate."""
    is_gru = (layout.cell == GRU_RESET_AFTER) | (layout.cell == GRU_RESET_BEFORE)

    def blocks(address: Any, gates: Any, units: Any, columns: Any) -> Any:
        return Buffer.at_address(address, directions[0][1].dtype, [gates, units, columns])

    def one(w_ih: Any, w_hh: Any, w_hr: Any, bias_ih: Any, bias_hh: Any, peepholes: Any) -> Weights:
        n, columns, is_projected = layout.hidden, w_hh.shape[1], w_hr.shape[0] > 0
        gates = where((layout.inputs > 0) & needs_input, layout.gates, 0)
        first = blocks(w_ih.address, gates, n, w_ih.shape[1])
        recurrent = blocks(w_hh.address, layout.recurrent_gates, n, columns)
        second = blocks(
            where(is_gru, w_hh.address + 2 * n * columns * w_hh.itemsize, w_hr.address),
            (is_gru | is_projected).astype(types.int64),
            where(is_projected, w_hr.shape[0], n),
            where(is_projected, w_hr.shape[1], columns),
        )
        return Weights((first, recurrent, second), bias_ih, bias_hh, flat(peepholes))

    return tuple(one(*direction) for direction in directions)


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
