"""Packing of a layer's weights into panels, for the forward and for the backward products."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nopad.cpu import memory
from nopad.cpu.gemm import PANEL_VECTORS, padded
from nopad.cpu.launch import Task, kernel, span
from nopad.cpu.packing import clear, pack, pack_transposed
from nopad.cpu.simd import lanes
from nopad.cpu.threads import Team
from nopad.ops.rnn.cpu.layout import GRU_RESET_AFTER, GRU_RESET_BEFORE, LSTM_PROJECTED, Layout
from nopad.tensors.arrays import HostArray

Weights = dict[str, HostArray]
"""The weights of one direction, or their gradients, by role."""

_NANOSECONDS_PER_WEIGHT = 0.4


class Packed(NamedTuple):
    """Each field has a row per direction, which is empty if the cell has no use for it."""

    input: HostArray
    recurrent: HostArray
    second: HostArray
    vectors: HostArray  # a record's starting values up to `saved`, then the peepholes


def by_direction(weights: Sequence[HostArray], roles: str) -> list[Weights]:
    names = roles.split()
    starts = range(0, len(weights), len(names))
    return [dict(zip(names, weights[first:], strict=False)) for first in starts]


def matrices(layout: Layout, weights: Weights) -> list[HostArray | None]:
    """The matrices of the input, recurrent and second products, as `(gates, size, columns)`."""
    w_ih = weights["weight_ih"].reshape(layout.gates, layout.hidden, -1) if layout.inputs else None
    w_hh = weights["weight_hh"].reshape(layout.gates, layout.hidden, -1)
    if layout.cell in (GRU_RESET_AFTER, GRU_RESET_BEFORE):
        return [w_ih, w_hh[:2], w_hh[2:]]
    return [w_ih, w_hh, weights["weight_hr"][None] if layout.cell == LSTM_PROJECTED else None]


def pack_for_forward(layout: Layout, directions: list[Weights]) -> Packed:
    """For products with the transposed weights, which give the gates."""
    vectors = _vectors(layout, directions)
    for weights, out in zip(directions, vectors, strict=True):
        if "bias_ih" in weights:
            b_ih, b_hh = (
                weights[role].reshape(layout.gates, -1) for role in ("bias_ih", "bias_hh")
            )
            blocks = out[: layout.projected].reshape(-1, layout.block)[:, : layout.hidden]
            np.add(b_ih, b_hh, out=blocks[: layout.gates])
            if layout.cell == GRU_RESET_AFTER:  # the reset gate scales b_hn, but not b_in
                blocks[2], blocks[3] = b_ih[2], b_hh[2]
    return _pack(layout, directions, vectors, transposed=True)


def pack_for_backward(layout: Layout, directions: list[Weights]) -> Packed:
    """For products with the weights as they are, which take the gates' gradients."""
    return _pack(layout, directions, _vectors(layout, directions), transposed=False)


def _vectors(layout: Layout, directions: list[Weights]) -> HostArray:
    width = layout.saved + 3 * layout.block * layout.peepholes
    vectors = np.zeros((len(directions), width), directions[0]["weight_hh"].dtype)
    if layout.peepholes:
        for weights, out in zip(directions, vectors, strict=True):
            out[layout.saved :].reshape(3, -1)[:, : layout.hidden] = weights["weight_peephole"]
    return vectors


def _pack(
    layout: Layout, directions: list[Weights], vectors: HostArray, transposed: bool
) -> Packed:
    dtype, packed = vectors.dtype, []
    for copies in zip(*(matrices(layout, weights) for weights in directions), strict=True):
        gates, size, columns = (0, 0, 0) if copies[0] is None else copies[0].shape
        block = padded(size, dtype)
        width = columns if transposed else padded(columns, dtype)
        packed.append(memory.empty((len(copies), gates * block * width), dtype))
        for matrix, out in zip(copies, packed[-1], strict=True):
            if matrix is not None:
                team = Team(_NANOSECONDS_PER_WEIGHT * out.size)
                team.run(_pack_gates, team.size, matrix, block, out, transposed)
    return Packed(*packed, vectors)  # type: ignore[call-arg]


@kernel
def _pack_gates(
    task: Task, matrix: HostArray, block: int, out: HostArray, transposed: bool
) -> None:
    """Pack the rows of `matrix`, a panel's width at a time, with each gate padded to `block`."""
    gates, size, columns = matrix.shape
    width, depth = PANEL_VECTORS * lanes(out), gates * block
    first, last = span(task, depth // width)
    for row in range(first * width, last * width, width):
        gate, unit = divmod(row, block)
        count = min(width, size - unit)
        if transposed:
            pack_transposed(matrix[gate], unit, count, out[row * columns :])
            continue
        pack(matrix[gate], unit * columns, columns, count, columns, out[row * width :], depth)
        for column in range(0, columns, width):
            clear(out, column * depth + (row + count) * width, (width - count) * width)
