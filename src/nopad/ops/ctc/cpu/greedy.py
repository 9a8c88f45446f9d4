"""Best-path decoding."""

from typing import Any

import numpy as np

from nopad.cpu.jit import inline
from nopad.cpu.runtime import memory
from nopad.cpu.runtime.call import Call, entry
from nopad.cpu.runtime.scheduler import Task, run, span, task_count, team_for
from nopad.cpu.simd import any_lane, first_lane, lanes, load
from nopad.ops.rows.cpu.softmax import largest
from nopad.tensors.arrays import HostArray
from nopad.tensors.shape import Shape


def decode(logits: HostArray, shape: Shape, blank: int) -> tuple[HostArray, HostArray]:
    """Return the labels and their offsets."""
    path, label_offsets = memory.empty(len(logits), np.int64), np.empty_like(shape.offsets)
    count = _decode(logits, shape.offsets, blank, (path, label_offsets))
    return path[:count].copy(), label_offsets


@entry
def _decode(call: Call, logits: HostArray, offsets: HostArray, blank: int, results: Any) -> int:
    """Gather the labels at the front of `path`, and return their number."""
    path, label_offsets = results
    team = team_for(call, 0.2 * logits.size + 5 * len(logits))
    run(team, _pick_classes, task_count(team, len(logits)), logits, path)
    count = label_offsets[0] = 0
    for sequence in range(len(offsets) - 1):
        previous = blank
        for frame in range(offsets[sequence], offsets[sequence + 1]):
            label = path[count] = path[frame]
            count += (label != blank) & (label != previous)
            previous = label
        label_offsets[sequence + 1] = count
    return count


@inline
def _pick_classes(task: Task, logits: HostArray, path: HostArray) -> None:
    first, last = span(task, len(logits))
    for frame in range(first, last):
        row = logits[frame]
        top, best = largest(row), len(row)
        for at in range(0, len(row), lanes(row)):
            scores = load(row, at, len(row) - at, -np.inf)
            if any_lane(scores != scores):
                best = at + first_lane(scores != scores)
                break
            if any_lane(scores == top):
                best = min(best, at + first_lane(scores == top))
        path[frame] = best
