"""The pointwise work of each cell on some units of one row, backward.

A step is: `open_row`, the second product if there is one, `close_row`, and the recurrent product.
`carry` comes in as the gradient of this step's h and c. It leaves as that of the previous step's,
less what the products then add or, outside a GRU, overwrite. `out` is the row's gradient record.
"""

from nopad.cpu.jit import inline
from nopad.cpu.simd import fma, lanes, load, store, where
from nopad.ops.rnn.cpu.activations import activate, clip, through, was_clipped
from nopad.ops.rnn.cpu.cells import unclipped_cell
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
    layout: Layout, record: HostArray, carry: HostArray, out: HostArray, units: Span
) -> None:
    if layout.cell == LSTM_PROJECTED:
        for j in range(units[0], units[1], lanes(out)):
            raw = load(record, layout.projected + j)
            d_raw = through(layout.proj_activation, raw, load(carry, j))
            stopped = was_clipped(raw, clip(raw, layout.proj_clip, False))
            store(out, layout.projected + j, where(stopped, 0, d_raw))
    else:
        _gru_update(layout, record, carry, out, units)


@inline
def close_row(
    layout: Layout,
    vectors: HostArray,
    record: HostArray,
    carry: HostArray,
    out: HostArray,
    units: Span,
) -> None:
    columns = range(units[0], units[1], lanes(out))
    if layout.cell == GRU_RESET_BEFORE:
        for j in columns:
            r, d_reset_h = load(record, j), load(out, layout.aux + j)
            d_r = d_reset_h * load(record, layout.saved + j)
            store(out, j, through(layout.gate_activation, r, d_r))
            store(carry, j, fma(d_reset_h, r, load(carry, j)))
    elif layout.cell != GRU_RESET_AFTER:
        if layout.cell == PLAIN:
            for j in columns:
                store(out, j, through(layout.candidate_activation, load(record, j), load(carry, j)))
        else:
            _lstm(layout, vectors, record, carry, out, units)


@inline
def _lstm(
    layout: Layout,
    vectors: HostArray,
    record: HostArray,
    carry: HostArray,
    out: HostArray,
    units: Span,
) -> None:
    n, c_at, peep, gate = layout.block, layout.out_block, layout.saved, layout.gate_activation
    columns = range(units[0], units[1], lanes(out))
    # The squashed cell is computed again, in the place that o's gradient then takes.
    for j in columns:
        raw = unclipped_cell(layout, record, j, load(record, layout.saved + c_at + j))
        store(out, 3 * n + j, clip(raw, layout.cell_clip, layout.clip_nan))
    activate(layout.cell_activation, out, 3 * n, out, 3 * n, units)
    upstream, at = (carry, 0) if layout.cell == LSTM else (out, layout.aux)
    for j in columns:
        i, f = load(record, j), load(record, n + j)
        g, o = load(record, 2 * n + j), load(record, 3 * n + j)
        previous, squashed = load(record, layout.saved + c_at + j), load(out, 3 * n + j)
        raw = unclipped_cell(layout, record, j, previous)
        c = clip(raw, layout.cell_clip, layout.clip_nan)
        stopped = was_clipped(raw, c)
        d_h = load(upstream, at + j)
        d_o = through(gate, o, d_h * squashed)
        d_c = load(carry, c_at + j) + through(layout.cell_activation, squashed, d_h * o)
        if layout.peepholes:
            d_c = fma(d_o, load(vectors, peep + 2 * n + j), d_c)
        # Zeroed last, since the gates of a clipped NaN may be NaN themselves.
        d_i = where(stopped, 0, through(gate, i, d_c * g))
        d_f = where(stopped, 0, through(gate, f, d_c * previous))
        d_g = where(stopped, 0, through(layout.candidate_activation, g, d_c * i))
        d_previous = where(stopped, 0, d_c * f)
        if layout.peepholes:
            d_previous = fma(d_i, load(vectors, peep + j), d_previous)
            d_previous = fma(d_f, load(vectors, peep + n + j), d_previous)
            store(out, peep + j, where(stopped, 0, d_i * previous))
            store(out, peep + n + j, where(stopped, 0, d_f * previous))
            store(out, peep + 2 * n + j, d_o * c)
        store(out, j, d_i)
        store(out, n + j, d_f)
        store(out, 2 * n + j, d_g)
        store(out, 3 * n + j, d_o)
        store(carry, c_at + j, d_previous)


@inline
def _gru_update(
    layout: Layout, record: HostArray, carry: HostArray, out: HostArray, units: Span
) -> None:
    n, gate = layout.block, layout.gate_activation
    for j in range(units[0], units[1], lanes(out)):
        z, new, old = load(record, n + j), load(record, 2 * n + j), load(record, layout.saved + j)
        d_h = load(carry, j)
        if layout.update_keeps_state:
            d_z, d_old, d_new = d_h * (old - new), d_h * z, d_h * (1 - z)
        else:
            d_z, d_old, d_new = d_h * (new - old), d_h * (1 - z), d_h * z
        d_n = through(layout.candidate_activation, new, d_new)
        store(out, n + j, through(gate, z, d_z))
        store(out, 2 * n + j, d_n)
        store(carry, j, d_old)
        if layout.cell == GRU_RESET_AFTER:
            r = load(record, j)
            store(out, j, through(gate, r, d_n * load(record, layout.aux + j)))
            store(out, layout.aux + j, d_n * r)
