"""The flow through each move and each edge, summed over a batch: the parameters' gradients."""

from typing import Any, NamedTuple

import numpy as np

from nopad.cpu.gemm import PANEL_VECTORS, Rows, leading, multiply, whole_panels
from nopad.cpu.jit import inline, routine
from nopad.cpu.runtime import memory
from nopad.cpu.runtime.call import Call, allocate, allocate_zeros
from nopad.cpu.runtime.scheduler import Task, poll, run, span, team_for
from nopad.cpu.simd import flat, fma, load, store
from nopad.ops.crf.cpu.chain import LANES, round_rows
from nopad.ops.crf.cpu.flow import through_move
from nopad.ops.crf.cpu.lattice import Lattice
from nopad.ops.crf.cpu.sweep import Sweep
from nopad.tensors.arrays import HostArray

Gradients = tuple[HostArray, HostArray, HostArray, HostArray]  # emissions, transitions, start, end

_ROWS_PER_PASS = 120  # no power of two, or the panels would share cache sets
_PANEL = PANEL_VECTORS * LANES


class Moves(NamedTuple):
    lattice: Lattice
    ratios: HostArray  # of its `Flow`
    factors: HostArray  # unless it is empty, a move counts by its source's entry here


def empty_gradients(rows: int, start: HostArray) -> Gradients:
    size, dtype = len(start), start.dtype
    d_emissions, d_moves = memory.empty((rows, size), dtype), memory.empty((size, size), dtype)
    return d_emissions, d_moves, np.empty(size, dtype), np.empty(size, dtype)


@routine
def round_counts(
    call: Call, offsets: HostArray, amounts: HostArray, counts: HostArray, out: Gradients
) -> None:
    """Fill the gradients of the transitions, from `counts`, and of start and end, from a flow."""
    _, d_moves, d_start, d_end = out
    size = len(d_moves)
    round_rows(counts, 0, size, d_moves)
    edges = allocate_zeros(call, (2, len(counts)), counts)
    for sequence in range(len(offsets) - 1):
        first, last = offsets[sequence], offsets[sequence + 1]
        for tag in range(0, size if first < last else 0, LANES):
            store(edges[0], tag, load(edges[0], tag) + load(amounts[first], tag))
            store(edges[1], tag, load(edges[1], tag) + load(amounts[last - 1], tag))
    for tag in range(size):
        d_start[tag], d_end[tag] = edges[0, tag], edges[1, tag]


@routine
def count_moves(call: Call, sweep: Sweep, moves: Moves, counts: HostArray) -> None:
    """Add the flow through each move to `counts`."""
    offsets, lattice = sweep.offsets, moves.lattice
    scaled, in_logs, width = 0, 0, len(counts)
    for sequence in range(len(offsets) - 1):
        steps = max(0, offsets[sequence + 1] - offsets[sequence] - 1)
        if lattice.in_logs[sequence]:
            in_logs += steps
        else:
            scaled += steps
    team = team_for(call, (scaled / 32 + in_logs) * counts.size)
    tasks = min(team.size, width // LANES)  # each one packs all the ratios, so they are few
    most, columns = (width // LANES + tasks - 1) // tasks * LANES, whole_panels(width, counts[0])
    at = allocate(call, (2, most), offsets)
    for source in range(most):
        at[0, source], at[1, source] = source, source * columns
    left = allocate(call, (team.size, _ROWS_PER_PASS, most + 8), counts)
    right = allocate(call, (team.size, _ROWS_PER_PASS * columns), counts)
    sums = allocate(call, (team.size, most, columns), counts)
    run(team, _count, tasks, sweep, moves, counts, scaled, (left, right, sums, at))


@inline
def _count(
    task: Task, sweep: Sweep, moves: Moves, counts: HostArray, waiting: int, scratch: Any
) -> None:
    """Outside log space, the counts are the weights times one product: shares^T by ratios."""
    # A task owns some rows of `counts` and visits every sequence, so each sum has one order.
    left, right, sums = scratch[0][task.worker], scratch[1][task.worker], scratch[2][task.worker]
    (chain, offsets, _, _), (lattice, ratios, factors), at = sweep, moves, scratch[3]
    width, columns, filled = len(counts), sums.shape[1], 0
    low, high = span(task, width // LANES)
    low, high = low * LANES, min(high * LANES, chain.size)
    sums[:] = 0
    for sequence in range(len(offsets) - 1):
        for row in range(offsets[sequence] + 1, offsets[sequence + 1]):
            if lattice.in_logs[sequence]:
                poll(task, (high - low) * width)
                for source in range(low, high):
                    factor = factors[row - 1, source] if len(factors) else 1.0
                    for tag in range(0, width, LANES):
                        amounts = load(ratios[row], tag) * factor
                        moved = through_move(chain, lattice, row, source, tag, amounts)
                        store(counts[source], tag, load(counts[source], tag) + moved)
                continue
            for source in range(low, high, LANES):
                shares = load(lattice.shares[row - 1], source)
                if len(factors):
                    shares *= load(factors[row - 1], source)
                store(left[filled], source - low, shares)
            depth = min(waiting, _ROWS_PER_PASS)
            for tag in range(0, columns, LANES):
                place = (tag & -_PANEL) * depth + filled * _PANEL + tag % _PANEL
                store(right, place, load(ratios[row], min(tag, width - LANES)))
            filled += 1
            if filled == depth:
                poll(task, depth * (high - low) * width // 32)
                out, a = Rows(flat(sums), at[1], 0), Rows(flat(left), at[0], 0)
                multiply(out, out, a, left.shape[1], right, high - low, depth, leading(columns))
                filled, waiting = 0, waiting - depth
    for source in range(low, high):
        for tag in range(0, width, LANES):
            weights, moved = load(chain.weights[source], tag), load(sums[source - low], tag)
            store(counts[source], tag, fma(weights, moved, load(counts[source], tag)))
