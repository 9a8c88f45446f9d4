"""Softmax within sequences, on the CPU.

A sequence is worked in strips, each a vector wide and running down its rows. With one column the
only strip runs along memory instead, and its lanes are folded together.
"""

import math

import numpy as np

from nopad.cpu.jit import inline
from nopad.cpu.runtime import memory
from nopad.cpu.runtime.call import Call, entry
from nopad.cpu.runtime.scheduler import Task, Team, run, sequence_span, task_count, team_for
from nopad.cpu.simd import Vector, convert, lanes, load, max_lanes, maximum, splat, store, sum_lanes
from nopad.cpu.vecmath import exp_nonpositive
from nopad.ops.rows.cpu.long_loops import poll_at
from nopad.tensors.arrays import HostArray
from nopad.tensors.shape import Shape

_NANOSECONDS_PER_BYTE = 0.2
_NANOSECONDS_PER_SEQUENCE = 30


def forward(x: HostArray, shape: Shape) -> HostArray:
    y = memory.empty(x.shape, x.dtype)
    if y.size:
        _forward(shape.offsets, y.size // len(y), x.ravel(), y.ravel())
    return y


def backward(grad: HostArray, shape: Shape, y: HostArray) -> HostArray:
    grad_x = memory.empty(y.shape, y.dtype)
    if y.size:
        _backward(shape.offsets, y.size // len(y), y.ravel(), grad.ravel(), grad_x.ravel())
    return grad_x


@entry
def _forward(call: Call, offsets: HostArray, width: int, x: HostArray, y: HostArray) -> None:
    team = _team(call, offsets, y)
    run(team, _softmax, task_count(team, len(offsets) - 1), offsets, width, x, y)


@entry
def _backward(
    call: Call, offsets: HostArray, width: int, y: HostArray, grad: HostArray, grad_x: HostArray
) -> None:
    team = _team(call, offsets, y)
    tasks = task_count(team, len(offsets) - 1)
    run(team, _softmax_backward, tasks, offsets, width, y, grad, grad_x)


@inline
def _team(call: Call, offsets: HostArray, y: HostArray) -> Team:
    streaming = _NANOSECONDS_PER_BYTE * y.size * y.itemsize
    return team_for(call, streaming + _NANOSECONDS_PER_SEQUENCE * len(offsets))


@inline
def _strip(rows: int, width: int, lane_count: int) -> tuple[int, int]:
    """The distance between the vectors of a strip of a sequence, and how many there are."""
    return (lane_count, (rows + lane_count - 1) // lane_count) if width == 1 else (width, rows)


@inline
def _visit(task: Task, step: int, start: int, stride: int, end: int, used: int) -> tuple[int, int]:
    """Where a vector of a strip lies, and how many lanes it has."""
    poll_at(task, step, 10)
    return start + step * stride, min(used, end - start - step * stride)


@inline
def _column_sums(total: Vector, width: int) -> Vector:
    return splat(sum_lanes(total), total) if width == 1 else total


@inline
def _softmax(task: Task, offsets: HostArray, width: int, x: HostArray, y: HostArray) -> None:
    first, last = sequence_span(task, offsets)
    for sequence in range(first, last):
        top_row, end_row = offsets[sequence], offsets[sequence + 1]
        stride, steps = _strip(end_row - top_row, width, lanes(x))
        for column in range(0, width, lanes(x)):
            poll_at(task, column // lanes(x), 20 * steps)
            start, end = top_row * width + column, end_row * width
            used = lanes(x) if width == 1 else width - column
            top = splat(-math.inf, x)  # it may miss a NaN, which reaches the total all the same
            for step in range(steps):
                at, count = _visit(task, step, start, stride, end, used)
                top = maximum(load(x, at, count, -math.inf), top)
            if width == 1:
                top = splat(max_lanes(top), x)
            total = convert(splat(0, x), np.float64)
            for step in range(steps):
                at, count = _visit(task, step, start, stride, end, used)
                weights = exp_nonpositive(load(x, at, count, -math.inf) - top)
                total += convert(weights, np.float64)
                store(y, at, weights, count)
            divisor = convert(_column_sums(total, width), x)
            for step in range(steps):
                at, count = _visit(task, step, start, stride, end, used)
                store(y, at, load(y, at, count) / divisor, count)


@inline
def _softmax_backward(
    task: Task, offsets: HostArray, width: int, y: HostArray, grad: HostArray, grad_x: HostArray
) -> None:
    first, last = sequence_span(task, offsets)
    for sequence in range(first, last):
        top_row, end_row = offsets[sequence], offsets[sequence + 1]
        stride, steps = _strip(end_row - top_row, width, lanes(y))
        for column in range(0, width, lanes(y)):
            poll_at(task, column // lanes(y), 20 * steps)
            start, end = top_row * width + column, end_row * width
            used = lanes(y) if width == 1 else width - column
            total = convert(splat(0, y), np.float64)
            for step in range(steps):
                at, count = _visit(task, step, start, stride, end, used)
                total += convert(load(y, at, count) * load(grad, at, count), np.float64)
            mean = convert(_column_sums(total, width), y)
            for step in range(steps):
                at, count = _visit(task, step, start, stride, end, used)
                store(grad_x, at, load(y, at, count) * (load(grad, at, count) - mean), count)
