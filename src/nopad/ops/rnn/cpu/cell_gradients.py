"""The pointwise work of each cell, backward.

A step is: the first stage, the second product if there is one, the second stage, and the recurrent
product. `step.new` comes in as the gradient of this step's h and c. It leaves as that of the
previous step's, less what the products then add or, outside a GRU, overwrite.
"""

from typing import Any

from nopad.cpu.compiler.tracing import Variable, when
from nopad.cpu.simd import Vector, fma, lanes_below, load_two, where
from nopad.ops.rnn.cpu.layout import GRU_RESET_AFTER, GRU_RESET_BEFORE, LSTM, LSTM_PROJECTED, PLAIN
from nopad.ops.rnn.cpu.pointwise import Panel, activate, clip, stage, through, was_clipped


def _arriving(p: Panel, at: Any, upstream: Any, width: Any) -> Vector:
    """The gradient of h or c: from the next step, and from the results."""
    total = Variable(p.read(p.step.new, at))
    with when(upstream.size > 0):
        total.value += load_two(upstream, *p.within(width))
    return total.value


def _d_h(p: Panel) -> Vector:
    return _arriving(p, 0, p.step.y, p.layout.outputs)


def _set(p: Panel, at: Any, gradient: Vector, width: Any) -> None:
    # An infinite input times a weight of 0 leaves NaN in the padding, which products would spread.
    p.write(p.step.records, at, where(lanes_below(width - p.column, gradient), gradient, 0))


def _set_gates(p: Panel, gradients: dict[int, Vector]) -> None:
    for number, gradient in gradients.items():
        _set(p, number * p.layout.block, gradient, p.layout.hidden)


@stage
def _plain(p: Panel) -> None:
    _set_gates(p, {0: through(p.layout.candidate_activation, p.read(p.step.old), _d_h(p))})


def _lstm_gates(p: Panel, d_output: Vector) -> None:
    layout, gate = p.layout, p.layout.gate_activation
    i, f, g, o = p.gates(p.step.old, 0, 1, 2, 3)
    previous = p.read(p.step.old, layout.saved + layout.out_block)
    raw = fma(f, previous, i * g)  # the same bits as forward, so the tape need not hold them
    c = clip(raw, layout.cell_clip, layout.clip_nan)
    squashed = activate(layout.cell_activation, c)
    d_o = through(gate, o, d_output * squashed)
    d_c = _arriving(p, layout.out_block, p.step.cells, layout.hidden)
    d_c = p.with_peephole(2, d_o, d_c + through(layout.cell_activation, squashed, d_output * o))

    def unless_clipped(gradient: Vector) -> Vector:
        """Applied last, since the gates of a clipped NaN may be NaN themselves."""
        return where(was_clipped(raw, c), 0, gradient)

    d_i = unless_clipped(through(gate, i, d_c * g))
    d_f = unless_clipped(through(gate, f, d_c * previous))
    d_g = unless_clipped(through(layout.candidate_activation, g, d_c * i))
    _set_gates(p, {0: d_i, 1: d_f, 2: d_g, 3: d_o})
    d_previous = p.with_peephole(1, d_f, p.with_peephole(0, d_i, unless_clipped(d_c * f)))
    p.write(p.step.new, layout.out_block, d_previous)
    with when(layout.peepholes):
        terms = unless_clipped(d_i * previous), unless_clipped(d_f * previous), d_o * c
        for number, term in enumerate(terms):
            p.write(p.step.records, layout.saved + number * layout.block, term)


@stage
def _lstm(p: Panel) -> None:
    _lstm_gates(p, _d_h(p))


@stage
def _lstm_before_projection(p: Panel) -> None:
    _lstm_gates(p, p.read(p.step.records, p.layout.aux))


@stage
def _projection(p: Panel) -> None:
    layout, raw = p.layout, p.read(p.step.old, p.layout.projected)
    d_raw = through(layout.proj_activation, raw, _d_h(p))
    stopped = was_clipped(raw, clip(raw, layout.proj_clip))
    _set(p, layout.projected, where(stopped, 0, d_raw), layout.outputs)


def _update(p: Panel) -> Vector:
    """Return the gradient of n, before its activation."""
    (z, n), h, d_h = p.gates(p.step.old, 1, 2), p.read(p.step.old, p.layout.saved), _d_h(p)
    keeps, chosen, other = p.layout.update_keeps_state, d_h * z, d_h * (1 - z)
    d_z = through(p.layout.gate_activation, z, d_h * where(keeps, h - n, n - h))
    d_n = through(p.layout.candidate_activation, n, where(keeps, other, chosen))
    _set_gates(p, {1: d_z, 2: d_n})
    p.write(p.step.new, 0, where(keeps, chosen, other))
    return d_n


@stage
def _gru(p: Panel) -> None:
    d_n, (r, from_h) = _update(p), p.gates(p.step.old, 0, 3)
    _set_gates(p, {0: through(p.layout.gate_activation, r, d_n * from_h), 3: d_n * r})


@stage
def _gru_update(p: Panel) -> None:
    _update(p)


@stage
def _gru_reset(p: Panel) -> None:
    r, d_reset_h = p.read(p.step.old), p.read(p.step.records, p.layout.aux)
    d_r = d_reset_h * p.read(p.step.old, p.layout.saved)
    _set_gates(p, {0: through(p.layout.gate_activation, r, d_r)})
    p.write(p.step.new, 0, fma(d_reset_h, r, p.read(p.step.new)))


STAGES = {
    PLAIN: (None, _plain),
    LSTM: (None, _lstm),
    LSTM_PROJECTED: (_projection, _lstm_before_projection),
    GRU_RESET_AFTER: (_gru, None),
    GRU_RESET_BEFORE: (_gru_update, _gru_reset),
}
