"""The bias by relative position. It is the same along each diagonal of a block of scores.

A block's *strip* has a number per diagonal, starting from that of its last key and first query. So
the lanes of any key's row meet neighbouring numbers of the strip.
"""

from nopad.cpu.jit import inline, subroutine
from nopad.cpu.packing import clear
from nopad.cpu.simd import lanes, load, store
from nopad.ops.attention.cpu.blocks import KEYS, SCORE_ROW, STRIP, TILE, Block, Problem, whole
from nopad.tensors.arrays import HostArray


@inline
def _column(problem: Problem, block: Block, diagonal: int) -> int:
    reach, ahead = problem.bias.shape[1] >> 1, block.key + block.keys - 1 - block.query - diagonal
    return reach + min(max(ahead, -reach), reach)


@inline
def columns_of(problem: Problem, sequence: int) -> tuple[int, int]:
    """The range of the columns that a sequence reaches."""
    pairs = whole(problem, sequence)
    if not (len(problem.bias) and pairs.queries and pairs.keys):
        return 0, 0
    return _column(problem, pairs, pairs.keys + pairs.queries - 2), _column(problem, pairs, 0) + 1


@inline
def add_bias(problem: Problem, block: Block, head: int, scores: HostArray) -> None:
    if not len(problem.bias):
        return
    strip = scores[STRIP:]
    for diagonal in range(block.keys + block.queries - 1):
        strip[diagonal] = problem.bias[head, _column(problem, block, diagonal)]
    for j in range(block.keys):
        for i in range(0, block.queries, lanes(scores)):
            at = j * SCORE_ROW + i
            store(scores, at, load(scores, at) + load(strip, block.keys - 1 - j + i))


@subroutine
def add_diagonals(
    problem: Problem, block: Block, d_scores: HostArray, sums: HostArray, start: int
) -> None:
    """Add the gradient of each score to `sums[start + column]`."""
    strip = d_scores[STRIP:]
    clear(strip, 0, KEYS + TILE)
    for j in range(block.keys):
        for i in range(0, block.queries, lanes(strip)):
            at = block.keys - 1 - j + i
            slopes = load(d_scores, j * SCORE_ROW + i, block.queries - i)
            store(strip, at, load(strip, at) + slopes)
    for diagonal in range(block.keys + block.queries - 1):
        sums[start + _column(problem, block, diagonal)] += strip[diagonal]
