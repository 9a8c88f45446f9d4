"""The forward pass, with an online softmax: a program for each tile of queries, head and slab."""

import triton
import triton.language as tl

from nopad.ops.attention.gpu.tiles import (
    Call,
    gains,
    load_slab,
    mix,
    next_attempt,
    read_tile,
    score,
    store_slab,
)


@triton.jit(do_not_specialize=["rows"])
def attend(
    out: tl.tensor,
    norms: tl.tensor,
    tiles: tl.tensor,
    call: Call,
    rows: tl.int64,
    TILE: tl.constexpr,
    SLAB: tl.constexpr,
) -> None:
    """`norms` is `(heads, 2, rows)`: a weight is `exp(score - first) * second`."""
    kind: tl.constexpr = norms.dtype.element_ty
    first, end, first_key, end_key, origin = read_tile(tiles, tl.program_id(0))
    head, column = tl.program_id(1), tl.program_id(2) * SLAB
    queries, k_head = (first, end, head), head // (call.q[1] // call.k[1])
    attempt = tl.zeros((), tl.int32)
    while attempt < 2:
        peak, total = tl.full((TILE,), -float("inf"), kind), tl.zeros((TILE,), kind)
        sums = tl.zeros((TILE, SLAB), kind)
        for key in range(first_key, end_key, TILE):
            keys = (key, end_key, k_head)
            scores, is_seen = score(call, queries, keys, TILE, SLAB)
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
            weights, decay = tl.exp(scores - shift[:, None]), tl.exp(peak - shift)
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
            if call.threshold >= 0:
                weights *= gains(call, queries, key - origin, TILE)
            values = load_slab(call.v, keys, column, TILE, SLAB)
            sums = mix(sums * decay[:, None], weights, is_seen, values, attempt > 0)
        factor = tl.where(total == 0, 0.0, 1 / total)
        means = tl.where(total[:, None] == 0, 0.0, sums * factor[:, None])
        store_slab((out, call.q[1], call.v[2]), queries, column, means)
        if column == 0:
            own = first + tl.arange(0, TILE)
            tl.store(norms + 2 * head * rows + own, tl.where(total == 0, 0.0, peak), own < end)
            tl.store(norms + (2 * head + 1) * rows + own, factor, own < end)
        attempt = next_attempt(attempt, sums)
