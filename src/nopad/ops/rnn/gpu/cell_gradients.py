"""The pointwise work of each cell in one step, backward. The names are those of `cells`.

`d_h` and `d_c` come in as the gradients of this step's state, and `d_y` and `d_cells` may be None.
`d_from_h`, in the order of the records, takes the gradient of the recurrent product.
"""

import triton
import triton.language as tl

from nopad.ops.rnn.gpu.pointwise import activate, clip, locate, through


@triton.jit
def _arriving(
    d_state: tl.tensor, own: tl.tensor, d_output: tl.tensor, at: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """A state's gradient from the later steps, plus that from this step's output."""
    total = tl.load(d_state + own, live)
    if d_output is not None:
        total += tl.load(d_output + at, live)
    return total


@triton.jit(do_not_specialize=["first", "count"])
def plain_gradient(
    tape: tl.tensor,
    bounds: tl.tensor,
    d_y: tl.tensor,
    d_h: tl.tensor,
    d_product: tl.tensor,
    places: tl.tensor,
    first: tl.int64,
    count: tl.int64,
    P: tl.constexpr,
    TAPE: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    line, place, j, live = locate(places, first, count, P)
    unclipped = tl.load(tape + (first + line) * TAPE + TAPE - P + j, live)
    d_total = through(unclipped, _arriving(d_h, line * P + j, d_y, place * P + j, live), ACTIVATION)
    if bounds is not None:
        _, stopped = clip(unclipped, bounds, False)
        d_total = tl.where(stopped, 0, d_total)
    tl.store(d_product + (first + line) * P + j, d_total, live)


@triton.jit(do_not_specialize=["first", "count"])
def lstm_gradient(
    tape: tl.tensor,
    peepholes: tl.tensor,
    bounds: tl.tensor,
    d_y: tl.tensor,
    d_cells: tl.tensor,
    d_h: tl.tensor,
    d_c: tl.tensor,
    d_from_h: tl.tensor,
    d_peepholes: tl.tensor,
    places: tl.tensor,
    first: tl.int64,
    count: tl.int64,
    H: tl.constexpr,
    P: tl.constexpr,
    TAPE: tl.constexpr,
    DIRECTIONS: tl.constexpr,
    GATE: tl.constexpr,
    CANDIDATE: tl.constexpr,
    CELL: tl.constexpr,
    CLIP_NAN: tl.constexpr,
) -> None:
    """`d_c` leaves as the previous step's. `d_peepholes` takes a term for each record."""
    line, place, j, live = locate(places, first, count, H)
    own = line * H + j
    blocks = tape + (first + line) * TAPE + P + j
    i = tl.load(blocks, live)
    f = tl.load(blocks + H, live)
    g = tl.load(blocks + 2 * H, live)
    o = tl.load(blocks + 3 * H, live)
    previous = tl.load(blocks + 4 * H, live)
    cell, stopped = clip(tl.load(blocks + 5 * H, live), bounds, CLIP_NAN)
    squashed = activate(cell, CELL)

    d_new = _arriving(d_h, own, d_y, place * H + j, live)
    d_o = through(o, d_new * squashed, GATE)
    d_cell = _arriving(d_c, own, d_cells, place * H + j, live) + through(squashed, d_new * o, CELL)
    if peepholes is not None:
        peep = peepholes + line % DIRECTIONS * (3 * H) + j
        d_cell += d_o * tl.load(peep + 2 * H, live)
    # Zeroed last, since the gates of a clipped NaN may be NaN themselves.
    d_i = tl.where(stopped, 0, through(i, d_cell * g, GATE))
    d_f = tl.where(stopped, 0, through(f, d_cell * previous, GATE))
    d_g = tl.where(stopped, 0, through(g, d_cell * i, CANDIDATE))
    d_previous = tl.where(stopped, 0, d_cell * f)
    if peepholes is not None:
        d_previous += d_i * tl.load(peep, live) + d_f * tl.load(peep + H, live)
        terms = d_peepholes + (first + line) * (3 * H) + j
        tl.store(terms, tl.where(stopped, 0, d_i * previous), live)
        tl.store(terms + H, tl.where(stopped, 0, d_f * previous), live)
        tl.store(terms + 2 * H, d_o * cell, live)

    out = d_from_h + (first + line) * (4 * H) + j
    tl.store(out, d_i, live)
    tl.store(out + H, d_f, live)
    tl.store(out + 2 * H, d_g, live)
    tl.store(out + 3 * H, d_o, live)
    tl.store(d_c + own, d_previous, live)


@triton.jit(do_not_specialize=["first", "count"])
def gru_gradient(
    tape: tl.tensor,
    d_y: tl.tensor,
    d_h: tl.tensor,
    d_from_h: tl.tensor,
    d_candidate: tl.tensor,
    places: tl.tensor,
    first: tl.int64,
    count: tl.int64,
    H: tl.constexpr,
    TAPE: tl.constexpr,
    GATE: tl.constexpr,
    CANDIDATE: tl.constexpr,
    KEEPS_STATE: tl.constexpr,
) -> None:
    """`d_h` leaves as the part of the previous step's that passes through no product.

    If the reset comes after, n has a different gradient in the input product, for `d_candidate`.
    Otherwise that is None, and r is left to `gru_reset_gradient`.
    """
    line, place, j, live = locate(places, first, count, H)
    own = line * H + j
    record = tape + (first + line) * TAPE + j
    old = tl.load(record, live)
    z = tl.load(record + 2 * H, live)
    n = tl.load(record + 3 * H, live)
    d_new = _arriving(d_h, own, d_y, place * H + j, live)
    if KEEPS_STATE:
        d_z, d_old, d_n = d_new * (old - n), d_new * z, d_new * (1 - z)
    else:
        d_z, d_old, d_n = d_new * (n - old), d_new * (1 - z), d_new * z
    d_n = through(n, d_n, CANDIDATE)

    out = d_from_h + (first + line) * (3 * H) + j
    if d_candidate is not None:
        r = tl.load(record + H, live)
        tl.store(out, through(r, d_n * tl.load(record + 4 * H, live), GATE), live)
        tl.store(d_candidate + (first + line) * H + j, d_n, live)
        d_n *= r
    tl.store(out + H, through(z, d_z, GATE), live)
    tl.store(out + 2 * H, d_n, live)
    tl.store(d_h + own, d_old, live)


@triton.jit(do_not_specialize=["first", "count"])
def gru_reset_gradient(
    tape: tl.tensor,
    d_reset_h: tl.tensor,
    d_h: tl.tensor,
    d_from_h: tl.tensor,
    places: tl.tensor,
    first: tl.int64,
    count: tl.int64,
    H: tl.constexpr,
    TAPE: tl.constexpr,
    GATE: tl.constexpr,
) -> None:
    line, _, j, live = locate(places, first, count, H)
    own = line * H + j
    record = tape + (first + line) * TAPE + j
    r = tl.load(record + H, live)
    d_gated = tl.load(d_reset_h + own, live)
    d_r = through(r, d_gated * tl.load(record, live), GATE)
    tl.store(d_from_h + (first + line) * (3 * H) + j, d_r, live)
    tl.store(d_h + own, tl.load(d_h + own, live) + d_gated * r, live)
