"""The parameters of a CRF as kernels read them, and the steps that all recursions share.

Everything is float64, in rows of whole cache lines. The padding holds tags that no path can take.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nopad.cpu import memory
from nopad.cpu.jit import inline, serial, subroutine
from nopad.cpu.simd import (
    Vector,
    fma,
    lanes,
    load,
    load_as,
    max_lanes,
    maximum,
    splat,
    store,
    where,
)
from nopad.cpu.tracing import Variable, loop, traced, when
from nopad.cpu.vecmath import exp_nonpositive
from nopad.tensors.arrays import HostArray

LINE = 8  # float64 values in a cache line, and a whole number of vectors at every width
SUMS_IN_FLIGHT = 8  # two arithmetic units with a latency of 4
TINY = 2.0**-500  # the least weight of what is allowed; a product of two is still a normal number


class Chain(NamedTuple):
    size: int  # the number of tags
    moves: HostArray  # (width, width): the transition scores
    weights: HostArray  # exp(moves - shift), so that each column peaks at 1
    shift: HostArray
    start: HostArray
    end: HostArray

    def reversed(self) -> "Chain":
        """The same moves, with a row for each target tag."""
        moves, weights = matrices = memory.empty((2, *self.moves.shape), np.float64)
        matrices[0], matrices[1] = self.moves.T, self.weights.T
        return Chain(self.size, moves, weights, self.shift, self.start, self.end)


def padded_width(size: int) -> int:
    return (size + LINE - 1) // LINE * LINE


def make_chain(transitions: HostArray, start: HostArray, end: HostArray) -> Chain:
    size, width = len(start), padded_width(len(start))
    block = memory.empty((2 * width + 3, width), np.float64)
    chain = Chain(size, block[:width], block[width:-3], block[-3], block[-2], block[-1])
    _fill_chain(chain, transitions, start, end)
    return chain


@serial
def _fill_chain(chain: Chain, transitions: HostArray, start: HostArray, end: HostArray) -> None:
    size, width = chain.size, len(chain.start)
    for tag in range(0, width, lanes(chain.moves)):
        store(chain.start, tag, load_as(np.float64, start, tag, size - tag, -math.inf))
        store(chain.end, tag, load_as(np.float64, end, tag, size - tag, -math.inf))
        peak = splat(-math.inf, np.float64)
        for source in range(width):
            count = size - tag if source < size else 0
            moves = load_as(np.float64, transitions, source * size + tag, count, -math.inf)
            store(chain.moves, source * width + tag, moves)
            peak = maximum(moves, peak)
        store(chain.shift, tag, peak)
        for at in range(tag, width * width, width):
            store(chain.weights, at, weigh(load(chain.moves, at), peak))


@traced
def weigh(scores: Vector, peak: Any) -> Vector:
    """`exp(scores - peak)`, but at least TINY unless the score is -inf: 0 means forbidden."""
    return where(scores == -math.inf, 0, maximum(TINY, exp_nonpositive(scores - peak)))


@inline
def add_emissions(
    chain: Chain, emissions: HostArray, row: int, is_last: bool, base: HostArray, out: HostArray
) -> float:
    """Set `out` to `base` plus a row's own scores, and return the largest. It may miss a NaN."""
    peak = splat(-math.inf, out)
    for tag in range(0, len(out), lanes(out)):
        own = load_as(out, emissions, row * chain.size + tag, chain.size - tag, -math.inf)
        scores = load(base, tag) + own
        if is_last:
            scores += load(chain.end, tag)
        store(out, tag, scores)
        peak = maximum(scores, peak)
    return max_lanes(peak)


def _vector_times_matrix(zero: float, accumulate: Callable[..., Vector]) -> Callable[..., None]:
    """Make the product in one semiring, for a strip of columns whose sums stay in registers."""

    @traced
    def strip(vector: Any, matrix: Any, out: Any, size: Any, width: Any, column: Any) -> None:
        step = lanes(out)
        for span in range(LINE, SUMS_IN_FLIGHT * step + 1, LINE):
            left = width - column
            with when(left >= span if span == SUMS_IN_FLIGHT * step else left == span):
                sums = {at: Variable(splat(zero, out)) for at in range(0, span, step)}
                with loop(size) as row:
                    for at, total in sums.items():
                        entries = load(matrix, row * width + column + at)
                        total.value = accumulate(vector[row], entries, total.value)
                for at, total in sums.items():
                    store(out, column + at, total.value)

    return strip


_sum_product = _vector_times_matrix(0, fma)
_max_plus = _vector_times_matrix(-math.inf, lambda a, b, best: maximum(a + b, best))


@subroutine
def spread(chain: Chain, vector: HostArray, out: HostArray) -> None:
    """`out[j] = sum(vector[i] * weights[i, j])`."""
    for column in range(0, len(out), SUMS_IN_FLIGHT * lanes(out)):
        _sum_product(vector, chain.weights, out, chain.size, len(out), column)


@subroutine
def spread_best(chain: Chain, vector: HostArray, out: HostArray) -> None:
    """`out[j] = max(vector[i] + moves[i, j])`, passing over NaN."""
    for column in range(0, len(out), SUMS_IN_FLIGHT * lanes(out)):
        _max_plus(vector, chain.moves, out, chain.size, len(out), column)


def step_nanoseconds(chain: Chain, *, in_logs: bool = False) -> float:
    """About how long one core takes for one row of a recursion."""
    return 50 + chain.moves.size / (1 if in_logs else 12)
