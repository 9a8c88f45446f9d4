"""`rnnt_loss`: one sweep over the logits each way, with the lattice between them."""

import numpy as np

from nopad.cpu.jit import inline
from nopad.cpu.runtime.call import Call, allocate, entry, flush_denormals
from nopad.cpu.runtime.scheduler import Task, run, span, task_count, team_for
from nopad.ops.transducer.cpu.cells import (
    BLOCK,
    FIELDS,
    PLACE,
    Batch,
    fill_slopes,
    is_negligible,
    list_next,
    record,
)
from nopad.ops.transducer.cpu.lattice import sum_paths
from nopad.tensors.arrays import HostArray


@entry
def forward(
    call: Call, batch: Batch, logits: HostArray, goes_back: bool, tape: HostArray, losses: HostArray
) -> None:
    flush_denormals(call)
    team = team_for(call, 0.5 * logits.size + 15 * len(logits))
    lists = allocate(call, (team.size, BLOCK, FIELDS), np.int64)
    norms = allocate(call, (team.size, BLOCK, 2), np.float64)
    run(team, _record_some, task_count(team, len(logits)), batch, logits, lists, norms, tape)
    sum_paths(call, batch, tape, goes_back, losses)


@inline
def _record_some(
    task: Task, batch: Batch, logits: HostArray, lists: HostArray, norms: HostArray, tape: HostArray
) -> None:
    first, last = span(task, len(logits))
    while first < last:
        _, cells = list_next(batch, first, last, tape, lists[task.worker])
        record(logits[first:], cells, batch.blank, norms[task.worker], tape)
        first += len(cells)


@entry
def backward(
    call: Call, batch: Batch, logits: HostArray, tape: HostArray, weights: HostArray, out: HostArray
) -> None:
    flush_denormals(call)
    team = team_for(call, 0.5 * logits.size + 10 * len(logits))
    lists = allocate(call, (team.size, BLOCK, FIELDS), np.int64)
    run(team, _fill_some, task_count(team, len(logits)), batch, (logits, tape, weights), lists, out)


@inline
def _fill_some(
    task: Task, batch: Batch, saved: tuple[HostArray, ...], lists: HostArray, out: HostArray
) -> None:
    (logits, tape, weights), (first, last) = saved, span(task, len(out))
    while first < last:
        utterance, cells = list_next(batch, first, last, tape, lists[task.worker])
        for i in range(len(cells)):
            row, weight = first + i, weights[utterance]
            if is_negligible(tape, cells[i, PLACE], batch.least_share):
                out[row] = 0
            else:
                fill_slopes(logits[row], 0, cells[i], batch.blank, tape, weight, out[row])
        first += len(cells)
