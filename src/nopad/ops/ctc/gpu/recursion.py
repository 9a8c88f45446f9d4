"""The forward and backward recursions, in log space and in wide numbers.

As on the CPU, L labels make L + 1 pairs of states: label i, and the blank before it. The backward
recursion is the forward one on reversed frames and labels, so one kernel runs both, side by side.

A block of pairs stays in registers while it passes through the frames. It leaves its last label
behind at each frame, which is all that the next block needs of it.
"""

import triton
import triton.language as tl

from nopad.gpu import wide
from nopad.ops.ctc.gpu.frames import own_sequence


@triton.jit
def _read_frame(
    logits: tl.tensor,
    norms: tl.tensor,
    frame: tl.tensor,
    exists: tl.tensor,
    classes: tl.tensor,
    blank: tl.tensor,
    own: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """The scores of the blank and of the classes `own`, where -1 is none, then the two norms."""
    row = logits + frame * classes
    return (
        tl.load(row + blank, exists, 0.0),
        tl.load(row + own, tl.where(exists, own, -1) >= 0, -float("inf")),
        tl.load(norms + 2 * frame, exists, 0.0),
        tl.load(norms + 2 * frame + 1, exists, 0.0),
    )


@triton.jit
def _emission(
    score: tl.tensor, shift: tl.tensor, log_sum: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    emission = wide.subtract(wide.widen(score, KIND), wide.widen(shift, KIND))
    emission = wide.subtract(emission, wide.widen(log_sum, KIND))
    is_endless = wide.rounded(emission) == float("inf")
    return tl.where(is_endless, wide.full((), float("nan"), KIND), emission)


@triton.jit(
    do_not_specialize=[
        "rows",
        "classes",
        "blank",
        "all_pairs",
        "trail_size",
        "segment",
        "index",
        "zero_infinity",
    ]
)
def sweep(
    logits: tl.tensor,
    norms: tl.tensor,
    batch: tl.tuple,
    states: tl.tensor,
    edges: tl.tensor,
    trails: tl.tensor,
    trail_offsets: tl.tensor,
    totals: tl.tensor,
    losses: tl.tensor,
    rows: tl.int64,
    classes: tl.int64,
    blank: tl.int64,
    all_pairs: tl.int64,
    trail_size: tl.int64,
    segment: tl.int64,
    index: tl.int64,
    zero_infinity: tl.int32,
    PAIRS: tl.constexpr,
) -> None:
    """Move one sequence through segment `index` of its frames, in one direction.

    `states` is `(2 + segments + 1, 2, all_pairs)`: two rows that the backward recursion takes turns
    on, then the forward states before each segment. `edges` is `(2, 2, rows)`: for each direction,
    two rows that the blocks take turns on. `trails` is `(2, trail_size)`, and gets the labels'
    states at each frame; only the forward ones include that frame's emission.
    """
    KIND: tl.constexpr = states.dtype.element_ty
    sequence, begin, end, labels, first_label, size = own_sequence(batch)
    direction, frames = tl.program_id(1).to(tl.int64), end - begin
    low = index * segment
    if (low >= frames) & (index > 0):
        return
    steps = tl.minimum(segment, frames - low)
    forward, holds_end = direction == 0, low + steps == frames
    resumes = tl.where(forward, index > 0, low + steps < frames)
    stride, first_step = tl.where(forward, 1, -1), tl.where(forward, 0, steps - 1)
    states += first_label + sequence
    source = states + tl.where(forward, 2 + index, index % 2) * 2 * all_pairs
    target = states + tl.where(forward, 3 + index, 1 - index % 2) * 2 * all_pairs
    trail = trails + direction * trail_size + tl.load(trail_offsets + sequence)
    trail_width = tl.where(trail_size > 0, size, 0)
    begin += low

    lanes = tl.arange(0, PAIRS)
    nan_count = tl.zeros((PAIRS,), tl.int32)
    for block in range(size // PAIRS + 1):
        pairs = block * PAIRS + lanes
        places = tl.where(forward, pairs, size - 1 - pairs)
        own = tl.load(labels + places, pairs < size, -1)
        skips = own != tl.load(labels + places - stride, (pairs > 0) & (pairs < size), -1)
        if resumes:
            in_blank = wide.load(source + pairs, pairs <= size, -float("inf"), KIND)
            in_label = wide.load(source + all_pairs + pairs, pairs <= size, -float("inf"), KIND)
        else:
            in_label = wide.full((PAIRS,), -float("inf"), KIND)
            in_blank = tl.where(pairs == 0, 0, in_label)
        edge_in = edges + (2 * direction + block % 2) * rows + begin
        edge_out = edges + (2 * direction + 1 - block % 2) * rows + begin + 0 * lanes
        ahead = _read_frame(logits, norms, begin + first_step, steps > 0, classes, blank, own)
        for done in range(steps):
            step = first_step + done * stride
            blank_score, label_score, shift, log_sum = ahead
            # Reading a frame ahead hides the wait for memory behind this frame's arithmetic.
            more = done + 1 < steps
            ahead = _read_frame(logits, norms, begin + step + stride, more, classes, blank, own)
            edge = wide.load(edge_in + step, block > 0, -float("inf"), KIND)
            tl.store(edge_out + step, in_label, (lanes == PAIRS - 1) & (pairs < size))
            neighbour = tl.where(lanes > 0, tl.gather(in_label, tl.maximum(lanes - 1, 0), 0), edge)

            crossing = wide.add_logs(in_blank, neighbour)
            arriving = wide.add_logs(tl.where(skips, crossing, in_blank), in_label)
            in_blank = wide.add(crossing, _emission(blank_score, shift, log_sum, KIND))
            in_label = wide.add(arriving, _emission(label_score, shift, log_sum, KIND))
            left = tl.where(forward, in_label, arriving)
            tl.store(trail + step * size + places, left, pairs < trail_width)
        tl.store(target + pairs, in_blank, pairs <= size)
        tl.store(target + all_pairs + pairs, in_label, pairs <= size)
        # A state never loses a NaN, though it may be too late to hand it to the last one.
        either = wide.rounded(in_blank) + wide.rounded(in_label)
        nan_count += (either != either).to(tl.int32)
        tl.debug_barrier()

    if forward & holds_end:
        last_label = wide.load(target + all_pairs + size - 1, size > 0, -float("inf"), KIND)
        total = wide.add_logs(tl.load(target + size), last_label)
        total = tl.where(tl.max(nan_count) > 0, wide.full((), float("nan"), KIND), total)
        tl.store(totals + sequence, total)
        loss = (0 - wide.rounded(total)).to(losses.dtype.element_ty)
        tl.store(
            losses + sequence, tl.where((zero_infinity != 0) & (loss == float("inf")), 0, loss)
        )
