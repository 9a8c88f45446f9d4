"""The kernels that work on all frames at once: the softmax, the occupancy and the gradient.

A frame has two float64 norms, a shift and a log-sum: its log-softmax is `x - shift - log_sum`.
For the gradient, the log-sum is then overwritten with the sequence's loss, if that is not finite.

The occupancy has a slot for each class if there is room. If not, it has one for the blank and then
one for each label, so the slots of a repeated class hold the same number.
"""

import triton
import triton.language as tl

from nopad.gpu import wide


@triton.jit(do_not_specialize=["rows", "classes"])
def fill_norms(
    logits: tl.tensor,
    norms: tl.tensor,
    rows: tl.int64,
    classes: tl.int64,
    PAIRED: tl.constexpr,
    FRAMES: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    frames = tl.program_id(0).to(tl.int64) * FRAMES + tl.arange(0, FRAMES)
    exists, lanes = frames < rows, tl.arange(0, CLASSES)[None, :]
    tile = logits + frames[:, None] * classes + lanes
    tops = tl.full((FRAMES, CLASSES), -float("inf"), logits.dtype.element_ty)
    for at in range(0, classes, CLASSES):
        scores = tl.load(tile + at, exists[:, None] & (at + lanes < classes), -float("inf"))
        tops = tl.maximum(tops, scores)
    top = tl.max(tops, 1)
    shift = tl.where(top == -float("inf"), 0.0, top)
    # In float32, the small terms beside a confident frame's 1 would be lost.
    KIND: tl.constexpr = tl.int64 if PAIRED else tl.float64
    sums = tl.zeros((FRAMES, CLASSES), KIND)
    for at in range(0, classes, CLASSES):
        scores = tl.load(tile + at, exists[:, None] & (at + lanes < classes), -float("inf"))
        sums = wide.add(sums, wide.widen(tl.exp(scores - shift[:, None]), KIND))
    total = wide.sum_along(sums, 1)
    log_sum = tl.where(wide.rounded(total) == 0, 0, wide.log(total))
    tl.store(norms + 2 * frames, shift.to(tl.float64), exists)
    tl.store(norms + 2 * frames + 1, wide.to_float64(log_sum), exists)


@triton.jit
def own_sequence(batch: tl.tuple) -> tuple[tl.tensor, ...]:
    """This program's sequence, its frames' bounds, and its labels with their place and number."""
    offsets, labels, label_offsets = batch
    sequence = tl.program_id(0).to(tl.int64)
    begin, end = tl.load(offsets + sequence), tl.load(offsets + sequence + 1)
    first_label = tl.load(label_offsets + sequence)
    size = tl.load(label_offsets + sequence + 1) - first_label
    return sequence, begin, end, labels + first_label, first_label, size


@triton.jit
def _slots_in_use(size: tl.tensor, slots: tl.tensor, classes: tl.tensor) -> tl.tensor:
    return tl.where(slots >= classes, classes, tl.minimum(size + 1, slots))


@triton.jit
def _classes_of(
    at: tl.tensor,
    labels: tl.tensor,
    size: tl.tensor,
    slots: tl.tensor,
    classes: tl.tensor,
    blank: tl.tensor,
) -> tl.tensor:
    """The class of each slot in `at`, or -1 if it has none."""
    label = tl.load(labels + at - 1, (at > 0) & (at <= size), blank)
    own = tl.where(slots >= classes, at, label)
    return tl.where((at < _slots_in_use(size, slots, classes)) & (own < classes), own, -1)


@triton.jit(do_not_specialize=["classes", "blank", "slots", "trail_size", "segment", "index"])
def fill_occupancy(
    occupancy: tl.tensor,
    norms: tl.tensor,
    batch: tl.tuple,
    trails: tl.tensor,
    trail_offsets: tl.tensor,
    totals: tl.tensor,
    classes: tl.int64,
    blank: tl.int64,
    slots: tl.int64,
    trail_size: tl.int64,
    segment: tl.int64,
    index: tl.int64,
    FRAMES: tl.constexpr,
    LABELS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """For each frame of segment `index`, the share of the paths that is in each slot's class."""
    dtype: tl.constexpr = occupancy.dtype.element_ty
    sequence, begin, end, labels, _, size = own_sequence(batch)
    begin += index * segment
    length = tl.minimum(segment, end - begin)
    trails += tl.load(trail_offsets + sequence)
    total = tl.load(totals + sequence)
    loss = tl.abs(wide.rounded(total).to(dtype))  # it may overflow float32
    finite = loss < float("inf")

    for first in range(tl.program_id(1) * FRAMES, length, tl.num_programs(1) * FRAMES):
        steps = first + tl.arange(0, FRAMES).to(tl.int64)
        frames, exists = begin + steps, steps < length
        if not finite:
            tl.store(norms + 2 * frames + 1, loss.to(tl.float64), exists)
        for first_slot in range(0, slots, SLOTS):
            at = first_slot + tl.arange(0, SLOTS)
            wanted = _classes_of(at, labels, size, slots, classes, blank)
            in_use = finite & (first_slot < _slots_in_use(size, slots, classes))
            in_slots, in_labels = tl.zeros((FRAMES, SLOTS), dtype), tl.zeros((FRAMES,), dtype)
            for first_place in range(0, tl.where(in_use, size, 0), LABELS):
                places = first_place + tl.arange(0, LABELS)
                cells = trails + steps[:, None] * size + places[None, :]
                inside = exists[:, None] & (places < size)[None, :]
                so_far = wide.load(cells, inside, -float("inf"), total.dtype)
                paths = wide.add(so_far, tl.load(cells + trail_size, inside, 0))
                # The bound bites only when the total is too large to be exact.
                shares = tl.exp(
                    tl.minimum(wide.rounded(wide.subtract(paths, total)), 0.0).to(dtype)
                )
                in_labels += tl.sum(shares, 1)
                # A product with zeros and ones adds up each class in a fixed order, unlike atomics.
                own = tl.load(labels + places, places < size, -1)
                matches = (own[:, None] == wanted[None, :]).to(dtype)
                in_slots = tl.dot(
                    shares, matches, in_slots, input_precision="ieee", out_dtype=dtype
                )
            # The blanks hold the rest, which is why they leave no trail.
            in_blanks = tl.maximum(1 - in_labels, 0.0)
            tl.store(
                occupancy + frames[:, None] * slots + at[None, :],
                tl.where((wanted == blank)[None, :], in_blanks[:, None], in_slots),
                exists[:, None] & (at < slots)[None, :],
            )


@triton.jit(do_not_specialize=["classes", "blank", "slots"])
def fill_gradient(
    gradient: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    norms: tl.tensor,
    occupancy: tl.tensor,
    batch: tl.tuple,
    classes: tl.int64,
    blank: tl.int64,
    slots: tl.int64,
    NORMALIZE: tl.constexpr,
    FRAMES: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    """Write the softmax, if any, and then write the slots' classes again, less their occupancy."""
    dtype: tl.constexpr = gradient.dtype.element_ty
    sequence, begin, end, labels, _, size = own_sequence(batch)
    weight, lanes = tl.load(weights + sequence), tl.arange(0, CLASSES)[None, :]

    for first in range(begin + tl.program_id(1) * FRAMES, end, tl.num_programs(1) * FRAMES):
        frames = first + tl.arange(0, FRAMES).to(tl.int64)[:, None]
        exists, row = frames < end, frames * classes
        shift = tl.load(norms + 2 * frames, exists, 0.0).to(dtype)
        log_sum = tl.load(norms + 2 * frames + 1, exists, 0.0)
        finite = log_sum < float("inf")
        # If the loss is not finite, this is 0 or NaN, as the gradient is.
        scale = tl.exp(-log_sum.to(dtype))
        for at in range(0, classes, CLASSES):
            inside = exists & (at + lanes < classes)
            dense = tl.zeros((FRAMES, CLASSES), dtype)
            if NORMALIZE:
                dense = tl.exp(tl.load(logits + row + at + lanes, inside) - shift) * scale * weight
            tl.store(gradient + row + at + lanes, tl.where(finite, dense, scale), inside)
        tl.debug_barrier()
        for at in range(0, _slots_in_use(size, slots, classes), CLASSES):
            own = _classes_of(at + lanes, labels, size, slots, classes, blank)
            inside = exists & finite & (own >= 0)
            scores = tl.load(logits + row + own, inside)
            slope = -tl.load(occupancy + frames * slots + at + lanes, inside)
            if NORMALIZE:
                slope += tl.exp(scores - shift) * scale
            # Rounding can leave a forbidden blank a little occupancy.
            tl.store(gradient + row + own, slope * weight, inside & (scores > -float("inf")))
