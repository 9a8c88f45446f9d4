"""The kernels that read a finished lattice, and give the marginals and every gradient.

As on the CPU, probability placed on a sequence's last row flows back along the chain, and leaves
the marginals behind. A flow is `(rows, size)` wide numbers, of its lattice's kind.
"""

import triton
import triton.language as tl

from nopad.gpu import wide
from nopad.ops.crf.gpu.forward import carried, load_moves, load_scores, log_total


@triton.jit(do_not_specialize=["size", "width"])
def flow_back(
    flow: tl.tensor,
    shares: tl.tensor,
    arriving: tl.tensor,
    moves_into: tl.tensor,
    end: tl.tensor,
    offsets: tl.tensor,
    amounts: tl.tensor,
    seeds: tl.tensor,
    gold: tl.tensor,
    excess: tl.tensor,
    size: tl.int64,
    width: tl.int64,
    TAGS: tl.constexpr,
) -> None:
    """Set `flow` to `amounts[sequence]` times the marginals, plus any `seeds`, which flow back too.

    With `gold`, also set `excess` to the flow less that of the gold path.
    """
    sequence, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, TAGS)
    first, last = tl.load(offsets + sequence), tl.load(offsets + sequence + 1)
    if first == last:
        return
    KIND: tl.constexpr = flow.dtype.element_ty
    amount = wide.widen(tl.load(amounts + sequence), KIND)
    ending = log_total(shares + (last - 1) * width, end, size, TAGS)
    held = amount
    for done in range(last - first):
        # Each row's flow adds up to `amount`. Restoring what rounding lost keeps it from drifting.
        lost = wide.rounded(wide.subtract(amount, held)) / wide.rounded(amount)
        lost = tl.where(tl.abs(lost) < 1e-6, lost, 0.0)
        row, held = last - 1 - done, tl.zeros((), KIND)
        for at in range(0, size, TAGS):
            tags = at + lanes
            own = load_scores(shares + row * width, tags, size, KIND)
            if done == 0:
                total = carried(wide.add(own, load_scores(end, tags, size, KIND)), ending, amount)
            else:
                total = tl.zeros((TAGS,), KIND)
                for target in range(0, size, TAGS):
                    targets = target + lanes
                    after = tl.load(flow + (row + 1) * size + targets, targets < size, 0)
                    mass = load_scores(arriving + (row + 1) * width, targets, size, KIND)
                    moves = load_moves(moves_into, targets, tags, size, KIND)
                    parts = carried(wide.add(own[None, :], moves), mass[:, None], after[:, None])
                    total = wide.add(total, wide.sum_along(parts, 0))
                total = wide.add(total, wide.widen(wide.rounded(total) * lost, KIND))
            held = wide.add(held, wide.sum_along(total, 0))
            cells = row * size + tags
            if seeds is not None:
                total = wide.add(total, wide.load(seeds + cells, tags < size, 0.0, KIND))
            tl.store(flow + cells, total, tags < size)
            if gold is not None:
                rest = wide.subtract(total, tl.where(tags == tl.load(gold + row), amount, 0))
                tl.store(
                    excess + cells, wide.rounded(rest).to(excess.dtype.element_ty), tags < size
                )
        tl.debug_barrier()


@triton.jit(do_not_specialize=["sequences", "size", "width"])
def count_moves(
    counts: tl.tensor,
    flow: tl.tensor,
    shares: tl.tensor,
    arriving: tl.tensor,
    transitions: tl.tensor,
    offsets: tl.tensor,
    factors: tl.tensor,
    gold: tl.tensor,
    amounts: tl.tensor,
    sequences: tl.int64,
    size: tl.int64,
    width: tl.int64,
    TAGS: tl.constexpr,
) -> None:
    """Set a tile of `counts[group]` to the flow through each move, in that group's sequences.

    The flow is multiplied by its source's entry in any `factors`. With `gold`, each move of that
    path counts `amounts[sequence]` less.
    """
    group = tl.program_id(0).to(tl.int64)
    sources = tl.program_id(1) * TAGS + tl.arange(0, TAGS)
    tags = tl.program_id(2) * TAGS + tl.arange(0, TAGS)
    KIND: tl.constexpr = flow.dtype.element_ty
    moves = load_moves(transitions, sources, tags, size, KIND)
    total = tl.zeros((TAGS, TAGS), KIND)
    for sequence in range(group, sequences, tl.num_programs(0)):
        for row in range(tl.load(offsets + sequence) + 1, tl.load(offsets + sequence + 1)):
            before = load_scores(shares + (row - 1) * width, sources, size, KIND)
            scores = wide.add(before[:, None], moves)
            mass = load_scores(arriving + row * width, tags, size, KIND)
            after = tl.load(flow + row * size + tags, tags < size, 0)
            moved = tl.where(wide.rounded(scores) == -float("inf"), 0, after[None, :])
            if factors is not None:
                factor = wide.load(factors + (row - 1) * size + sources, sources < size, 0.0, KIND)
                moved = wide.multiply(moved, factor[:, None])
            total = wide.add(total, carried(scores, mass[None, :], moved))
            if gold is not None:
                left, entered = sources == tl.load(gold + row - 1), tags == tl.load(gold + row)
                amount = wide.widen(tl.load(amounts + sequence), KIND)
                total = wide.subtract(total, tl.where(left[:, None] & entered[None, :], amount, 0))
    cells = (group * size + sources[:, None]) * size + tags[None, :]
    inside = (sources < size)[:, None] & (tags < size)[None, :]
    tl.store(counts + cells, wide.to_float64(total), inside)


@triton.jit(do_not_specialize=["groups", "sequences", "size"])
def sum_parameters(
    d_transitions: tl.tensor,
    d_start: tl.tensor,
    d_end: tl.tensor,
    counts: tl.tensor,
    d_emissions: tl.tensor,
    offsets: tl.tensor,
    groups: tl.int64,
    sequences: tl.int64,
    size: tl.int64,
    TAGS: tl.constexpr,
) -> None:
    """The first `size` programs add up a row of the groups' `counts`, and two more the edges."""
    source, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, TAGS)
    tags = tl.program_id(1) * TAGS + lanes
    total, inside = tl.zeros((TAGS, TAGS), tl.float64), (tags < size)[None, :]
    if source < size:
        out = d_transitions + source * size
        for at in range(0, groups, TAGS):
            group = at + lanes[:, None]
            cells = (group * size + source) * size + tags[None, :]
            total += tl.load(counts + cells, (group < groups) & inside, 0.0)
    else:
        out = d_start if source == size else d_end
        for at in range(0, sequences, TAGS):
            sequence = at + lanes[:, None]
            first = tl.load(offsets + sequence, sequence < sequences, 0)
            last = tl.load(offsets + sequence + 1, sequence < sequences, 0)
            cells = tl.where(source == size, first, last - 1) * size + tags[None, :]
            total += tl.load(d_emissions + cells, (last > first) & inside, 0.0).to(tl.float64)
    tl.store(out + tags, tl.sum(total, 0).to(d_start.dtype.element_ty), tags < size)
