"""The CRF loss and its gradients. Shapes and dtypes are checked by now; contents are not."""

import math
from typing import Any

import numpy as np

from nopad.cpu.compiler.tracing import traced
from nopad.cpu.jit import inline
from nopad.cpu.runtime import memory
from nopad.cpu.runtime.call import Call, allocate, allocate_zeros, entry, flush_denormals
from nopad.cpu.runtime.scheduler import Task, run
from nopad.cpu.simd import flat, load, store
from nopad.ops.crf.checks import check_same_lengths, check_tags
from nopad.ops.crf.cpu.chain import LANES, Batch, make_chain, round_rows, transposed
from nopad.ops.crf.cpu.counts import Gradients, Moves, count_moves, empty_gradients, round_counts
from nopad.ops.crf.cpu.flow import Flow, flow_back
from nopad.ops.crf.cpu.lattice import Forward, Lattice, any_forbidden, plan_forward, sum_paths
from nopad.ops.crf.cpu.sweep import Sweep, group_of, packed, plan_sweep
from nopad.tensors.arrays import HostArray
from nopad.tensors.checks import refuse_finite_masks
from nopad.tensors.shape import Shape

Lattices = tuple[HostArray, HostArray]  # of all paths, and of those that fit partial tags, if any
_FINE, _BAD_TAGS, _TINY_TOTAL = range(3)


def loss(
    emissions: HostArray,
    transitions: HostArray,
    start: HostArray,
    end: HostArray,
    shape: Shape,
    tags: HostArray,
    tag_shape: Shape,
    unknown_tag: int | None,
) -> tuple[HostArray, HostArray, HostArray]:
    """Return the losses, and the lattices."""
    (rows, size), count = emissions.shape, 1 if unknown_tag is None else 2
    losses = np.empty(shape.sequences, emissions.dtype)
    tables = memory.empty((count, 2, rows, size + -size % LANES), np.float64)
    lattices = tables, np.zeros((count, shape.sequences), np.bool_)
    batch = Batch(emissions, transitions, start, end, shape.offsets)
    totals, gold = np.zeros((2, shape.sequences)), (tags, tag_shape.offsets, unknown_tag or 0)
    if (outcome := _loss(batch, gold, (lattices, totals, losses))) == _BAD_TAGS:
        check_same_lengths(shape, tag_shape)
        _refuse(tags, shape, size, unknown_tag)
    if outcome == _TINY_TOTAL:
        refuse_finite_masks("crf_loss", totals.min(0))
    return losses, *lattices


@entry
def _loss(call: Call, batch: Batch, gold: Any, results: Any) -> int:
    flush_denormals(call)
    (rows, size), is_partial = batch.emissions.shape, len(results[0][0]) > 1
    tags, tag_offsets, unknown = gold
    if not _are_equal(batch.offsets, tag_offsets) or not _are_tags(tags, size, unknown):
        return _BAD_TAGS
    chain = make_chain(call, batch)
    team, tasks, sweep = plan_sweep(call, chain, batch.offsets, 0.0)
    labels = tags, unknown, allocate(call, (rows * is_partial, size), batch.emissions)
    run(team, _find_losses, tasks, sweep, plan_forward(call, chain, batch), labels, results)
    return _TINY_TOTAL if any_forbidden(flat(results[1])) else _FINE


@inline
def _find_losses(task: Task, sweep: Sweep, forward: Forward, labels: Any, results: Any) -> None:
    group, chain, offsets = group_of(task, sweep), sweep.chain, sweep.offsets
    (panels, emissions, scales), (tags, unknown, fitting) = forward, labels
    lattices, totals, losses = results
    for row in range(offsets[group.first], offsets[group.last] if len(fitting) else 0):
        for tag in range(chain.size):
            fits = (tags[row] == tag) | (tags[row] == unknown)
            fitting[row, tag] = emissions[row, tag] if fits else -math.inf
    for i in range(len(lattices[0])):
        scored = Forward(panels, fitting if i else emissions, scales)
        sum_paths(group, scored, _lattice(lattices, i), totals[i])
    for sequence in range(group.first, group.last):
        first, last = offsets[sequence], offsets[sequence + 1]
        log_z, gold = totals[0, sequence], 0.0
        if len(fitting):
            gold = totals[1, sequence]
        elif first < last:
            gold = chain.start[tags[first]] + emissions[first, tags[first]]
            for row in range(first + 1, last):
                gold += chain.moves[tags[row - 1], tags[row]] + emissions[row, tags[row]]
            gold += chain.end[tags[last - 1]]
        # Rounding may take a certain path below 0.
        losses[sequence] = math.inf if log_z == -math.inf else max(log_z - gold, 0.0)


