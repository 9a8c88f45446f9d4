"""The searches for the best path of each sequence, and for the best few."""

import math
from typing import Any

import numpy as np

from nopad.cpu.jit import inline
from nopad.cpu.runtime import memory
from nopad.cpu.runtime.call import Call, allocate, entry, flush_denormals
from nopad.cpu.runtime.scheduler import Task, run, sequence_span, task_count, team_for
from nopad.ops.crf.cpu.chain import Batch, make_chain
from nopad.ops.crf.cpu.lattice import any_forbidden, plan_lattice, run_checked, sum_paths
from nopad.ops.crf.cpu.sweep import Sweep, group_of, plan_sweep, step_nanoseconds
from nopad.ops.crf.cpu.viterbi import Offers, Search, best_path, plan_search, rank_paths
from nopad.tensors.arrays import HostArray
from nopad.tensors.shape import Shape

Ranking = tuple[HostArray, HostArray, HostArray]


def decode(
    emissions: HostArray, transitions: HostArray, start: HostArray, end: HostArray, shape: Shape
) -> HostArray:
    batch = Batch(emissions, transitions, start, end, shape.offsets)
    run_checked("crf_decode", _decode, batch, tags := memory.empty(len(emissions), np.int64))
    return tags


@entry
def _decode(call: Call, batch: Batch, scores: HostArray, tags: HostArray) -> bool:
    flush_denormals(call)
    team = team_for(call, len(tags) * step_nanoseconds(len(batch.start)))
    search = plan_search(call, make_chain(call, batch), batch)
    run(team, _find_best, task_count(team, len(scores)), search, batch.offsets, tags, scores)
    return any_forbidden(scores)


@inline
def _find_best(
    task: Task, search: Search, offsets: HostArray, tags: HostArray, scores: HostArray
) -> None:
    low, high = sequence_span(task, offsets)
    best = search.table[offsets[low] :]  # all use the same rows, which then stay in the cache
    for sequence in range(low, high):
        first, last = offsets[sequence], offsets[sequence + 1]
        best_path(task, search, first, best, tags[first:last], scores[sequence:])


def nbest(batch: Batch, longest: int, count: int) -> Ranking:
    """Return tags `(paths, rows)`, log-probabilities `(sequences, paths)`, and how many are set."""
    (rows, size), sequences = batch.emissions.shape, len(batch.offsets) - 1
    count = min(count, size ** min(longest, count.bit_length()))
    tags, scores = memory.empty((count, rows), np.int64), memory.empty((sequences, count), float)
    run_checked("crf_nbest", _nbest, batch, out := (tags, scores, np.empty(sequences, np.int64)))
    return out


@entry
def _nbest(call: Call, batch: Batch, log_z: HostArray, out: Ranking) -> bool:
    flush_denormals(call)
    chain, count = make_chain(call, batch), len(out[0])
    searching = step_nanoseconds(chain.size) + 3.0 * chain.size * count
    team, tasks, sweep = plan_sweep(call, chain, batch.offsets, searching)
    search = plan_search(call, chain, batch)
    numbers = allocate(call, (2, team.size, count), out[0])
    offers = numbers[0], numbers[1], allocate(call, (team.size, count), log_z)
    run(team, _rank, tasks, sweep, plan_lattice(call, chain, batch), search, offers, log_z, out)
    return any_forbidden(log_z)


@inline
def _rank(
    task: Task, sweep: Sweep, sums: Any, search: Search, scratch: Any, log_z: HostArray, out: Any
) -> None:
    group, offsets, (paths, all_scores, found) = group_of(task, sweep), sweep.offsets, out
    sum_paths(group, sums[0], sums[1], log_z)
    offers = Offers(scratch[0][task.worker], scratch[1][task.worker], scratch[2][task.worker])
    for sequence in range(group.first, group.last):
        first, last, scores = offsets[sequence], offsets[sequence + 1], all_scores[sequence]
        best = search.table[offsets[group.first] :][: last - first]
        best_path(task, search, first, best, paths[0, first:last], scores)
        count = rank_paths(task, search, first, best, offers, (paths, scores))
        found[sequence] = 1 if math.isnan(log_z[sequence]) else count
        for rank in range(found[sequence]):
            scores[rank] = min(scores[rank] - log_z[sequence], 0.0)
