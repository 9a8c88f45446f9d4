"""The forward recursion, which sums over all paths.

It runs on scaled probabilities, so that a step is one matrix-vector product. Those have a limited
range, and a share that is too small to hold may matter later, if its rivals reach a dead end. So:

- What is allowed never weighs less than TINY. Zeros are then exact, and nothing underflows.
- That rounding up adds at most about `tags * TINY / FLOOR` to the mass that arrives at a tag on
  the next step. While every such mass is 0 or above FLOOR, it is lost in float64's own rounding.

A sequence that fails this test starts again in log space, at one `exp` per step and pair of tags.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nopad.cpu.compiler.tracing import traced
from nopad.cpu.jit import inline, routine
from nopad.cpu.runtime.call import Call, allocate, allocate_zeros
from nopad.cpu.runtime.scheduler import poll
from nopad.cpu.simd import any_lane, load, maximum, splat, store, sum_lanes, where
from nopad.cpu.vecmath import exp_nonpositive, log
from nopad.ops.crf.checks import check_paths_exist
from nopad.ops.crf.cpu.chain import LANES, TINY, Batch, Chain, add_emissions, weigh
from nopad.ops.crf.cpu.sweep import Group, advance, members_of, packed, place_of
from nopad.tensors.arrays import HostArray
from nopad.tensors.checks import SWALLOWS

FLOOR = 2.0**-220  # TINY / FLOOR**2 is 2**-60


class Lattice(NamedTuple):
    """What the forward recursion leaves behind: enough to run the chain backwards.

    Given tag j at a row, the tag before it is i with probability
    `shares[row - 1, i] * weights[i, j] / arriving[row, j]`, or in log space
    `exp(shares[row - 1, i] + moves[i, j] - arriving[row, j])`. The last row of a sequence's
    `shares` holds the probabilities of its last tag, in either case.
    """

    shares: HostArray  # (rows, width): each tag's share of the paths so far
    arriving: HostArray  # (rows, width): the mass that reaches each tag, before its emission
    in_logs: HostArray  # (sequences,)


class Forward(NamedTuple):
    """What `sum_paths` works with."""

    panels: HostArray
    emissions: HostArray
    scales: HostArray  # (rows, 2): a row's shares were divided by `exp(scales[0]) * scales[1]`


@traced
def plan_forward(call: Call, chain: Chain, batch: Batch) -> Forward:
    scales = allocate(call, (batch.emissions.shape[0], 2), chain.shift)
    return Forward(packed(call, chain, chain.weights), batch.emissions, scales)


@inline
def plan_lattice(call: Call, chain: Chain, batch: Batch) -> tuple[Forward, Lattice]:
    """For a lattice that need not outlast the call."""
    tables = allocate(call, (2, len(batch.emissions), len(chain.end)), chain.end)
    in_logs = allocate_zeros(call, len(batch.offsets) - 1, np.bool_)
    return plan_forward(call, chain, batch), Lattice(tables[0], tables[1], in_logs)


@routine
def sum_paths(group: Group, forward: Forward, lattice: Lattice, log_z: HostArray) -> None:
    """Fill the lattice, and each sequence's log Z: the log-sum-exp of its paths' scores."""
    chain, offsets, (panels, emissions, scales) = group.chain, group.offsets, forward
    while advance(group, 1, lattice.shares, panels, lattice.in_logs):
        for i in range(members_of(group)):
            sequence, row = place_of(group, i)
            base = chain.start if row == offsets[sequence] else chain.shift
            shares, is_last = lattice.shares[row], row + 1 == offsets[sequence + 1]
            peak = add_emissions(chain, emissions[row], is_last, base, shares)
            total = _to_shares(shares, peak, group.products[i], lattice.arriving[row])
            scales[row, 0], scales[row, 1] = peak, total
            if not total >= FLOOR:
                lattice.in_logs[sequence] = True
    for sequence in range(group.first, group.last):
        first, last = offsets[sequence], offsets[sequence + 1]
        if lattice.in_logs[sequence]:
            _sum_in_logs(group, forward, lattice, first, last)
        logs, product = 0.0, 1.0
        for row in range(first, last):
            logs, product = logs + scales[row, 0], product * scales[row, 1]
            if row + 1 == last or not TINY < product < 1 / TINY:
                logs, product = logs + math.log(product), 1.0
        log_z[sequence] = logs


@inline
def _to_shares(scores: HostArray, peak: float, masses: HostArray, arriving: HostArray) -> float:
    """Turn a row's scores into its shares. Return their divisor, or 0 if a mass is too small."""
    totals = splat(0, scores)
    for tag in range(0, len(scores), LANES):
        mass = load(masses, tag)
        if any_lane((mass > 0) & (mass < FLOOR)):
            return 0.0
        store(arriving, tag, mass)
        share = mass * weigh(load(scores, tag), peak)
        store(scores, tag, share)
        totals += share
    total = sum_lanes(totals)
    for tag in range(0, len(scores), LANES):
        share = load(scores, tag)
        store(scores, tag, where(share > 0, maximum(TINY, share * (1 / total)), 0.0))
    return total


@inline
def _sum_in_logs(group: Group, forward: Forward, lattice: Lattice, first: int, last: int) -> None:
    chain = group.chain
    for row in range(first, last):
        poll(group.task, chain.moves.size)
        shares, base = lattice.shares[row], chain.start
        if row > first:
            base = lattice.arriving[row]
            _spread_logs(chain, lattice.shares[row - 1], base)
        peak = add_emissions(chain, forward.emissions[row], row + 1 == last, base, shares)
        peak = peak if peak > -math.inf else 0.0  # taking it out keeps a long sequence precise
        forward.scales[row, 0], forward.scales[row, 1] = peak, 1
        for tag in range(0, len(shares), LANES):
            store(shares, tag, load(shares, tag) - peak)
    shares, total = lattice.shares[last - 1], 0.0
    for tag in range(len(shares)):
        shares[tag] = math.exp(shares[tag])
        total += shares[tag]
    for tag in range(len(shares)):
        shares[tag] /= total
    forward.scales[last - 1, 1] = total


@inline
def _spread_logs(chain: Chain, vector: HostArray, out: HostArray) -> None:
    """`out[j] = log(sum(exp(vector[i] + moves[i, j])))`."""
    for tag in range(0, len(out), LANES):
        peak, total = splat(-math.inf, out), splat(0, out)
        for source in range(chain.size):
            peak = maximum(vector[source] + load(chain.moves[source], tag), peak)
        peak = where(peak > -math.inf, peak, 0.0)
        for source in range(chain.size):
            total += exp_nonpositive(vector[source] + load(chain.moves[source], tag) - peak)
        store(out, tag, peak + log(total))


def run_checked(op: str, entry: Callable[..., bool], batch: Batch, *args: Any) -> None:
    """Run an entry that gives each sequence a score, and returns `any_forbidden` of those."""
    if entry(batch, scores := np.empty(len(batch.offsets) - 1), *args):
        check_paths_exist(op, scores, batch.emissions, batch.offsets, *batch[1:4])


@inline
def any_forbidden(scores: HostArray) -> bool:
    found = False
    for sequence in range(len(scores)):
        found |= scores[sequence] < -SWALLOWS
    return found
