"""The strided convolutions that turn samples into frames, as one job in compiled code.

Rows lie end to end, so a filter's window is one run of memory, and a convolution is a product whose
rows overlap. A task carries a few frames through all the layers, and no layer's result is ever held
whole. Neighbouring tasks both compute the rows that they share, which are under 1%.
"""

from typing import Any, NamedTuple

import numpy as np

from nopad.cpu.compiler.tracing import traced
from nopad.cpu.formats import FLOAT, format_of, room_for
from nopad.cpu.gemm import Rows, leading, multiply, row_stride
from nopad.cpu.jit import inline, serial
from nopad.cpu.packing import copy
from nopad.cpu.runtime.call import Call, allocate, entry, flush_denormals
from nopad.cpu.runtime.scheduler import Task, poll, run, team_for
from nopad.cpu.simd import flat, fma, lanes, load, store
from nopad.ops.linear.cpu.rows import Norm, activate, encode, normalise
from nopad.ops.linear.cpu.weights import Matrix, one_of
from nopad.tensors.arrays import HostArray

TASK_FRAMES = 24  # at most
CONVOLUTION_EPSILON = 1e-5  # of their norms, whatever config.json says
_BLOCK_ROWS = 72  # in a product, so that its windows stay in L2
_WORDS_PER_NANOSECOND = 40


class Convolutions(NamedTuple):
    """Every layer has `first.units` channels, of which the last may be zeros."""

    first: Matrix  # always floats: it is too shallow to gain from less
    panels: HostArray  # of the later layers, a row each, which may be longer than it must
    bias: HostArray
    factors: HostArray
    lengths: HostArray  # of their windows, in words
    taps: HostArray  # this and the rest are for all layers
    strides: HostArray
    norms: HostArray  # (layers + 1, 2, channels): one before each activation, and one at the end
    normed: HostArray  # how many channels each of those has, or 0 if it is absent
    epsilon: float  # of the last
    activation: int


class _Scratch(NamedTuple):
    """Each array has a part for each worker."""

    opening: HostArray  # the rows of the first layer that one block of the second reads
    layers: HostArray  # two, into which the later layers write in turn
    left: HostArray  # a block's windows, unless they are floats and can stay where they are
    spare: HostArray
    places: HostArray


@entry
def extract(
    call: Call,
    net: Convolutions,
    samples: HostArray,
    tasks: HostArray,
    scales: HostArray,
    out: HostArray,
) -> None:
    """Fill `out`, which is `(frames, channels)`.

    Args:
        tasks: For each, its waveform, its first sample, its first frame and how many it has.
        scales: `(waveforms, 2, channels)`: gains and shifts for the first layer. It may be empty.
    """
    flush_denormals(call)
    width, taps = net.first.units, 1
    for layer in range(1, len(net.taps)):
        taps = max(taps, net.taps[layer])
    team = team_for(call, len(out) * _nanoseconds_per_frame(net))
    opening = (_BLOCK_ROWS - 1) * net.strides[1] + net.taps[1]
    room = row_stride(room_for(taps * width, net.panels), 4)
    scratch = _Scratch(
        allocate(call, (team.size, opening * width), out),
        allocate(call, (team.size, 2, _rows_for(net, 1, TASK_FRAMES) * width), out),
        allocate(call, (team.size, _BLOCK_ROWS, room), net.panels),
        allocate(call, (team.size, taps * width), out),
        allocate(call, (team.size, 4, max(opening, _BLOCK_ROWS) + 8), np.int64),
    )
    run(team, _carry, len(tasks), net, samples, tasks, scales, scratch, out)


@inline
def _rows_for(net: Convolutions, layer: int, frames: int) -> int:
    """How many rows of a layer's result make so many frames."""
    rows = frames
    for later in range(len(net.taps) - 1, layer, -1):
        rows = (rows - 1) * net.strides[later] + net.taps[later]
    return rows


@inline
def _nanoseconds_per_frame(net: Convolutions) -> float:
    words = 0
    for layer in range(1, len(net.taps)):
        words += _rows_for(net, layer, 1) * net.lengths[layer - 1] * net.first.units
    return words / _WORDS_PER_NANOSECOND


