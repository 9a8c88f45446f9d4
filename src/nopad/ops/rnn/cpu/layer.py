"""One layer, forward and backward, from plain weights: what the torch operator computes."""

import functools
from typing import Any

import numpy as np

from nopad.cpu.formats import BFLOAT16, FLOAT, Format
from nopad.cpu.runtime import memory
from nopad.cpu.runtime.call import Call, entry, flush_denormals
from nopad.ops.rnn.cpu import cell_gradients, cells
from nopad.ops.rnn.cpu.backward import gradient_records
from nopad.ops.rnn.cpu.forward import Batch, Engine, run_forward
from nopad.ops.rnn.cpu.layout import (
    GRU_RESET_AFTER,
    GRU_RESET_BEFORE,
    LSTM_PROJECTED,
    Layout,
    layout_of,
    tape_width,
)
from nopad.ops.rnn.cpu.operands import rounded
from nopad.ops.rnn.cpu.plan import costs_of
from nopad.ops.rnn.cpu.pointwise import addresses_of
from nopad.ops.rnn.cpu.products import Product, input_gradient, weight_gradient
from nopad.ops.rnn.cpu.runs import State
from nopad.ops.rnn.cpu.weights import (
    allocate_packed,
    by_direction,
    pack_for_backward,
    pack_for_forward,
    shaped,
)
from nopad.ops.rnn.shapes import Network, state_shapes
from nopad.tensors.arrays import HostArray
from nopad.tensors.shape import Shape


@functools.lru_cache(maxsize=256)
def engine_of(layer: Network, dtype: Any, form: Format = FLOAT, backward: bool = False) -> Engine:
    layout, form = layout_of(layer, dtype.name), BFLOAT16 if layer.in_bfloat16 else form
    work = cell_gradients if backward else cells
    stages = addresses_of(work.STAGES[layout.cell], layout, dtype)
    words = np.empty(0, form.word or dtype)
    return Engine(layout, costs_of(layout, dtype, form, backward), stages, words)


def forward(
    x: HostArray,
    shape: Shape,
    h: HostArray | None,
    c: HostArray | None,
    weights: list[HostArray],
    with_cells: bool,
    taped: bool,
    layer: Network,
) -> tuple[HostArray, ...]:
    """Return y, the cell states, the final h and c, and the tape. Those not asked for are empty."""
    engine, rows, directions = engine_of(layer, dtype := x.dtype), len(x), layer.directions
    y = memory.empty((rows, directions * engine.layout.outputs), dtype)
    cell_states = memory.empty((rows, directions * layer.hidden * with_cells), dtype)
    width = tape_width(engine.layout, x.itemsize) if taped else 0
    tape = memory.empty((directions, rows, width), dtype)
    given, final = _states(layer, shape, dtype, h, c)
    batch = Batch(x, shape.offsets, 0, given, final, y, cell_states, tape)
    _forward.of_kind(engine.words.dtype, engine, by_direction(layer, weights), batch)
    return y, cell_states, *final, tape


@entry
def _forward(call: Call, engine: Engine, given: Any, batch: Batch) -> None:
    weights = shaped(engine.layout, given, True)
    packed = allocate_packed(call, engine.layout, weights, True)
    pack_for_forward(call, engine.layout, weights, packed)
    run_forward(call, engine, rounded(call, packed, weights, True, engine.words), batch)


def backward(
    d_y: HostArray | None,
    d_cells: HostArray | None,
    d_h: HostArray | None,
    d_c: HostArray | None,
    x: HostArray,
    shape: Shape,
    tape: HostArray,
    weights: list[HostArray],
    needs_x: bool,
    needs_weights: bool,
    layer: Network,
) -> list[HostArray]:
    """Return the gradients of x (empty unless needed), of h and c, and if needed of the weights."""
    engine, absent = engine_of(layer, x.dtype, backward=True), x[:0]
    d_final, d_initial = _states(layer, shape, x.dtype, d_h, d_c)
    d_y, d_cells = absent if d_y is None else d_y, absent if d_cells is None else d_cells
    batch = Batch(x, shape.offsets, 0, d_initial, d_final, d_y, d_cells, tape)
    d_x = memory.empty(x.shape, x.dtype) if needs_x else absent
    products, gradients = _products(engine.layout, x, tape, needs_weights)
    given = by_direction(layer, weights)
    _backward.of_kind(engine.words.dtype, engine, given, batch, d_x, products)
    roles = layer.roles().items() if needs_weights else ()
    d_weights = [gradients[role][d].reshape(size) for d in range(len(tape)) for role, size in roles]
    return [d_x if needs_x else np.empty(0, x.dtype), *d_initial, *d_weights]


@entry
def _backward(
    call: Call, engine: Engine, given: Any, batch: Batch, d_x: HostArray, products: Any
) -> None:
    flush_denormals(call)
    weights = shaped(engine.layout, given, len(d_x) > 0)
    packed = allocate_packed(call, engine.layout, weights, False)
    pack_for_backward(call, engine.layout, weights, packed)
    operands = rounded(call, packed, weights, False, engine.words)
    records = gradient_records(call, engine, operands, batch)
    input_gradient(call, engine.layout, operands.matrices[0], records, d_x)
    for number in range(len(products)):
        if products[number].gates:
            weight_gradient(call, records, products[number], engine.words)


def _states(layer: Network, shape: Shape, dtype: Any, h: Any, c: Any) -> tuple[State, State]:
    """The given state, and a new one."""
    absent, (h_shape, c_shape) = np.empty((0, 0, 0), dtype), state_shapes(layer, shape.sequences)
    given = State(absent if h is None else h, absent if c is None else c)
    return given, State(memory.empty(h_shape, dtype), memory.empty(c_shape, dtype))


def _products(
    layout: Layout, x: HostArray, tape: HostArray, are_needed: bool
) -> tuple[tuple[Product, ...], dict[str, HostArray]]:
    """Always four products, and by role the gradients that they fill, each direction in turn."""

    def new(gates: int, size: int, columns: int) -> tuple[HostArray, HostArray]:
        shape = len(tape), gates * are_needed, size
        return memory.empty((*shape, columns), x.dtype), np.empty(shape, x.dtype)

    gates, hidden, outputs, saved = layout.gates, layout.hidden, layout.outputs, layout.saved
    ih, hh = new(gates, hidden, layout.inputs), new(gates, hidden, outputs)
    hr = new(layout.cell == LSTM_PROJECTED, outputs, hidden)
    peepholes = new(3 * layout.peepholes, hidden, 0)
    second = {
        GRU_RESET_AFTER: Product(1, layout.aux, tape, saved, *hh, 2),
        GRU_RESET_BEFORE: Product(1, 2 * layout.block, tape, layout.aux, *hh, 2),
    }.get(layout.cell, Product(hr[0].shape[1], layout.projected, tape, layout.aux, *hr, 0))
    products = (
        Product(gates, 0, x[None], 0, *ih, 0),
        Product(layout.recurrent_gates, 0, tape, saved, *hh, 0),
        second,
        Product(3 * layout.peepholes, saved, tape, 0, *peepholes, 0),
    )
    if not are_needed:
        products = (second._replace(gates=0),) * 4
    gradients = {"weight_ih": ih[0], "bias_ih": ih[1], "weight_hh": hh[0], "bias_hh": hh[1]}
    return products, gradients | {"weight_hr": hr[0], "weight_peephole": peepholes[1]}
