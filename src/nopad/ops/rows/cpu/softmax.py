"""Each frame's softmax, kept as two numbers: it is `exp(x - SHIFT) * SCALE`."""

from typing import Any

import numpy as np

from nopad.cpu.compiler import target
from nopad.cpu.compiler.tracing import traced
from nopad.cpu.jit import inline, routine
from nopad.cpu.runtime.call import Call
from nopad.cpu.runtime.scheduler import Task, run, span, task_count, team_for
from nopad.cpu.simd import (
    Vector,
    add_quarters,
    convert,
    lanes,
    load,
    load_four,
    max_lanes,
    maximum,
    prefetch,
    splat,
    store,
    sum_lanes,
)
from nopad.cpu.vecmath import exp_nonpositive
from nopad.tensors.arrays import HostArray

SHIFT, SCALE = 0, 1
MARGIN = 8  # the most float64 lanes of any vector width
_BLOCK_SCORES = 1024


@inline
def frames_per_block(logits: HostArray) -> int:
    """So few that their scores stay in the first cache."""
    return max(1, _BLOCK_SCORES // logits.shape[1])


@inline
def fill_all_norms(call: Call, logits: HostArray, norms: HostArray) -> None:
    team = team_for(call, 0.5 * logits.size + 10 * len(logits))
    run(team, _fill_some_norms, task_count(team, len(logits)), logits, norms)


@inline
def _fill_some_norms(task: Task, logits: HostArray, norms: HostArray) -> None:
    (first, last), block = span(task, len(logits)), frames_per_block(logits)
    for start in range(first, last, block):
        fill_norms(logits[start : min(start + block, last)], norms[start:])


@routine
def fill_norms(block: HostArray, norms: HostArray) -> None:
    """NaN or +inf makes SCALE NaN, and a frame of only -inf stays so."""
    classes, width = block.shape[1], lanes(block)
    in_fours = classes & -4 * width
    # Two loops, since one would stall on each short row's maximum before its exponentials.
    for frame in range(len(block)):
        top = largest(block[frame])
        norms[frame, SHIFT] = 0 if top == -np.inf else top
    for frame in range(len(block)):
        row, shift = block[frame], norms[frame, SHIFT]
        # In float32, the small terms beside a confident frame's 1 would be lost.
        sums = convert(splat(0, row), np.float64)
        for at in range(0, in_fours, 4 * width):
            _prefetch_four(row, at + block.size)
            sums += add_quarters(convert(exp_nonpositive(load_four(row, at) - shift), np.float64))
        for at in range(in_fours, classes, width):
            scores = load(row, at, classes - at, -np.inf)
            sums += convert(exp_nonpositive(scores - shift), np.float64)
        total = sum_lanes(sums)
        norms[frame, SCALE] = 1 if total == 0 else 1 / total


@inline
def fill_softmax(row: HostArray, shift: float, factor: float, out: HostArray) -> None:
    """Set `out`, which may be `row`, to `exp(row - shift) * factor`."""
    classes, width = len(row), lanes(row)
    in_fours = classes & -4 * width
    for at in range(0, in_fours, 4 * width):
        store(out, at, exp_nonpositive(load_four(row, at) - shift) * factor)
    for at in range(in_fours, classes, width):
        scores = load(row, at, classes - at, -np.inf)
        store(out, at, exp_nonpositive(scores - shift) * factor, classes - at)


@inline
def largest(row: HostArray) -> float:
    """It may miss a NaN."""
    width, top = lanes(row), splat(-np.inf, row)
    in_fours = len(row) & -4 * width
    for at in range(0, in_fours, 4 * width):
        top = maximum(_largest_of_four(row, at), top)
    for at in range(in_fours, len(row), width):
        top = maximum(load(row, at, len(row) - at, -np.inf), top)
    return max_lanes(top)


@traced
def _largest_of_four(row: Any, at: Any) -> Vector:
    a, b, c, d = (load(row, at + i * row.lanes) for i in range(4))
    return maximum(maximum(a, b), maximum(c, d))


@traced
def _prefetch_four(row: Any, at: Any) -> None:
    for ahead in range(0, 4 * row.lanes, target.CACHE_LINE_BYTES // row.itemsize):
        prefetch(row, at + ahead)


@inline
def padded(size: int) -> int:
    return size + MARGIN - 1 & -MARGIN
