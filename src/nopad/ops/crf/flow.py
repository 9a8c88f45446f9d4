"""Recursions over a finished lattice, which give the marginals and every gradient.

A lattice tells how likely each tag is, given the tag after it. So probability placed on a
sequence's last row can flow back along the chain, and leaves the marginals behind. No amount grows
on the way, so these recursions need no scaling, and no test of range of their own.
"""

from typing import Any

import numpy as np

from nopad.cpu import memory
from nopad.cpu.jit import inline
from nopad.cpu.launch import Task, kernel, sequence_span, span
from nopad.cpu.simd import Vector, fma, lanes, load, splat, store, where
from nopad.cpu.threads import Team
from nopad.cpu.tracing import Variable, loop, traced
from nopad.cpu.vecmath import exp_nonpositive
from nopad.ops.crf.chain import LINE, SUMS_IN_FLIGHT, Chain, spread, step_nanoseconds
from nopad.ops.crf.lattice import Lattice
from nopad.ops.crf.sweep import Sweep, Window, rows_in
from nopad.tensors.arrays import HostArray

_ROWS_PER_PASS = 64  # their ratios stay in the cache while every tile of counts passes over them


def flow_back(
    chain: Chain, lattice: Lattice, offsets: HostArray, amounts: HostArray, flow: HostArray
) -> HostArray:
    """Add `amounts[sequence]` times the marginals to `flow`, whose own contents flow back too.

    Returns the ratios that `count_moves` needs: the flow over the arriving mass, or in log space
    the flow itself. A sequence's first row has none.
    """
    ratios = memory.empty(flow.shape, np.float64)
    sweep = Sweep(offsets, _row_nanoseconds(chain, lattice))
    scratch = memory.empty((sweep.workers, flow.shape[1] + LINE), np.float64)
    sweep.run(_flow_back, chain.reversed(), lattice, offsets, amounts, flow, ratios, scratch)
    return ratios