def loss_backward(
    d_losses: HostArray,
    losses: HostArray,
    tables: HostArray,
    in_logs: HostArray,
    transitions: HostArray,
    start: HostArray,
    end: HostArray,
    shape: Shape,
    tags: HostArray,
    needs_transitions: bool,
) -> Gradients:
    """Each gradient is an expected count under the model, less the count under the gold tags."""
    out = empty_gradients(len(tags), start)
    batch = Batch(out[0], transitions, start, end, shape.offsets)  # no emission is read
    if not _backward(batch, (d_losses, losses, (tables, in_logs), tags), needs_transitions, out):
        _refuse(tags, shape, len(start), None)
    return out


@entry
def _backward(call: Call, batch: Batch, saved: Any, needs_moves: bool, out: Gradients) -> bool:
    flush_denormals(call)
    d_losses, losses, lattices, tags = saved
    chain, offsets, count = make_chain(call, batch), batch.offsets, len(lattices[0])
    if count == 1 and not _are_tags(tags, chain.size, 0):  # the array may have changed since
        return False
    placed = allocate(call, (2, len(losses)), np.float64)
    for sequence in range(len(losses)):
        amount = 0.0 if losses[sequence] == math.inf else d_losses[sequence]
        placed[0, sequence], placed[1, sequence] = amount, -amount
    back = packed(call, chain, transposed(call, chain.weights))
    flows = allocate(call, lattices[0].shape, np.float64)
    team, tasks, sweep = plan_sweep(call, chain, offsets, 0.0)
    run(team, _find_flow, tasks, sweep, (back, lattices, tags, placed), flows, out[0])

    counts = allocate_zeros(call, chain.moves.shape, np.float64)
    for i in range(count if needs_moves else 0):
        count_moves(call, sweep, Moves(_lattice(lattices, i), flows[i, 1], counts[:0]), counts)
    for sequence in range(len(losses) if count == 1 and needs_moves else 0):
        for row in range(offsets[sequence] + 1, offsets[sequence + 1]):
            counts[tags[row - 1], tags[row]] -= placed[0, sequence]
    round_counts(call, offsets, flows[0, 0], counts, out)
    return True


@inline
def _find_flow(task: Task, sweep: Sweep, given: Any, flows: HostArray, out: HostArray) -> None:
    back, lattices, tags, placed = given
    group, offsets, amounts = group_of(task, sweep), sweep.offsets, flows[0, 0]
    for i in range(len(flows)):
        flow_back(group, back, _lattice(lattices, i), placed[i], Flow(flows[i, 0], flows[i, 1]))
    first, last, width = offsets[group.first], offsets[group.last], amounts.shape[1]
    if len(flows) == 1:
        for sequence in range(group.first, group.last):
            for row in range(offsets[sequence], offsets[sequence + 1]):
                amounts[row, tags[row]] -= placed[0, sequence]
    else:
        for at in range(first * width, last * width, LANES):
            store(amounts, at, load(amounts, at) + load(flows[1, 0], at))
    round_rows(amounts, first, last, out)


@traced
def _lattice(lattices: Lattices, index: Any) -> Lattice:
    tables, in_logs = lattices
    return Lattice(tables[index, 0], tables[index, 1], in_logs[index])


@inline
def _are_tags(tags: HostArray, size: int, unknown: int) -> bool:
    """Where no tag may be unknown, any real tag serves as `unknown`."""
    found = True
    for row in range(len(tags)):
        found &= (tags[row] >= 0) & (tags[row] < size) | (tags[row] == unknown)
    return found


@inline
def _are_equal(first: HostArray, second: HostArray) -> bool:
    found = len(first) == len(second)
    for at in range(len(first) if found else 0):
        found &= first[at] == second[at]
    return found


def _refuse(tags: HostArray, shape: Shape, size: int, unknown_tag: int | None) -> None:
    check_tags(tags, shape.offsets, size, unknown_tag)
    raise ValueError("crf_loss: tags changed during the call. Leave it unchanged until then.")
