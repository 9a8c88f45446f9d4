"""Dot products with chosen rows: the gradient of the weights of `row_sums`."""

from typing import Any

from nopad.cpu.jit import inline
from nopad.cpu.runtime.call import Call
from nopad.cpu.runtime.scheduler import Task, run, sequence_span, task_count, team_for
from nopad.cpu.simd import fma, lanes, load, prefetch, splat, sum_lanes
from nopad.ops.rows.cpu.long_loops import poll_at
from nopad.ops.rows.cpu.row_sums import ENTRIES_AHEAD, Terms
from nopad.tensors.arrays import HostArray


@inline
def dot_rows(call: Call, terms: Terms, left: HostArray, source: HostArray) -> None:
    """Set `weights[e]` to `left[s] @ source[rows[e]]`, for each term e of each sum s."""
    team = team_for(call, len(terms.rows) * (4 + 0.25 * left.shape[1]))
    run(team, _dot_some, task_count(team, len(left)), terms, left, source)


@inline
def _dot_some(task: Task, terms: Any, left: HostArray, source: HostArray) -> None:
    offsets, rows, out = terms
    (first, last), width = sequence_span(task, offsets), left.shape[1]
    for number in range(first, last):
        for entry in range(offsets[number], offsets[number + 1]):
            here, total = rows[entry] * width, splat(0, left)
            upcoming = rows[min(entry + ENTRIES_AHEAD, len(rows) - 1)] * width
            for at in range(0, width, lanes(left)):
                prefetch(source, upcoming + at)
                factor = load(left, number * width + at, width - at)
                total = fma(factor, load(source, here + at, width - at), total)
                poll_at(task, (entry * width + at) // lanes(left), 4)
            prefetch(source, upcoming + width - 1)
            out[entry] = sum_lanes(total)
