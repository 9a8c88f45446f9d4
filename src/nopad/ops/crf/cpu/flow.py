"""Recursions over a finished lattice, which give the marginals and every gradient.

A lattice tells how likely each tag is, given the tag after it. So probability placed on a
sequence's last row can flow back along the chain, and leaves the marginals behind. No amount grows
on the way, so these recursions need no scaling, and no test of range of their own.
"""

import math
from typing import Any, NamedTuple

from nopad.cpu.compiler.tracing import traced
from nopad.cpu.jit import routine
from nopad.cpu.runtime.scheduler import poll
from nopad.cpu.simd import Vector, load, splat, store, sum_lanes, where
from nopad.cpu.vecmath import exp_nonpositive
from nopad.ops.crf.cpu.chain import LANES, Chain
from nopad.ops.crf.cpu.lattice import Lattice
from nopad.ops.crf.cpu.sweep import Group, advance, members_of, place_of
from nopad.tensors.arrays import HostArray


class Flow(NamedTuple):
    amounts: HostArray  # (rows, width): what passes through each tag
    ratios: HostArray  # the amounts over the arriving mass, or in log space the amounts again


@traced
def _per_mass(amounts: Vector, mass: Vector) -> Vector:
    return where(mass > 0, amounts / mass, 0.0)


@traced
def through_move(
    chain: Chain, lattice: Lattice, row: Any, source: Any, tag: Any, amounts: Vector
) -> Vector:
    """In log space: how much of `amounts`, at the tags from `tag` on, came from `source`."""
    scores = lattice.shares[row - 1, source] + load(chain.moves[source], tag)
    arriving = load(lattice.arriving[row], tag)
    parts = exp_nonpositive(scores - arriving)
    return where((amounts == 0) | (arriving == -math.inf), 0.0, parts * amounts)


@routine
def flow_back(
    group: Group, back: HostArray, lattice: Lattice, placed: HostArray, flow: Flow
) -> None:
    """Set the flow to `placed[sequence]` times the marginals.

    `back` is the transposed weights, packed. If `placed` is empty, the amounts that are in the
    flow already flow back instead, and each row keeps its own as well.
    """
    chain, offsets, (amounts, ratios) = group.chain, group.offsets, flow
    width, is_seeded = len(chain.end), len(placed) == 0
    while advance(group, -1, ratios, back, lattice.in_logs):
        for i in range(members_of(group)):
            sequence, row = place_of(group, i)
            factor = 1.0
            if row + 1 == offsets[sequence + 1]:
                factor = 0.0 if is_seeded else placed[sequence]
            for tag in range(0, width, LANES):
                at = row * width + tag
                amount = load(lattice.shares, at) * (load(group.products[i], tag) * factor)
                if is_seeded:
                    amount += load(amounts, at)
                store(amounts, at, amount)
                store(ratios, at, _per_mass(amount, load(lattice.arriving, at)))
    for sequence in range(group.first, group.last):
        if not lattice.in_logs[sequence]:
            continue
        last = offsets[sequence + 1] - 1
        for row in range(last, offsets[sequence] - 1, -1):
            poll(group.task, chain.moves.size)
            for source in range(width):
                total = amounts[row, source] if is_seeded else 0.0
                if row < last:
                    totals = splat(0, ratios)
                    for tag in range(0, width, LANES):
                        later = load(ratios[row + 1], tag)
                        totals += through_move(chain, lattice, row + 1, source, tag, later)
                    total += sum_lanes(totals)
                elif not is_seeded and placed[sequence] != 0:  # with no path, the shares may be NaN
                    total = placed[sequence] * lattice.shares[row, source]
                amounts[row, source] = ratios[row, source] = total


@routine
def expect_earlier(group: Group, panels: HostArray, lattice: Lattice, tables: HostArray) -> None:
    """For each row and tag, find the expected sum of rewards at the earlier tags of a path there.

    `tables` holds the rewards, to which it is added, then the result, then scratch memory.
    """
    chain, offsets, width = group.chain, group.offsets, tables.shape[2]
    rewards, earlier, scratch = tables[0], tables[1], tables[2]
    while advance(group, 1, scratch, panels, lattice.in_logs):
        for i in range(members_of(group)):
            sequence, row = place_of(group, i)
            for tag in range(0, width, LANES):
                at = row * width + tag
                total = _per_mass(load(group.products[i], tag), load(lattice.arriving, at))
                total = where(row > offsets[sequence], total, 0.0)
                store(earlier, at, total)
                store(rewards, at, total + load(rewards, at))
                store(scratch, at, load(rewards, at) * load(lattice.shares, at))
    for sequence in range(group.first, group.last):
        if not lattice.in_logs[sequence]:
            continue
        for row in range(offsets[sequence], offsets[sequence + 1]):
            poll(group.task, chain.moves.size)
            for tag in range(0, width, LANES):
                total = splat(0, earlier)
                for source in range(chain.size if row > offsets[sequence] else 0):
                    gained = splat(rewards[row - 1, source], earlier)
                    total += through_move(chain, lattice, row, source, tag, gained)
                store(earlier[row], tag, total)
                store(rewards[row], tag, total + load(rewards[row], tag))
