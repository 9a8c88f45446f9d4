"""The pointwise work of each cell, forward.

A step is: the recurrent product, the first stage, and for cells that have one, the second product
and the second stage. The stages turn a record's sums into its gates.
"""

from typing import Any

from nopad.cpu.compiler.tracing import when
from nopad.cpu.simd import Vector, fma, store, where
from nopad.ops.rnn.cpu.layout import GRU_RESET_AFTER, GRU_RESET_BEFORE, LSTM, LSTM_PROJECTED, PLAIN
from nopad.ops.rnn.cpu.pointwise import Panel, activate, activate_both, clip, stage


def _set_state(p: Panel, at: Any, value: Vector, out: Any, width: Any) -> None:
    """Set h or c, in the results too. The tape gets what it was before."""
    p.write(p.step.new, at, value)
    with when(p.step.taped):
        p.write(p.step.records, p.layout.saved + at, p.read(p.step.old, at))
    with when(out.size > 0):
        place, count = p.within(width)
        store(out, place, value, count)


def _set_h(p: Panel, h: Vector) -> None:
    _set_state(p, 0, h, p.step.y, p.layout.outputs)


def _keep(p: Panel, gates: dict[int, Vector]) -> None:
    """Put gates on the tape, by their numbers."""
    with when(p.step.taped):
        for number, value in gates.items():
            p.write(p.step.records, number * p.layout.block, value)


@stage
def _plain(p: Panel) -> None:
    h = activate(p.layout.candidate_activation, p.read(p.step.records))
    _keep(p, {0: h})
    _set_h(p, h)


def _lstm_output(p: Panel) -> Vector:
    layout = p.layout
    i, f, g, o = p.gates(p.step.records, 0, 1, 2, 3)
    previous = p.read(p.step.old, layout.out_block)
    i, f = p.with_peephole(0, previous, i), p.with_peephole(1, previous, f)
    i, f = activate_both(layout.gate_activation, i, f)
    g = activate(layout.candidate_activation, g)
    c = clip(fma(f, previous, i * g), layout.cell_clip, layout.clip_nan)
    o = activate(layout.gate_activation, p.with_peephole(2, c, o))
    squashed = activate(layout.cell_activation, c)
    _keep(p, {0: i, 1: f, 2: g, 3: o})
    _set_state(p, layout.out_block, c, p.step.cells, layout.hidden)
    return o * squashed


@stage
def _lstm(p: Panel) -> None:
    _set_h(p, _lstm_output(p))


@stage
def _lstm_before_projection(p: Panel) -> None:
    p.write(p.step.records, p.layout.aux, _lstm_output(p))


@stage
def _projection(p: Panel) -> None:
    raw = activate(p.layout.proj_activation, p.read(p.step.records, p.layout.projected))
    p.write(p.step.records, p.layout.projected, raw)
    _set_h(p, clip(raw, p.layout.proj_clip))


def _update(p: Panel, z: Vector, n: Vector) -> None:
    n, h = activate(p.layout.candidate_activation, n), p.read(p.step.old)
    keeps = p.layout.update_keeps_state
    _keep(p, {1: z, 2: n})
    _set_h(p, fma(z, where(keeps, h, n), (1 - z) * where(keeps, n, h)))


@stage
def _gru(p: Panel) -> None:
    r, z, n, from_h = p.gates(p.step.records, 0, 1, 2, 3)
    r, z = activate_both(p.layout.gate_activation, r, z)
    _keep(p, {0: r})
    _update(p, z, fma(r, from_h, n))


@stage
def _gru_reset(p: Panel) -> None:
    r = activate(p.layout.gate_activation, p.read(p.step.records))
    _keep(p, {0: r})
    p.write(p.step.records, p.layout.aux, r * p.read(p.step.old))


@stage
def _gru_update(p: Panel) -> None:
    z, n = p.gates(p.step.records, 1, 2)
    _update(p, activate(p.layout.gate_activation, z), n)


STAGES = {
    PLAIN: (_plain, None),
    LSTM: (_lstm, None),
    LSTM_PROJECTED: (_lstm_before_projection, _projection),
    GRU_RESET_AFTER: (None, _gru),
    GRU_RESET_BEFORE: (_gru_reset, _gru_update),
}
