"""The pointwise work of each cell on some units of one row, forward.

A step is: the recurrent product, `open_row`, and for cells that have one, the second product and
`close_row`. `old` and `new` are the sequence's h followed by c, before and after the step.
"""

from nopad.cpu.jit import inline
from nopad.cpu.packing import copy
from nopad.cpu.simd import Vector, fma, lanes, load, store
from nopad.ops.rnn.cpu.activations import activate, clip
from nopad.ops.rnn.cpu.layout import (
    GRU_RESET_AFTER,
    GRU_RESET_BEFORE,
    LSTM,
    LSTM_PROJECTED,
    PLAIN,
    Layout,
    Span,
)
from nopad.tensors.arrays import HostArray


@inline
def open_row(
    layout: Layout,
    vectors: HostArray,
    record: HostArray,
    old: HostArray,
    new: HostArray,
    units: Span,
) -> None:
    first, last = units
    if layout.cell == PLAIN:
        activate(layout.candidate_activation, record, 0, record, 0, units)
        copy(record, first, new, first, last - first)
    elif layout.cell == LSTM or layout.cell == LSTM_PROJECTED:
        _lstm(layout, vectors, record, old, new, units)
    else:
        for at in (0, layout.block):
            activate(layout.gate_activation, record, at, record, at, units)
        if layout.cell == GRU_RESET_BEFORE:
            for j in range(first, last, lanes(record)):
                store(record, layout.aux + j, load(record, j) * load(old, j))


@inline
def close_row(
    layout: Layout, record: HostArray, old: HostArray, new: HostArray, units: Span
) -> None:
    if layout.cell != LSTM_PROJECTED:
        _gru_update(layout, record, old, new, units)
        return
    at = layout.projected
    activate(layout.proj_activation, record, at, record, at, units)
    for j in range(units[0], units[1], lanes(record)):
        store(new, j, clip(load(record, at + j), layout.proj_clip, False))


@inline
def unclipped_cell(layout: Layout, record: HostArray, j: int, previous: Vector) -> Vector:
    """Backward calls this too, and gets the same bits, so the tape need not hold the result."""
    n = layout.block
    return fma(load(record, n + j), previous, load(record, j) * load(record, 2 * n + j))


@inline
def _lstm(
    layout: Layout,
    vectors: HostArray,
    record: HostArray,
    old: HostArray,
    new: HostArray,
    units: Span,
) -> None:
    n, c_at, peep = layout.block, layout.out_block, layout.saved
    columns = range(units[0], units[1], lanes(record))
    if layout.peepholes:
        for j in columns:
            c = load(old, c_at + j)
            store(record, j, fma(load(vectors, peep + j), c, load(record, j)))
            store(record, n + j, fma(load(vectors, peep + n + j), c, load(record, n + j)))
    activate(layout.gate_activation, record, 0, record, 0, units)
    activate(layout.gate_activation, record, n, record, n, units)
    activate(layout.candidate_activation, record, 2 * n, record, 2 * n, units)
    for j in columns:
        c = unclipped_cell(layout, record, j, load(old, c_at + j))
        c = clip(c, layout.cell_clip, layout.clip_nan)
        store(new, c_at + j, c)
        if layout.peepholes:
            o = load(record, 3 * n + j)
            store(record, 3 * n + j, fma(load(vectors, peep + 2 * n + j), c, o))
    activate(layout.gate_activation, record, 3 * n, record, 3 * n, units)
    out, at = (new, 0) if layout.cell == LSTM else (record, layout.aux)
    activate(layout.cell_activation, new, c_at, out, at, units)
    for j in columns:
        store(out, at + j, load(record, 3 * n + j) * load(out, at + j))


@inline
def _gru_update(
    layout: Layout, record: HostArray, old: HostArray, new: HostArray, units: Span
) -> None:
    n = layout.block
    columns = range(units[0], units[1], lanes(record))
    if layout.cell == GRU_RESET_AFTER:
        for j in columns:
            reset, from_h = load(record, j), load(record, layout.aux + j)
            store(record, 2 * n + j, fma(reset, from_h, load(record, 2 * n + j)))
    activate(layout.candidate_activation, record, 2 * n, record, 2 * n, units)
    for j in columns:
        z, candidate, h = load(record, n + j), load(record, 2 * n + j), load(old, j)
        chosen, other = (h, candidate) if layout.update_keeps_state else (candidate, h)
        store(new, j, fma(z, chosen, (1 - z) * other))
