"""The best path. Its sums are those of the CPU back end, in the same order, so ties fall alike."""

import triton
import triton.language as tl

from nopad.ops.crf.gpu.forward import load_moves, load_scores


@triton.jit
def _keep_best(
    best: tl.tensor, chosen: tl.tensor, scores: tl.tensor, first_tag: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Take in the tags from `first_tag` on, which lie along axis 0. The lowest wins a tie."""
    # With no NaN left, the padding can never be chosen.
    scores = tl.where(scores == scores, scores, -float("inf"))
    top, lane = tl.max(scores, 0, return_indices=True, return_indices_tie_break_left=True)
    wins = top > best
    return tl.where(wins, top, best), tl.where(wins, (first_tag + lane).to(tl.int32), chosen)


@triton.jit(do_not_specialize=["size"])
def best_paths(
    emissions: tl.tensor,
    transitions: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    offsets: tl.tensor,
    recent: tl.tensor,
    origins: tl.tensor,
    path: tl.tensor,
    path_scores: tl.tensor,
    size: tl.int64,
    TAGS: tl.constexpr,
) -> None:
    """`recent` has two rows of best scores per sequence, and `origins` the tag before each tag."""
    sequence, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, TAGS)
    first, last = tl.load(offsets + sequence), tl.load(offsets + sequence + 1)
    if first == last:
        tl.store(path_scores + sequence, 0.0)
        return
    recent += sequence * 2 * size
    for row in range(first, last):
        for at in range(0, size, TAGS):
            tags = at + lanes
            own = load_scores(emissions + row * size, tags, size, tl.float64)
            if row == first:
                best = load_scores(start, tags, size, tl.float64)
            else:
                best = tl.full((TAGS,), -float("inf"), tl.float64)
                chosen = tl.zeros((TAGS,), tl.int32)
                for source in range(0, size, TAGS):
                    before = load_scores(
                        recent + (row - 1) % 2 * size, source + lanes, size, tl.float64
                    )
                    moves = load_moves(transitions, source + lanes, tags, size, tl.float64)
                    best, chosen = _keep_best(best, chosen, before[:, None] + moves, source)
                tl.store(origins + row * size + tags, chosen, tags < size)
            tl.store(recent + row % 2 * size + tags, best + own, tags < size)
        tl.debug_barrier()

    score, tag = tl.full((), -float("inf"), tl.float64), tl.zeros((), tl.int32)
    for at in range(0, size, TAGS):
        so_far = load_scores(recent + (last - 1) % 2 * size, at + lanes, size, tl.float64)
        score, tag = _keep_best(
            score, tag, so_far + load_scores(end, at + lanes, size, tl.float64), at
        )
    tl.store(path_scores + sequence, score)
    for done in range(1, last - first):
        tl.store(path + last - done, tag.to(tl.int64))
        tag = tl.load(origins + (last - done) * size + tag)
    tl.store(path + first, tag.to(tl.int64))
