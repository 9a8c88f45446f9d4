"""The probability of each tag at each row, and its gradients."""

from typing import Any

from nopad.cpu.jit import inline
from nopad.cpu.runtime import memory
from nopad.cpu.runtime.call import Call, allocate, allocate_zeros, entry, flush_denormals
from nopad.cpu.runtime.scheduler import Task, run
from nopad.cpu.simd import fma, load, load_as, splat, store, sum_lanes
from nopad.ops.crf.cpu.chain import LANES, Batch, make_chain, round_rows, transposed
from nopad.ops.crf.cpu.counts import Gradients, Moves, count_moves, empty_gradients, round_counts
from nopad.ops.crf.cpu.flow import Flow, expect_earlier, flow_back
from nopad.ops.crf.cpu.lattice import any_forbidden, plan_lattice, run_checked, sum_paths
from nopad.ops.crf.cpu.sweep import Sweep, group_of, packed, plan_sweep, step_nanoseconds
from nopad.tensors.arrays import HostArray
from nopad.tensors.shape import Shape


def marginals(
    emissions: HostArray, transitions: HostArray, start: HostArray, end: HostArray, shape: Shape
) -> HostArray:
    batch = Batch(emissions, transitions, start, end, shape.offsets)
    out = memory.empty(emissions.shape, emissions.dtype)
    run_checked("crf_marginals", _marginals, batch, out)
    return out


@entry
def _marginals(call: Call, batch: Batch, log_z: HostArray, out: HostArray) -> bool:
    flush_denormals(call)
    (team, tasks, sweep), posterior = _plan_posterior(call, batch, log_z)
    run(team, _find_marginals, tasks, sweep, posterior, out)
    return any_forbidden(log_z)


@inline
def _plan_posterior(call: Call, batch: Batch, log_z: HostArray) -> Any:
    chain, ones = make_chain(call, batch), allocate(call, len(log_z), log_z)
    ones[:] = 1
    forward, lattice = plan_lattice(call, chain, batch)
    back = packed(call, chain, transposed(call, chain.weights))
    tables = allocate(call, (2, len(batch.emissions), len(chain.end)), log_z)
    posterior = forward, lattice, back, Flow(tables[0], tables[1]), log_z, ones
    return plan_sweep(call, chain, batch.offsets, step_nanoseconds(chain.size)), posterior


@inline
def _find_marginals(task: Task, sweep: Sweep, posterior: Any, out: HostArray) -> None:
    group, (forward, lattice, back, flow, log_z, ones) = group_of(task, sweep), posterior
    sum_paths(group, forward, lattice, log_z)
    flow_back(group, back, lattice, ones, flow)
    round_rows(flow.amounts, sweep.offsets[group.first], sweep.offsets[group.last], out)


def marginals_backward(
    d_marginals: HostArray,
    emissions: HostArray,
    transitions: HostArray,
    start: HostArray,
    end: HostArray,
    shape: Shape,
    needs_transitions: bool,
) -> Gradients:
    """Each gradient is the covariance of a count with a path's total of `d_marginals`.

    With those rewards centred, that is the count's probability times the total expected of the
    paths that have it. The total splits into the earlier steps, and the rest, which flows back.
    """
    batch = Batch(emissions, transitions, start, end, shape.offsets)
    out = empty_gradients(len(emissions), start)
    run_checked("crf_marginals", _backward, batch, d_marginals, needs_transitions, out)
    return out


@entry
def _backward(
    call: Call, batch: Batch, log_z: HostArray, given: HostArray, needs_moves: bool, out: Gradients
) -> bool:
    flush_denormals(call)
    (team, tasks, sweep), posterior = _plan_posterior(call, batch, log_z)
    _, lattice, _, flow, _, _ = posterior
    tables = allocate(call, (4, len(given), len(sweep.chain.end)), log_z)
    run(team, _find_flow, tasks, sweep, posterior, given, tables, out[0])
    counts = allocate_zeros(call, sweep.chain.moves.shape, log_z)
    if needs_moves:
        count_moves(call, sweep, Moves(lattice, flow.ratios, tables[0]), counts)
        count_moves(call, sweep, Moves(lattice, tables[2], counts[:0]), counts)
    round_counts(call, batch.offsets, tables[3], counts, out)
    return any_forbidden(log_z)


@inline
def _find_flow(
    task: Task, sweep: Sweep, posterior: Any, given: HostArray, tables: HostArray, out: HostArray
) -> None:
    _find_marginals(task, sweep, posterior, out)
    group, (forward, lattice, back, flow, _, ones) = group_of(task, sweep), posterior
    rewards, earlier, later = tables[0], tables[1], Flow(tables[3], tables[2])
    first, last, width = sweep.offsets[group.first], sweep.offsets[group.last], tables.shape[2]
    for row in range(first, last):
        chances, means = flow.amounts[row], splat(0, rewards)
        for tag in range(0, width, LANES):
            store(rewards[row], tag, load_as(rewards, given[row], tag, sweep.chain.size - tag))
            means = fma(load(chances, tag), load(rewards[row], tag), means)
        for tag in range(0, width, LANES):
            store(rewards[row], tag, load(rewards[row], tag) - sum_lanes(means))
            store(later.amounts[row], tag, load(chances, tag) * load(rewards[row], tag))
    expect_earlier(group, forward.panels, lattice, tables)
    flow_back(group, back, lattice, ones[:0], later)
    for at in range(first * width, last * width, LANES):
        total = fma(load(flow.amounts, at), load(earlier, at), load(later.amounts, at))
        store(later.amounts, at, total)
    round_rows(later.amounts, first, last, out)
