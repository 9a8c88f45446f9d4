"""One layer, forward and backward, from plain weights: what the torch operator computes."""

from typing import Any

import numpy as np

from nopad.cpu import memory
from nopad.ops.rnn.cpu.backward import gradient_records
from nopad.ops.rnn.cpu.forward import Workspace
from nopad.ops.rnn.cpu.layout import (
    GRU_RESET_AFTER,
    GRU_RESET_BEFORE,
    LSTM_PROJECTED,
    Layout,
    layout_of,
)
from nopad.ops.rnn.cpu.products import Operand, input_gradient, weight_gradient
from nopad.ops.rnn.cpu.weights import (
    Weights,
    by_direction,
    matrices,
    pack_for_backward,
    pack_for_forward,
)
from nopad.tensors.arrays import HostArray, dtype_name, to_host
from nopad.tensors.offsets import check_offsets


def forward(
    x: HostArray,
    offsets: HostArray,
    h: HostArray,
    c: HostArray,
    weights: list[HostArray],
    roles: str,
    options: str,
    with_cells: bool,
    taped: bool,
) -> tuple[HostArray, ...]:
    """Return y, the cell states, the final h and c, and the tape. Those not asked for are empty."""
    check_offsets("rnn", "x.offsets", offsets, len(x))
    layout = layout_of([weight.shape for weight in weights], roles, options, dtype_name(x))
    workspace = Workspace(layout, offsets, x.dtype, taped)
    packed = pack_for_forward(layout, by_direction(weights, roles))
    final = memory.empty(h.shape, x.dtype), memory.empty(c.shape, x.dtype)
    y, cells = workspace.run(layout, packed, x, 0, (h, c), final, with_cells)
    shape = layout.directions, len(x), workspace.records.shape[1] * taped
    tape = workspace.records.reshape(shape) if taped else np.empty(shape, x.dtype)
    return y, cells, *final, tape


def infer(
    x: HostArray,
    offsets: HostArray,
    h: HostArray,
    c: HostArray,
    weights: list[HostArray],
    *rest: Any,
) -> tuple[HostArray, ...]:
    """`forward` with no tape, for arrays of any strides."""
    roles, options, with_cells = rest
    x, h, c, *weights = map(to_host, (x, h, c, *weights))
    return forward(x, offsets, h, c, weights, roles, options, with_cells, False)[:4]


def backward(
    d_y: HostArray | None,
    d_cells: HostArray | None,
    d_h: HostArray,
    d_c: HostArray,
    x: HostArray,
    offsets: HostArray,
    tape: HostArray,
    weights: list[HostArray],
    roles: str,
    options: str,
    needs_x: bool,
    needs_weights: bool,
) -> list[HostArray]:
    """Return the gradients of x (empty unless needed), of h and c, and if needed of the weights."""
    check_offsets("rnn", "x.offsets", offsets, len(x))
    layout = layout_of([weight.shape for weight in weights], roles, options, dtype_name(x))
    directions = by_direction(weights, roles)
    packed = pack_for_backward(layout if needs_x else layout._replace(inputs=0), directions)
    absent = np.empty((len(x), 0), x.dtype)
    d_outputs = absent if d_y is None else d_y, absent if d_cells is None else d_cells
    d_state = d_h.copy(), d_c.copy()
    records = gradient_records(layout, packed, offsets, tape, d_outputs, d_state)
    d_x = input_gradient(layout, packed.input, records) if needs_x else np.empty(0, x.dtype)
    gradients = [d_x, *d_state]
    if needs_weights:
        for own in zip(directions, tape, records, strict=True):
            gradients += _weight_gradients(layout, x, *own).values()
    return gradients


def _weight_gradients(
    layout: Layout, x: HostArray, weights: Weights, tape: HostArray, records: HostArray
) -> Weights:
    out = {role: memory.empty(weight.shape, x.dtype) for role, weight in weights.items()}
    w_input, w_recurrent, w_second = matrices(layout, out)
    assert w_recurrent is not None
    gates, previous_h = Operand(records, 0), Operand(tape, layout.saved)

    def sums_only(first: int, count: int) -> HostArray:
        nothing = np.empty((count, layout.hidden, 0), x.dtype)
        return weight_gradient(Operand(records, first), previous_h, nothing)

    b_ih = (
        sums_only(0, layout.gates)
        if w_input is None
        else weight_gradient(gates, Operand(x, 0), w_input)
    )
    weight_gradient(gates, previous_h, w_recurrent)
    b_hh = b_ih.copy()
    if w_second is not None:
        first, source = {
            LSTM_PROJECTED: (layout.projected, Operand(tape, layout.aux)),
            GRU_RESET_AFTER: (layout.aux, previous_h),
            GRU_RESET_BEFORE: (2 * layout.block, Operand(tape, layout.aux)),
        }[layout.cell]
        sums = weight_gradient(Operand(records, first), source, w_second)
        if layout.cell == GRU_RESET_AFTER:
            b_hh[2:] = sums
    if "bias_ih" in out:
        out["bias_ih"], out["bias_hh"] = b_ih.ravel(), b_hh.ravel()
    if layout.peepholes:
        out["weight_peephole"] = sums_only(layout.saved, 3)
    return out
