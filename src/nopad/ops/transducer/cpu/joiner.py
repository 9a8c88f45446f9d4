"""`transducer_loss` on the way forward: a block of cells at a time goes from inputs to the tape."""

from typing import NamedTuple

import numpy as np

from nopad.cpu.gemm import PANEL_VECTORS, Rows, leading, multiply, whole_panels
from nopad.cpu.jit import inline, routine
from nopad.cpu.packing import pack_transposed
from nopad.cpu.runtime.call import Call, allocate, entry, flush_denormals
from nopad.cpu.runtime.scheduler import Task, run, span, task_count, team_for
from nopad.cpu.simd import flat, lanes, load_two, maximum, store
from nopad.cpu.vecmath import tanh
from nopad.ops.rows.cpu.indices import row_starts
from nopad.ops.transducer.cpu.cells import (
    BLOCK,
    FIELDS,
    FRAME,
    PREFIX,
    Batch,
    Grid,
    grid_of,
    list_next,
    record,
)
from nopad.ops.transducer.cpu.lattice import sum_paths
from nopad.tensors.arrays import HostArray


class Joiner(NamedTuple):
    encoded: HostArray
    predicted: HostArray
    weight: HostArray
    bias: HostArray  # empty if there is none
    is_tanh: bool


class Output(NamedTuple):
    """The joiner's linear layer, as `gemm` reads it. Padding has a bias of -inf."""

    panels: HostArray
    bias: Rows
    depth: int


class Blocks(NamedTuple):
    """A matrix of scratch memory for each worker, and where each of its rows starts."""

    data: HostArray
    starts: HostArray


@inline
def allocate_blocks(call: Call, count: int, rows: int, stride: int, like: HostArray) -> Blocks:
    return Blocks(allocate(call, (count, rows, stride), like), row_starts(call, rows, stride))


@inline
def rows_of(blocks: Blocks, which: int, first: int) -> Rows:
    return Rows(flat(blocks.data[which]), blocks.starts[first:], 0)


@inline
def spread(columns: int, like: HostArray) -> int:
    """A stride of an odd number of panels, so that rows do not share a few sets of the cache."""
    return whole_panels(columns, like) | PANEL_VECTORS * lanes(like)


@inline
def nanoseconds_per_cell(joiner: Joiner) -> float:
    classes, width = joiner.weight.shape
    return (0.005 * classes * width + 0.1 * (classes + width)) * joiner.weight.itemsize + 15


@inline
def pack_output(call: Call, joiner: Joiner) -> Output:
    weight, (classes, width) = joiner.weight, joiner.weight.shape
    bias = allocate(call, whole_panels(classes, weight), weight)
    bias[:classes], bias[classes:] = 0, -np.inf
    for at in range(len(joiner.bias)):
        bias[at] = joiner.bias[at]
    panels, team = allocate(call, len(bias) * width, weight), team_for(call, 0.5 * weight.size)
    count = len(bias) // (PANEL_VECTORS * lanes(weight))
    run(team, _pack_some, task_count(team, count), weight, count, panels)
    return Output(panels, Rows(bias, row_starts(call, BLOCK, 0), 0), width)


@inline
def _pack_some(task: Task, weight: HostArray, count: int, panels: HostArray) -> None:
    (first, last), size = span(task, count), PANEL_VECTORS * lanes(weight)
    for at in range(first * size, last * size, size):
        pack_transposed(weight, at, min(size, len(weight) - at), panels[at * weight.shape[1] :])


@routine
def fill_hidden(joiner: Joiner, grid: Grid, cells: HostArray, hidden: HostArray) -> None:
    """A row for each cell, with zeros up to a whole panel."""
    width = joiner.encoded.shape[1]
    for i in range(len(cells)):
        frame = joiner.encoded[grid.first_frame + cells[i, FRAME]]
        prefix = joiner.predicted[grid.first_prefix + cells[i, PREFIX]]
        for at in range(0, width, 2 * lanes(hidden)):
            total = load_two(frame, at, width - at) + load_two(prefix, at, width - at)
            store(hidden[i], at, tanh(total) if joiner.is_tanh else maximum(0, total))


@inline
def fill_logits(output: Output, hidden: Rows, count: int, first: int, size: int, out: Rows) -> None:
    """Classes `first` to `first + size` of `count` cells. Both are whole panels."""
    bias = Rows(output.bias.data, output.bias.at, first)
    panels = output.panels[first * output.depth :]
    multiply(out, bias, hidden, 1, panels, count, output.depth, leading(size))


@entry
def forward(
    call: Call, batch: Batch, joiner: Joiner, goes_back: bool, tape: HostArray, losses: HostArray
) -> None:
    flush_denormals(call)
    output, cells = pack_output(call, joiner), tape.shape[1]
    team = team_for(call, cells * nanoseconds_per_cell(joiner))
    scratch = (
        allocate(call, (team.size, BLOCK, FIELDS), np.int64),
        allocate_blocks(call, team.size, BLOCK, spread(output.depth, tape), tape),
        allocate_blocks(call, team.size, BLOCK, len(output.bias.data), tape),
        allocate(call, (team.size, BLOCK, 2), np.float64),
    )
    tasks = task_count(team, (cells + BLOCK - 1) // BLOCK)
    run(team, _record_some, tasks, batch, joiner, output, scratch, tape)
    sum_paths(call, batch, tape, goes_back, losses)


@inline
def _record_some(
    task: Task, batch: Batch, joiner: Joiner, output: Output, scratch: tuple, tape: HostArray
) -> None:
    (lists, hidden, logits, norms), worker = scratch, task.worker
    (first, last), classes = span(task, tape.shape[1]), len(output.bias.data)
    while first < last:
        utterance, cells = list_next(batch, first, last, tape, lists[worker])
        fill_hidden(joiner, grid_of(batch, utterance), cells, hidden.data[worker])
        rows, out = rows_of(hidden, worker, 0), rows_of(logits, worker, 0)
        fill_logits(output, rows, len(cells), 0, classes, out)
        record(logits.data[worker], cells, batch.blank, norms[worker], tape)
        first += len(cells)
