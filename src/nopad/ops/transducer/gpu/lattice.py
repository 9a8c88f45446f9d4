"""The sum over each utterance's paths, and each move's share of it, in log space.

A logarithm is a *pair* of floats of the input's dtype: its rounded value, and what the rounding
lost. So float32 keeps its accuracy over any number of frames, with no float64 arithmetic, which
consumer cards run at 1/64 of the speed.

As on the CPU, a strip of prefixes stays in registers while it passes through the frames, with lane
i running i frames behind lane 0. It leaves its outer lane behind at each frame, for the next strip.
`edges` is `(2, 2, all_frames)`: two rows of pairs, which the strips take turns on. `trail` is
`(2, cells)`: the pair that reaches each cell, in the tape's order.
"""

import triton
import triton.language as tl

from nopad.ops.transducer.gpu.cells import BLANK, LABEL, REST, SHIFT


@triton.jit
def _add(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    rounded = a[0] + b[0]
    from_b = rounded - a[0]
    lost = ((a[0] - (rounded - from_b)) + (b[0] - from_b)) + (a[1] + b[1])
    high, finite = rounded + lost, tl.abs(rounded) < float("inf")
    return tl.where(finite, high, rounded), tl.where(finite, lost - (high - rounded), 0.0)


@triton.jit
def _either(mask: tl.tensor, a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return tl.where(mask, a[0], b[0]), tl.where(mask, a[1], b[1])


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    """The quotient makes up for the rounding of `1 + x`."""
    grown = 1 + x
    return tl.where(grown == 1, x, tl.log(grown) * (x / (grown - 1)))


@triton.jit
def _log_sum(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    gap = (a[0] - b[0]) + (a[1] - b[1])  # NaN if both are -inf
    extra = _log1p(tl.where(gap == gap, tl.exp(-tl.abs(gap)), 0.0))
    return _add(_either(gap >= 0, a, b), (extra, tl.zeros_like(extra)))


@triton.jit
def _from_neighbour(
    a: tl.tuple, lanes: tl.tensor, edge: tl.tuple, PREFIXES: tl.constexpr
) -> tl.tuple:
    """Lane i is lane `lanes[i]` of `a`, or `edge` where the strip has no such lane."""
    within = tl.minimum(tl.maximum(lanes, 0), PREFIXES - 1)
    return _either(within == lanes, (tl.gather(a[0], within, 0), tl.gather(a[1], within, 0)), edge)


@triton.jit
def _grid_of(offsets: tl.tuple, utterance: tl.tensor) -> tl.tuple:
    """Its first cell and frame in the batch, and how many frames and prefixes it has."""
    frame_offsets, label_offsets, cell_offsets = offsets
    first_frame, first_cell = tl.load(frame_offsets + utterance), tl.load(cell_offsets + utterance)
    frames = tl.load(frame_offsets + utterance + 1) - first_frame
    prefixes = tl.load(label_offsets + utterance + 1) - tl.load(label_offsets + utterance) + 1
    return first_cell, first_frame, frames, prefixes


@triton.jit
def _locate(
    frame: tl.tensor, prefix: tl.tensor, row: tl.tensor, frames: tl.tensor, prefixes: tl.tensor
) -> tl.tuple:
    """The places of a diagonal's cells, and which of them exist."""
    return row * prefixes + prefix, (frame >= 0) & (frame < frames) & (prefix < prefixes)


@triton.jit
def _read_cells(cell: tl.tensor, exists: tl.tensor, cells: tl.tensor) -> tl.tuple:
    return (
        tl.load(cell + SHIFT * cells, exists, 0.0),
        tl.load(cell + REST * cells, exists, 0.0),
        tl.load(cell + BLANK * cells, exists, -float("inf")),
        tl.load(cell + LABEL * cells, exists, -float("inf")),
    )


@triton.jit
def _moves(numbers: tl.tuple) -> tl.tuple:
    """The log-probabilities of the blank and of the label."""
    shift, rest, blank, label = numbers
    zero = tl.zeros_like(shift)
    norm = _add((-shift, zero), (-_log1p(rest), zero))
    return _add((blank, zero), norm), _add((label, zero), norm)


@triton.jit
def _read_pair(at: tl.tensor, apart: tl.tensor, exists: tl.tensor) -> tl.tuple:
    return tl.load(at, exists, -float("inf")), tl.load(at + apart, exists, 0.0)


@triton.jit
def _write_pair(at: tl.tensor, apart: tl.tensor, a: tl.tuple, exists: tl.tensor) -> None:
    tl.store(at, a[0], exists)
    tl.store(at + apart, a[1], exists)


@triton.jit(do_not_specialize=["cells", "all_frames", "goes_back"])
def advance(
    tape: tl.tensor,
    trail: tl.tensor,
    edges: tl.tensor,
    totals: tl.tensor,
    offsets: tl.tuple,
    cells: tl.int64,
    all_frames: tl.int64,
    goes_back: tl.int32,
    PREFIXES: tl.constexpr,
) -> None:
    """Write an utterance's row of `totals`, its loss as a pair, and if `goes_back` its trail."""
    utterance, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, PREFIXES)
    first_cell, first_frame, frames, prefixes = _grid_of(offsets, utterance)
    tape, trail, edges = tape + first_cell, trail + first_cell, edges + first_frame
    zero = tl.zeros((PREFIXES,), tape.dtype.element_ty)
    rests, staying = zero, (zero, zero)
    for first in range(0, prefixes, PREFIXES):
        prefix, turn, row = first + lanes, first // PREFIXES % 2, first % tl.maximum(frames, 1)
        staying = tl.where(prefix == 0, zero, -float("inf")), zero
        moving = zero - float("inf"), zero
        edge_in, edge_out = edges + 2 * turn * all_frames, edges + 2 * (1 - turn) * all_frames
        place, exists = _locate(-lanes, prefix, row, frames, prefixes)
        ahead = _read_cells(tape + place, exists, cells)
        for step in range(frames + tl.minimum(PREFIXES, prefixes - first) - 1):
            by_blank, by_label = _moves(ahead)
            rests += ahead[1]
            # Reading a step ahead hides the wait for memory behind this step's arithmetic.
            row = tl.where(row + 1 < frames, row + 1, 0)
            next_place, next_exists = _locate(step + 1 - lanes, prefix, row, frames, prefixes)
            ahead = _read_cells(tape + next_place, next_exists, cells)
            edge = _read_pair(edge_in + step, all_frames, (first > 0) & (step < frames))
            reached = _log_sum(staying, _from_neighbour(moving, lanes - 1, edge, PREFIXES))
            staying = _either(exists, _add(reached, by_blank), staying)
            moving = _add(reached, by_label)
            _write_pair(
                edge_out + step - lanes, all_frames, moving, exists & (lanes == PREFIXES - 1)
            )
            _write_pair(trail + place, cells, reached, exists & (prefix < goes_back * prefixes))
            place, exists = next_place, next_exists
        tl.debug_barrier()
    any_nan = tl.sum(rests) * 0  # NaN, or else 0
    loss = any_nan - staying[0], -staying[1]
    _write_pair(totals + 2 * utterance + 0 * lanes, 1, loss, lanes == (prefixes - 1) % PREFIXES)


@triton.jit
def _share(reached: tl.tuple, rest: tl.tuple, loss: tl.tensor) -> tl.tensor:
    """The bound bites only when the loss is too large to be exact."""
    share = tl.exp(tl.minimum(_add(reached, rest)[0], 0.0))
    return tl.where(loss < float("inf"), share, tl.where(loss == loss, 0.0, loss))


@triton.jit(do_not_specialize=["cells", "all_frames"])
def retreat(
    tape: tl.tensor,
    trail: tl.tensor,
    edges: tl.tensor,
    totals: tl.tensor,
    offsets: tl.tuple,
    cells: tl.int64,
    all_frames: tl.int64,
    PREFIXES: tl.constexpr,
) -> None:
    """Replace an utterance's scores on the tape by shares."""
    utterance, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, PREFIXES)
    first_cell, first_frame, frames, prefixes = _grid_of(offsets, utterance)
    tape, trail, edges = tape + first_cell, trail + first_cell, edges + first_frame
    zero, strips = tl.zeros((PREFIXES,), tape.dtype.element_ty), (prefixes - 1) // PREFIXES + 1
    loss = tl.load(totals + 2 * utterance), tl.load(totals + 2 * utterance + 1)
    for done in range(strips):
        first = (strips - 1 - done) * PREFIXES
        prefix, last_step = first + lanes, frames + tl.minimum(PREFIXES, prefixes - first) - 2
        # The probability of the rest of the path, over the total.
        rest = _either(prefix == prefixes - 1, loss, (zero - float("inf"), zero))
        edge_in = edges + 2 * (done % 2) * all_frames
        edge_out = edges + 2 * (1 - done % 2) * all_frames
        row = (first + last_step) % tl.maximum(frames, 1)
        place, exists = _locate(last_step - lanes, prefix, row, frames, prefixes)
        ahead = _read_cells(tape + place, exists, cells)
        reached = _read_pair(trail + place, cells, exists)
        for back in range(last_step + 1):
            step, row = last_step - back, tl.where(row > 0, row, frames) - 1
            by_blank, by_label = _moves(ahead)
            next_place, next_exists = _locate(step - 1 - lanes, prefix, row, frames, prefixes)
            ahead = _read_cells(tape + next_place, next_exists, cells)
            next_reached = _read_pair(trail + next_place, cells, next_exists)
            outer = step - (PREFIXES - 1)  # the last lane's frame
            edge = _read_pair(edge_in + outer, all_frames, (done > 0) & (outer >= 0))
            by_blank = _add(by_blank, rest)
            by_label = _add(by_label, _from_neighbour(rest, lanes + 1, edge, PREFIXES))
            rest = _either(exists, _log_sum(by_blank, by_label), rest)
            _write_pair(edge_out + step - lanes, all_frames, rest, exists & (lanes == 0))
            tl.store(tape + BLANK * cells + place, _share(reached, by_blank, loss[0]), exists)
            tl.store(tape + LABEL * cells + place, _share(reached, by_label, loss[0]), exists)
            place, exists, reached = next_place, next_exists, next_reached
        tl.debug_barrier()
