"""The recursions that run from a sequence's first row to its last, a program for each sequence.

A lattice is two wide tables in log space, whose rows are `width` apart: `shares`, each tag's
score so far less the row's best, and `arriving`, the log-sum-exp of the moves into each tag.
So i comes before j with probability `exp(shares[row - 1, i] + moves[i, j] - arriving[row, j])`.

Any number of tags is served in square tiles. A program's threads hand each row to each other
through memory, so a barrier follows every row that is written and then read.
"""

import triton
import triton.language as tl

from nopad.gpu import wide


@triton.jit
def load_scores(row: tl.tensor, tags: tl.tensor, size: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """A row's scores as wide numbers. Beyond the last tag, they are forbidden."""
    return wide.load(row + tags, tags < size, -float("inf"), KIND)


@triton.jit
def load_moves(
    matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, size: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    inside = (rows < size)[:, None] & (columns < size)[None, :]
    cells = matrix + rows[:, None].to(tl.int64) * size + columns[None, :]
    return wide.load(cells, inside, -float("inf"), KIND)


@triton.jit
def carried(scores: tl.tensor, arriving: tl.tensor, amounts: tl.tensor) -> tl.tensor:
    """The part of `amounts` that goes through moves with these scores."""
    part = wide.multiply(wide.exp(wide.subtract(scores, arriving)), amounts)
    return tl.where(wide.rounded(amounts) == 0, 0, part)


@triton.jit
def _add_logs(top: tl.tensor, total: tl.tensor, scores: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Add `exp(scores)`, summed along axis 0, to `exp(top) * total`. NaN goes into the total."""
    new_top = wide.maximum(top, wide.max_along(scores, 0))
    shift = wide.as_shift(new_top)
    earlier = wide.multiply(total, wide.exp(wide.subtract(top, shift)))
    return new_top, wide.add(earlier, wide.sum_along(wide.exp(wide.subtract(scores, shift)), 0))


@triton.jit
def log_total(shares: tl.tensor, end: tl.tensor, size: tl.tensor, TAGS: tl.constexpr) -> tl.tensor:
    """The log-sum-exp of the ways to end, from the last row of shares."""
    KIND: tl.constexpr = shares.dtype.element_ty
    top, total = wide.full((), -float("inf"), KIND), tl.zeros((), KIND)
    for at in range(0, size, TAGS):
        tags = at + tl.arange(0, TAGS)
        scores = wide.add(load_scores(shares, tags, size, KIND), load_scores(end, tags, size, KIND))
        top, total = _add_logs(top, total, scores)
    return wide.add(top, wide.log(total))


@triton.jit
def _sum_paths(
    emissions: tl.tensor,
    transitions: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    shares: tl.tensor,
    arriving: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    gold: tl.tensor,
    unknown_tag: tl.tensor,
    TAGS: tl.constexpr,
) -> tl.tensor:
    """Fill a sequence's lattice and return its log Z. With `gold`, only paths that fit count."""
    KIND: tl.constexpr = shares.dtype.element_ty
    lanes, log_z = tl.arange(0, TAGS), tl.zeros((), KIND)
    for row in range(first, last):
        peaks = wide.full((TAGS,), -float("inf"), KIND)
        for at in range(0, size, TAGS):
            tags = at + lanes
            if row == first:
                mass = load_scores(start, tags, size, KIND)
            else:
                top, total = wide.full((TAGS,), -float("inf"), KIND), tl.zeros((TAGS,), KIND)
                for source in range(0, size, TAGS):
                    before = load_scores(shares + (row - 1) * width, source + lanes, size, KIND)
                    moves = load_moves(transitions, source + lanes, tags, size, KIND)
                    top, total = _add_logs(top, total, wide.add(before[:, None], moves))
                mass = wide.add(top, wide.log(total))
            tl.store(arriving + row * width + tags, mass, tags < width)
            own = _own_scores(emissions, row, tags, size, gold, unknown_tag, KIND)
            peaks = wide.maximum(peaks, wide.add(mass, own))
        # Taking the peak out keeps the precision of a long sequence.
        peak = wide.as_shift(wide.max_along(peaks, 0))
        log_z = wide.add(log_z, peak)
        tl.debug_barrier()
        for at in range(0, size, TAGS):
            tags = at + lanes
            own = _own_scores(emissions, row, tags, size, gold, unknown_tag, KIND)
            scores = wide.add(load_scores(arriving + row * width, tags, size, KIND), own)
            tl.store(shares + row * width + tags, wide.subtract(scores, peak), tags < width)
        tl.debug_barrier()
    if last > first:
        log_z = wide.add(log_z, log_total(shares + (last - 1) * width, end, size, TAGS))
    return log_z


@triton.jit
def _own_scores(
    emissions: tl.tensor,
    row: tl.tensor,
    tags: tl.tensor,
    size: tl.tensor,
    gold: tl.tensor,
    unknown_tag: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tensor:
    scores = load_scores(emissions + row * size, tags, size, KIND)
    if gold is not None:
        tag, forbidden = tl.load(gold + row), wide.full((), -float("inf"), KIND)
        scores = tl.where(tag == unknown_tag, scores, tl.where(tags == tag, scores, forbidden))
    return scores


@triton.jit
def _score_path(
    emissions: tl.tensor,
    transitions: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    path: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    size: tl.tensor,
    ROWS: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tensor:
    scores = tl.zeros((ROWS,), KIND)
    for at in range(first, last, ROWS):
        rows = at + tl.arange(0, ROWS).to(tl.int64)
        exists, follows = rows < last, (rows < last) & (rows > first)
        tags, before = tl.load(path + rows, exists, 0), tl.load(path + rows - 1, follows, 0)
        scores = wide.add(scores, wide.load(start + tags, rows == first, 0.0, KIND))
        scores = wide.add(scores, wide.load(transitions + before * size + tags, follows, 0.0, KIND))
        scores = wide.add(scores, wide.load(emissions + rows * size + tags, exists, 0.0, KIND))
        scores = wide.add(scores, wide.load(end + tags, rows == last - 1, 0.0, KIND))
    return wide.sum_along(scores, 0)


@triton.jit(do_not_specialize=["rows", "size", "width", "unknown_tag"])
def fill_lattices(
    emissions: tl.tensor,
    transitions: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    offsets: tl.tensor,
    tables: tl.tensor,
    totals: tl.tensor,
    losses: tl.tensor,
    gold: tl.tensor,
    rows: tl.int64,
    size: tl.int64,
    width: tl.int64,
    unknown_tag: tl.int64,
    PARTIAL: tl.constexpr,
    TAGS: tl.constexpr,
) -> None:
    """PARTIAL tags get a second lattice. `totals` gets the last one's log Z, and `gold` a loss."""
    sequence, table = tl.program_id(0).to(tl.int64), rows * width
    first, last = tl.load(offsets + sequence), tl.load(offsets + sequence + 1)
    scores, extent = (emissions, transitions, start, end), (first, last, size)
    log_z = _sum_paths(*scores, tables, tables + table, *extent, width, None, unknown_tag, TAGS)
    total = wide.rounded(log_z)
    if gold is not None:
        if PARTIAL:
            shares = tables + 2 * table
            second = shares, shares + table
            fit = _sum_paths(*scores, *second, *extent, width, gold, unknown_tag, TAGS)
            total = wide.rounded(fit)
        else:
            fit = _score_path(*scores, gold, *extent, 128, tables.dtype.element_ty)
        loss = wide.rounded(wide.subtract(log_z, fit))
        loss = tl.where(wide.rounded(log_z) == -float("inf"), float("inf"), loss)
        loss = tl.where(loss < 0, 0.0, loss)  # rounding may take a certain path below 0
        tl.store(losses + sequence, loss.to(losses.dtype.element_ty))
    tl.store(totals + sequence, total.to(totals.dtype.element_ty))


@triton.jit(do_not_specialize=["size", "width"])
def expect_earlier(
    earlier: tl.tensor,
    rewards: tl.tensor,
    shares: tl.tensor,
    arriving: tl.tensor,
    transitions: tl.tensor,
    offsets: tl.tensor,
    size: tl.int64,
    width: tl.int64,
    TAGS: tl.constexpr,
) -> None:
    """For each row but the first, and each tag, the expected sum of a path's earlier `rewards`.

    It takes only float64.
    """
    sequence, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, TAGS)
    for row in range(tl.load(offsets + sequence) + 1, tl.load(offsets + sequence + 1)):
        for at in range(0, size, TAGS):
            tags, total = at + lanes, tl.zeros((TAGS,), tl.float64)
            mass = load_scores(arriving + row * width, tags, size, tl.float64)
            for source in range(0, size, TAGS):
                sources = source + lanes
                cells, inside = (row - 1) * size + sources, sources < size
                gained = tl.load(earlier + cells, inside, 0.0) + tl.load(
                    rewards + cells, inside, 0.0
                )
                before = load_scores(shares + (row - 1) * width, sources, size, tl.float64)
                scores = before[:, None] + load_moves(transitions, sources, tags, size, tl.float64)
                amounts = tl.where(scores == -float("inf"), 0.0, gained[:, None])
                total += tl.sum(carried(scores, mass[None, :], amounts), 0)
            tl.store(earlier + row * size + tags, total, tags < size)
        tl.debug_barrier()