@inline
def _carry(
    task: Task,
    net: Convolutions,
    samples: HostArray,
    tasks: HostArray,
    scales: HostArray,
    scratch: _Scratch,
    out: HostArray,
) -> None:
    own, worker, width = tasks[task.number], task.worker, net.first.units
    waveform, sample, frame, frames = own[0], own[1], own[2], own[3]
    left, spare, places = scratch.left[worker], scratch.spare[worker], scratch.places[worker]
    for layer in range(1, len(net.taps)):
        rows, matrix, stride = _rows_for(net, layer, frames), _later(net, layer), net.strides[layer]
        for first in range(0, rows, _BLOCK_ROWS):
            count = min(_BLOCK_ROWS, rows - first)
            if layer == 1:
                source, reach = scratch.opening[worker], (count - 1) * stride + net.taps[1]
                heard = samples[sample + first * stride * net.strides[0] :]
                _open(net, heard, reach, scales, waveform, places, source)
            else:
                source = scratch.layers[worker, 1 - layer % 2, first * stride * width :]
            target = scratch.layers[worker, layer % 2, first * width :]
            windows = _spaced(source, stride * width, count, places[0])
            operand = _as_operand(windows, count, matrix, left, spare, places[3])
            _product(operand, count, matrix, places, target)
            for row in range(count):
                _finish(net, layer, target[row * width : (row + 1) * width])
            poll(task, count * len(matrix.panels) / _WORDS_PER_NANOSECOND)
    last, norm = len(net.taps) - 1, _norm(net, len(net.taps), net.epsilon)
    for row in range(frames):
        values = scratch.layers[worker, last % 2, row * width :]
        if len(norm.gains):
            normalise(values, norm, out[frame + row])
        else:
            copy(values, 0, out[frame + row], 0, out.shape[1])


@inline
def _open(
    net: Convolutions,
    samples: HostArray,
    count: int,
    scales: HostArray,
    waveform: int,
    places: HostArray,
    out: HostArray,
) -> None:
    """Some rows of the first layer."""
    windows, width = _spaced(samples, net.strides[0], count, places[0]), net.first.units
    _product(windows, count, one_of(net.first, 0), places, out)
    for number in range(count):
        row = out[number * width : (number + 1) * width]
        if len(scales):
            gains, shifts = scales[waveform, 0], scales[waveform, 1]
            for at in range(0, width, lanes(row)):
                store(row, at, fma(load(row, at), load(gains, at), load(shifts, at)))
        _finish(net, 0, row)


@inline
def _later(net: Convolutions, layer: int) -> Matrix:
    width, length, at = net.first.units, net.lengths[layer - 1], layer - 1
    panels, depth = net.panels[at, : width * length], net.taps[layer] * width
    return Matrix(panels, net.bias[at], net.factors[at, :depth], depth, length, width)


@inline
def _spaced(data: HostArray, step: int, count: int, at: HostArray) -> Rows:
    for row in range(count):
        at[row] = row * step
    return Rows(data, at, 0)


@traced
def _as_operand(windows: Any, count: Any, matrix: Any, *room: Any) -> Any:
    if format_of(matrix.panels) is FLOAT:
        return windows
    return _encode(windows, count, matrix, *room)


@inline
def _encode(
    windows: Rows, count: int, matrix: Matrix, left: HostArray, spare: HostArray, at: HostArray
) -> Rows:
    for row in range(count):
        first = windows.at[row]
        encode(windows.data[first : first + matrix.depth], matrix.factors, spare, left[row])
    return _spaced(flat(left), left.shape[1], count, at)


@inline
def _product(left: Rows, count: int, matrix: Matrix, places: HostArray, out: HostArray) -> None:
    sums = _spaced(out, matrix.units, count, places[1])
    start = _spaced(matrix.bias, 0, count, places[2])
    multiply(sums, start, left, 1, matrix.panels, count, matrix.length, leading(matrix.units))


@inline
def _norm(net: Convolutions, number: int, epsilon: float) -> Norm:
    count = net.normed[number]
    return Norm(net.norms[number, 0, :count], net.norms[number, 1, :count], epsilon, True)


@inline
def _finish(net: Convolutions, layer: int, row: HostArray) -> None:
    if net.normed[layer]:
        normalise(row, _norm(net, layer, CONVOLUTION_EPSILON), row)
    activate(net.activation, row)


@serial
def activate_rows(activation: int, rows: HostArray) -> None:
    for number in range(len(rows)):
        activate(activation, rows[number])
