"""Running sums within sequences, on the CPU. They are carried in float64.

A sequence is worked in blocks of rows, so that memory streams in order at any width.
"""

import numpy as np

from nopad.cpu.jit import inline
from nopad.cpu.runtime import memory
from nopad.cpu.runtime.call import Call, allocate, entry
from nopad.cpu.runtime.scheduler import Task, poll, run, sequence_span, task_count, team_for
from nopad.cpu.simd import convert, lanes, load, load_as, splat, store
from nopad.tensors.arrays import HostArray
from nopad.tensors.shape import Shape

_BLOCK_ROWS = 16
_SPARE_COLUMNS = 32  # room for a last whole vector, and no cache line shared between workers
_NANOSECONDS_PER_BYTE = 0.1
_NANOSECONDS_PER_ROW = 2


def forward(x: HostArray, shape: Shape, reverse: bool) -> HostArray:
    y = memory.empty(x.shape, x.dtype)
    if y.size:
        _forward(shape.offsets, y.size // len(y), int(reverse), x.ravel(), y.ravel())
    return y


@entry
def _forward(
    call: Call, offsets: HostArray, width: int, reverse: int, x: HostArray, y: HostArray
) -> None:
    cost = _NANOSECONDS_PER_BYTE * x.itemsize + _NANOSECONDS_PER_ROW / width
    team = team_for(call, len(x) * cost)
    totals = allocate(call, (team.size, width + _SPARE_COLUMNS), np.float64)
    run(team, _scan, task_count(team, len(offsets) - 1), offsets, width, reverse, totals, x, y)


@inline
def _scan(
    task: Task,
    offsets: HostArray,
    width: int,
    reverse: int,
    totals: HostArray,
    x: HostArray,
    y: HostArray,
) -> None:
    first, last = sequence_span(task, offsets)
    carried, zeros = totals[task.worker], convert(splat(0, x), np.float64)
    for sequence in range(first, last):
        length = offsets[sequence + 1] - offsets[sequence]
        start = (offsets[sequence] + reverse * (length - 1)) * width
        stride = (1 - 2 * reverse) * width
        for top in range(0, length, _BLOCK_ROWS):
            poll(task, _BLOCK_ROWS * (width + _NANOSECONDS_PER_ROW))
            for column in range(0, width, lanes(x)):
                total = load_as(zeros, carried, column) if top else zeros
                for step in range(top, min(top + _BLOCK_ROWS, length)):
                    at = start + step * stride + column
                    total += convert(load(x, at, width - column), np.float64)
                    store(y, at, total, width - column)
                store(carried, column, total)
