"""The parameters of a CRF as kernels read them, and the steps that all recursions share.

Everything is float64, in rows of whole vectors. The padding holds tags that no path can take.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from nopad.cpu.compiler import target
from nopad.cpu.compiler.tracing import Variable, loop, traced
from nopad.cpu.jit import inline, routine
from nopad.cpu.packing import transpose_square
from nopad.cpu.runtime.call import Call, allocate
from nopad.cpu.simd import Vector, load, load_as, max_lanes, maximum, splat, store, where
from nopad.cpu.vecmath import exp_nonpositive
from nopad.tensors.arrays import HostArray

LANES = target.VECTOR_BYTES // 8
TINY = 2.0**-500  # the least weight of what is allowed; a product of two is still a normal number


class Batch(NamedTuple):
    """What every entry takes first."""

    emissions: HostArray
    transitions: HostArray
    start: HostArray
    end: HostArray
    offsets: HostArray


class Chain(NamedTuple):
    size: int  # the number of tags
    moves: HostArray  # (width, width): the transition scores
    weights: HostArray  # exp(moves - shift), so that each column peaks at 1
    shift: HostArray
    start: HostArray
    end: HostArray


@inline
def padded_width(size: int) -> int:
    return (size + LANES - 1) // LANES * LANES


@inline
def make_chain(call: Call, batch: Batch) -> Chain:
    size, width = len(batch.start), padded_width(len(batch.start))
    block = allocate(call, (2 * width + 3, width), np.float64)
    chain = Chain(size, block[3 : 3 + width], block[3 + width :], block[0], block[1], block[2])
    _fill_chain(chain, batch.transitions, batch.start, batch.end)
    return chain


@routine
def _fill_chain(chain: Chain, transitions: HostArray, start: HostArray, end: HostArray) -> None:
    size, moves, weights, shift, first, last = chain
    width = len(moves)
    for tag in range(0, width, LANES):
        store(shift, tag, splat(-math.inf, shift))
        store(first, tag, load_as(first, start, tag, size - tag, -math.inf))
        store(last, tag, load_as(last, end, tag, size - tag, -math.inf))
    for source in range(width):
        count = size if source < size else 0
        for tag in range(0, width, LANES):
            scores = load_as(moves, transitions, source * size + tag, count - tag, -math.inf)
            store(moves[source], tag, scores)
            store(shift, tag, maximum(scores, load(shift, tag)))
    for source in range(width):
        for tag in range(0, width, LANES):
            store(weights[source], tag, weigh(load(moves[source], tag), load(shift, tag)))


@traced
def transposed(call: Call, matrix: HostArray) -> HostArray:
    _transpose(matrix, out := allocate(call, matrix.shape, matrix))
    return out


@routine
def _transpose(matrix: HostArray, out: HostArray) -> None:
    width = len(out)
    for row in range(0, width, LANES):
        for column in range(0, width, LANES):
            transpose_square(matrix, column * width + row, width, out, row * width + column, width)


@traced
def weigh(scores: Vector, peak: Any) -> Vector:
    """`exp(scores - peak)`, but at least TINY unless the score is -inf: 0 means forbidden."""
    return where(scores == -math.inf, 0, maximum(TINY, exp_nonpositive(scores - peak)))


@traced
def add_emissions(chain: Any, emissions: Any, is_last: Any, base: Any, out: Any) -> Any:
    """Set `out` to `base` plus a row's own scores, and return the largest. It may miss a NaN."""
    peak = Variable(splat(-math.inf, out))
    with loop(out.size // LANES) as vector:
        tag = vector * LANES
        scores = load(base, tag) + load_as(out, emissions, tag, chain.size - tag, -math.inf)
        scores = where(is_last, scores + load(chain.end, tag), scores)
        store(out, tag, scores)
        peak.value = maximum(scores, peak.value)
    return max_lanes(peak.value)


@inline
def round_rows(table: HostArray, first: int, last: int, out: HostArray) -> None:
    """Copy some rows to the dtype of `out`, without their padding."""
    size = out.shape[1]
    for row in range(first, last):
        for tag in range(0, size, LANES):
            store(out[row], tag, load(table[row], tag), size - tag)
