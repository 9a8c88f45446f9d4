"""Each frame's softmax, kept as two numbers: it is `exp(x - SHIFT) * SCALE`."""

import numpy as np

from nopad.cpu import memory
from nopad.cpu.jit import inline
from nopad.cpu.launch import Task, kernel, span
from nopad.cpu.simd import (
    add_quarters,
    any_lane,
    convert,
    lanes,
    load,
    load_four,
    max_lanes,
    maximum,
    prefetch,
    splat,
    sum_lanes,
)
from nopad.cpu.threads import Team
from nopad.cpu.vecmath import exp_nonpositive
from nopad.tensors.arrays import HostArray

SHIFT, SCALE = 0, 1


def frame_norms(logits: HostArray) -> HostArray:
    """`(frames, 2)` float64. NaN or +inf makes SCALE NaN, and a frame of only -inf stays so."""
    norms = memory.empty((len(logits), 2), np.float64)
    team = Team(0.5 * logits.size + 10 * len(logits))
    team.run(_fill_norms, team.task_count(len(logits)), logits, norms)
    return norms


def unit_norms(frames: int) -> HostArray:
    """The norms that leave scores as they are."""
    norms = memory.zeros((frames, 2), np.float64)
    norms[:, SCALE] = 1
    return norms


@inline
def largest(row: HostArray) -> float:
    """It may miss a NaN."""
    width = lanes(row)
    whole = len(row) - len(row) % width
    top = load(row, whole, len(row) - whole, -np.inf)
    for at in range(0, whole, width):
        top = maximum(load(row, at), top)
    return max_lanes(top)


@inline
def has_nan(row: HostArray) -> bool:
    found = splat(0, row) != 0
    for at in range(0, len(row), lanes(row)):
        scores = load(row, at, len(row) - at)
        found |= scores != scores
    return any_lane(found)


@kernel
def _fill_norms(task: Task, logits: HostArray, norms: HostArray) -> None:
    first, last = span(task, len(logits))
    classes, width = logits.shape[1], lanes(logits)
    whole, in_fours = classes - classes % width, classes - classes % (4 * width)
    # Two loops, since one would stall on each short row's maximum before its exponentials.
    block = max(1, 1024 // classes)
    for start in range(first, last, block):
        frames = range(start, min(start + block, last))
        for frame in frames:
            top = largest(logits[frame])
            norms[frame, SHIFT] = 0 if top == -np.inf else top
        for frame in frames:
            row, shift = logits[frame], norms[frame, SHIFT]
            # In float32, the small terms beside a confident frame's 1 would be lost.
            sums = convert(splat(0, row), np.float64)
            for at in range(0, in_fours, 4 * width):
                for line in range(at, at + 4 * width, 64 // logits.itemsize):
                    prefetch(row, line + block * classes)
                terms = exp_nonpositive(load_four(row, at) - shift)
                sums += add_quarters(convert(terms, np.float64))
            for at in range(in_fours, whole, width):
                sums += convert(exp_nonpositive(load(row, at) - shift), np.float64)
            if whole < classes:
                tail = load(row, whole, classes - whole, -np.inf)
                sums += convert(exp_nonpositive(tail - shift), np.float64)
            total = sum_lanes(sums)
            norms[frame, SCALE] = 1 if total == 0 else 1 / total
