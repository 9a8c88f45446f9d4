"""The pointwise work of each cell in one step, forward.

`from_x` is the input product with the biases, in ragged order, and `from_h` the step's recurrent
product. `h` and `c` are replaced in place. What is not wanted, such as the tape, is None.
H is the hidden size, P the width of h, and TAPE that of a record.
"""

import triton
import triton.language as tl

from nopad.ops.rnn.gpu.pointwise import activate, clip, locate


@triton.jit(do_not_specialize=["first", "count"])
def plain(
    product: tl.tensor,
    from_x: tl.tensor,
    bounds: tl.tensor,
    h: tl.tensor,
    y: tl.tensor,
    tape: tl.tensor,
    places: tl.tensor,
    first: tl.int64,
    count: tl.int64,
    P: tl.constexpr,
    TAPE: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """A plain RNN, which has no `bounds`, or an LSTM's projection, which has no `from_x`."""
    line, place, j, live = locate(places, first, count, P)
    own = line * P + j
    total = tl.load(product + own, live)
    if from_x is not None:
        total += tl.load(from_x + place * P + j, live)
    new = activate(total, ACTIVATION)
    if tape is not None:
        record = tape + (first + line) * TAPE + j
        tl.store(record, tl.load(h + own, live), live)
        tl.store(record + TAPE - P, new, live)
    if bounds is not None:
        new, _ = clip(new, bounds, False)
    tl.store(h + own, new, live)
    tl.store(y + place * P + j, new, live)


@triton.jit(do_not_specialize=["first", "count"])
def lstm(
    from_x: tl.tensor,
    from_h: tl.tensor,
    peepholes: tl.tensor,
    bounds: tl.tensor,
    c: tl.tensor,
    h: tl.tensor,
    y: tl.tensor,
    cells: tl.tensor,
    tape: tl.tensor,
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
    """Before a projection, `y` is None and `h` takes the projection's input."""
    line, place, j, live = locate(places, first, count, H)
    own = line * H + j
    a = from_x + place * (4 * H) + j
    b = from_h + line * (4 * H) + j
    i = tl.load(a, live) + tl.load(b, live)
    f = tl.load(a + H, live) + tl.load(b + H, live)
    g = tl.load(a + 2 * H, live) + tl.load(b + 2 * H, live)
    o = tl.load(a + 3 * H, live) + tl.load(b + 3 * H, live)
    previous = tl.load(c + own, live)
    if peepholes is not None:
        peep = peepholes + line % DIRECTIONS * (3 * H) + j
        i += tl.load(peep, live) * previous
        f += tl.load(peep + H, live) * previous
    i = activate(i, GATE)
    f = activate(f, GATE)
    g = activate(g, CANDIDATE)
    unclipped = f * previous + i * g
    cell, _ = clip(unclipped, bounds, CLIP_NAN)
    if peepholes is not None:
        o += tl.load(peep + 2 * H, live) * cell
    o = activate(o, GATE)
    new = o * activate(cell, CELL)

    if tape is not None:
        record = tape + (first + line) * TAPE + j
        tl.store(record + P, i, live)
        tl.store(record + P + H, f, live)
        tl.store(record + P + 2 * H, g, live)
        tl.store(record + P + 3 * H, o, live)
        tl.store(record + P + 4 * H, previous, live)
        tl.store(record + P + 5 * H, unclipped, live)
        if y is None:
            tl.store(record + P + 6 * H, new, live)
        else:
            tl.store(record, tl.load(h + own, live), live)
    tl.store(c + own, cell, live)
    tl.store(h + own, new, live)
    if y is not None:
        tl.store(y + place * H + j, new, live)
    if cells is not None:
        tl.store(cells + place * H + j, cell, live)


@triton.jit(do_not_specialize=["first", "count"])
def gru_reset(
    from_x: tl.tensor,
    from_h: tl.tensor,
    h: tl.tensor,
    reset_h: tl.tensor,
    tape: tl.tensor,
    places: tl.tensor,
    first: tl.int64,
    count: tl.int64,
    H: tl.constexpr,
    TAPE: tl.constexpr,
    GATE: tl.constexpr,
) -> None:
    """The reset that comes before the candidate's product."""
    line, place, j, live = locate(places, first, count, H)
    r = tl.load(from_x + place * (3 * H) + j, live) + tl.load(from_h + line * (3 * H) + j, live)
    r = activate(r, GATE)
    gated = r * tl.load(h + line * H + j, live)
    tl.store(reset_h + line * H + j, gated, live)
    if tape is not None:
        record = tape + (first + line) * TAPE + j
        tl.store(record + H, r, live)
        tl.store(record + 4 * H, gated, live)


@triton.jit(do_not_specialize=["first", "count"])
def gru(
    from_x: tl.tensor,
    from_h: tl.tensor,
    bias_hn: tl.tensor,
    h: tl.tensor,
    y: tl.tensor,
    tape: tl.tensor,
    places: tl.tensor,
    first: tl.int64,
    count: tl.int64,
    H: tl.constexpr,
    TAPE: tl.constexpr,
    DIRECTIONS: tl.constexpr,
    GATE: tl.constexpr,
    CANDIDATE: tl.constexpr,
    RESET_AFTER: tl.constexpr,
    KEEPS_STATE: tl.constexpr,
) -> None:
    line, place, j, live = locate(places, first, count, H)
    own = line * H + j
    a = from_x + place * (3 * H) + j
    b = from_h + line * (3 * H) + j
    z = activate(tl.load(a + H, live) + tl.load(b + H, live), GATE)
    recurrent = tl.load(b + 2 * H, live)
    if RESET_AFTER:
        if bias_hn is not None:
            recurrent += tl.load(bias_hn + line % DIRECTIONS * H + j, live)
        r = activate(tl.load(a, live) + tl.load(b, live), GATE)
        n = activate(tl.load(a + 2 * H, live) + r * recurrent, CANDIDATE)
    else:
        n = activate(tl.load(a + 2 * H, live) + recurrent, CANDIDATE)
    old = tl.load(h + own, live)
    new = z * old + (1 - z) * n if KEEPS_STATE else z * n + (1 - z) * old

    if tape is not None:
        record = tape + (first + line) * TAPE + j
        tl.store(record, old, live)
        tl.store(record + 2 * H, z, live)
        tl.store(record + 3 * H, n, live)
        if RESET_AFTER:
            tl.store(record + H, r, live)
            tl.store(record + 4 * H, recurrent, live)
    tl.store(h + own, new, live)
    tl.store(y + place * H + j, new, live)