def count_moves(
    chain: Chain,
    lattice: Lattice,
    offsets: HostArray,
    ratios: HostArray,
    factors: HostArray | None,
    counts: HostArray,
) -> None:
    """Add the flow through each move to `counts`, times its source's entry in `factors`, if any."""
    team = Team(len(ratios) * _row_nanoseconds(chain, lattice) / 2)
    tasks = team.task_count(len(counts) // LINE)
    team.run(_count_moves, tasks, chain, lattice, offsets, ratios, factors, counts)


def expect_earlier(
    chain: Chain, lattice: Lattice, offsets: HostArray, rewards: HostArray
) -> HostArray:
    """For each row and tag, the expected sum of `rewards` at the earlier tags of a path there."""
    earlier = memory.zeros(rewards.shape, np.float64)
    sweep = Sweep(offsets, _row_nanoseconds(chain, lattice))
    scratch = memory.empty((sweep.workers, rewards.shape[1] + LINE), np.float64)
    sweep.run(_expect_earlier, chain, lattice, offsets, rewards, earlier, scratch)
    return earlier


def _row_nanoseconds(chain: Chain, lattice: Lattice) -> float:
    return step_nanoseconds(chain, in_logs=bool(np.count_nonzero(lattice.in_logs)))


@inline
def _per_mass(amounts: Vector, mass: Vector) -> Vector:
    return where(mass > 0, amounts / mass, 0.0)


@inline
def _through_move(
    chain: Chain, lattice: Lattice, row: int, source: int, tag: int, amounts: Vector
) -> Vector:
    """In log space: how much of `amounts`, at the tags from `tag` on, came from `source`."""
    width = len(chain.start)
    scores = lattice.shares[row - 1, source] + load(chain.moves, source * width + tag)
    parts = exp_nonpositive(scores - load(lattice.arriving, row * width + tag))
    return where((amounts == 0) | (scores == -np.inf), 0.0, parts * amounts)


@kernel
def _flow_back(
    task: Task,
    window: Window,
    reverse: Chain,
    lattice: Lattice,
    offsets: HostArray,
    amounts: HostArray,
    flow: HostArray,
    ratios: HostArray,
    scratch: HostArray,
) -> None:
    width, step = flow.shape[1], lanes(flow)
    pulled = scratch[task.worker, :width]
    first_sequence, last_sequence = sequence_span(task, offsets)
    for sequence in range(first_sequence, last_sequence):
        first, low, high, last = rows_in(window, offsets, sequence)
        if low == first < last and amounts[sequence] != 0:  # with no path, the shares may be NaN
            for at in range((last - 1) * width, last * width, step):
                store(flow, at, fma(amounts[sequence], load(lattice.shares, at), load(flow, at)))
        for mirrored in range(max(low, first + 1), high):
            row = first + last - mirrored
            if lattice.in_logs[sequence]:
                _pull_in_logs(reverse, lattice, row, flow, ratios)
                continue
            for at in range(row * width, (row + 1) * width, step):
                store(ratios, at, _per_mass(load(flow, at), load(lattice.arriving, at)))
            spread(reverse, ratios[row], pulled)
            for tag in range(0, width, step):
                at = (row - 1) * width + tag
                store(flow, at, fma(load(lattice.shares, at), load(pulled, tag), load(flow, at)))


@inline
def _pull_in_logs(
    reverse: Chain, lattice: Lattice, row: int, flow: HostArray, ratios: HostArray
) -> None:
    width = flow.shape[1]
    for source in range(0, width, lanes(flow)):
        store(ratios, row * width + source, load(flow, row * width + source))
        at = (row - 1) * width + source
        shares, total = load(lattice.shares, at), load(flow, at)
        for tag in range(reverse.size):
            if flow[row, tag] != 0:
                scores = shares + load(reverse.moves, tag * width + source)
                parts = exp_nonpositive(scores - lattice.arriving[row, tag])
                total = fma(parts, flow[row, tag], total)
        store(flow, at, total)


@traced
def _times_factor(value: Any, factors: Any, at: Any) -> Any:
    return value if factors is None else value * factors[at]


@traced
def _count_tile(
    chain: Any, shares: Any, ratios: Any, factors: Any, counts: Any, place: Any
) -> None:
    """Add the outer products of some rows' shares and ratios to a square of LINE by LINE moves."""
    row, rows, source, tag, width = place
    columns = range(0, LINE, lanes(counts))
    height = SUMS_IN_FLIGHT // len(columns)
    with loop(LINE // height) as part:
        top = source + part * height
        sums = [[Variable(splat(0, counts)) for _ in columns] for _ in range(height)]
        with loop(rows) as step:
            at = (row + step) * width
            targets = [load(ratios, at + tag + column) for column in columns]
            for r in range(height):
                before = at - width + top + r
                share = _times_factor(shares[before], factors, before)
                for total, target in zip(sums[r], targets, strict=True):
                    total.value = fma(share, target, total.value)
        for r in range(height):
            for total, column in zip(sums[r], columns, strict=True):
                at = (top + r) * width + tag + column
                store(counts, at, fma(load(chain.weights, at), total.value, load(counts, at)))


@kernel
def _count_moves(
    task: Task,
    chain: Chain,
    lattice: Lattice,
    offsets: HostArray,
    ratios: HostArray,
    factors: HostArray | None,
    counts: HostArray,
) -> None:
    # A task owns some rows of `counts` and visits every sequence, so each sum has one order.
    width = len(counts)
    low, high = span(task, width // LINE)
    for sequence in range(len(offsets) - 1):
        first, last = offsets[sequence], offsets[sequence + 1]
        if not lattice.in_logs[sequence]:
            for row in range(first + 1, last, _ROWS_PER_PASS):
                for source in range(low * LINE, high * LINE, LINE):
                    for tag in range(0, width, LINE):
                        place = (row, min(_ROWS_PER_PASS, last - row), source, tag, width)
                        _count_tile(chain, lattice.shares, ratios, factors, counts, place)
            continue
        for row in range(first + 1, last):
            for source in range(low * LINE, min(high * LINE, chain.size)):
                for tag in range(0, width, lanes(counts)):
                    amounts = load(ratios, row * width + tag)
                    amounts = _times_factor(amounts, factors, (row - 1) * width + source)
                    moved = _through_move(chain, lattice, row, source, tag, amounts)
                    store(counts, source * width + tag, load(counts, source * width + tag) + moved)


@kernel
def _expect_earlier(
    task: Task,
    window: Window,
    chain: Chain,
    lattice: Lattice,
    offsets: HostArray,
    rewards: HostArray,
    earlier: HostArray,
    scratch: HostArray,
) -> None:
    width, step = rewards.shape[1], lanes(rewards)
    gained = scratch[task.worker, :width]
    first_sequence, last_sequence = sequence_span(task, offsets)
    for sequence in range(first_sequence, last_sequence):
        in_logs = lattice.in_logs[sequence]
        first, low, high, _ = rows_in(window, offsets, sequence)
        for row in range(max(low, first + 1), high):
            for tag in range(0, width, step):
                at = (row - 1) * width + tag
                so_far = load(earlier, at) + load(rewards, at)
                store(gained, tag, so_far if in_logs else so_far * load(lattice.shares, at))
            if not in_logs:
                spread(chain, gained, earlier[row])
                for at in range(row * width, (row + 1) * width, step):
                    store(earlier, at, _per_mass(load(earlier, at), load(lattice.arriving, at)))
                continue
            for tag in range(0, width, step):
                total = splat(0, earlier)
                for source in range(chain.size):
                    amounts = splat(gained[source], earlier)
                    total += _through_move(chain, lattice, row, source, tag, amounts)
                store(earlier, row * width + tag, total)
