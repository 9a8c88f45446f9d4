"""The gradient of the CTC loss: one sweep over the logits."""

from typing import Any

import numpy as np

from nopad.cpu.jit import inline
from nopad.cpu.runtime import memory
from nopad.cpu.runtime.call import Call, allocate_zeros, entry, flush_denormals
from nopad.cpu.runtime.scheduler import Task, run, span, task_count, team_for
from nopad.cpu.simd import lanes, splat, store
from nopad.ops.ctc.checks import check_labels
from nopad.ops.ctc.cpu import lattice as lattices
from nopad.ops.ctc.cpu.lattice import Batch
from nopad.ops.rows.cpu.softmax import SCALE, SHIFT, fill_softmax
from nopad.tensors.arrays import HostArray
from nopad.tensors.shape import Shape


def backward(
    weights: HostArray,
    logits: HostArray,
    shape: Shape,
    labels: HostArray,
    label_shape: Shape,
    norms: HostArray,
    occupancy: HostArray,
    blank: int,
    normalize: bool,
) -> HostArray:
    """The gradient of the losses times `weights`: the softmax, if any, minus the occupancy."""
    gradient = memory.empty(logits.shape, logits.dtype)
    batch = lattices.batch_of(logits, shape, labels, label_shape, blank)
    if not _differentiate(batch, (weights, norms, occupancy, normalize), gradient):
        check_labels("ctc_loss", labels, label_shape.offsets, logits.shape[1], blank)
        raise ValueError("ctc_loss: labels changed after the forward pass. Pass a copy of them.")
    return gradient


@entry
def _differentiate(call: Call, batch: Batch, saved: Any, gradient: HostArray) -> bool:
    """Return False if the labels are bad, or use more slots than the occupancy has."""
    flush_denormals(call)
    if lattices.has_bad_label(batch):
        return False
    team = team_for(call, 0.5 * gradient.size + saved[2].size)
    rooms = lattices.allocate_lattices(call, team.size, batch)
    tasks, misfit = task_count(team, len(gradient)), allocate_zeros(call, 1, np.int64)
    run(team, _fill_gradient, tasks, batch, saved, rooms, misfit, gradient)
    return misfit[0] == 0


@inline
def _fill_gradient(
    task: Task, batch: Batch, saved: Any, rooms: HostArray, misfit: HostArray, gradient: HostArray
) -> None:
    (weights, norms, occupancy, normalize), logits, offsets = saved, batch.logits, batch.offsets
    first, last = span(task, len(logits))
    for sequence in range(len(weights)):
        begin, end = max(first, offsets[sequence]), min(last, offsets[sequence + 1])
        if begin >= end:
            continue
        lattice = lattices.build_lattice(batch, sequence, rooms[task.worker])
        if lattice.slot_count > occupancy.shape[1]:
            misfit[0] = 1
            return
        weight = weights[sequence]
        for frame in range(begin, end):
            out, shares, scale = gradient[frame], occupancy[frame], norms[frame, SCALE]
            if normalize and scale > 0:
                fill_softmax(logits[frame], norms[frame, SHIFT], scale * weight, out)
            else:
                fill(out, 0.0 if scale > 0 else scale)
            for slot in range(lattice.slot_count if scale > 0 else 0):
                out[lattice.classes[slot]] -= weight * shares[slot]


@inline
def fill(array: HostArray, value: float) -> None:
    for at in range(0, array.size, lanes(array)):
        store(array, at, splat(value, array), array.size - at)
