"""`transducer_loss` on the way back: it computes the logits again, for the cells that matter.

A piece owns its frames' gradient. What it adds to the others goes into a slot of its own. Pieces
run in rounds, one for each slot, and the slots then join the totals in the order of the pieces. So
neither the number of slots nor that of threads changes a bit.
"""

from typing import NamedTuple

import numpy as np

from nopad.cpu.gemm import Rows, leading, multiply, whole_panels
from nopad.cpu.jit import inline, subroutine
from nopad.cpu.packing import pack
from nopad.cpu.runtime.call import Call, allocate, allocate_zeros, entry, flush_denormals
from nopad.cpu.runtime.scheduler import Task, Team, poll, run, span, task_count, team_for
from nopad.cpu.simd import flat, fma, lanes, load, load_two, store, where
from nopad.ops.rows.cpu.indices import row_starts
from nopad.ops.transducer.cpu.cells import (
    BLOCK,
    FIELDS,
    FRAME,
    PREFIX,
    Batch,
    Grid,
    fill_slopes,
    grid_of,
    list_cells,
)
from nopad.ops.transducer.cpu.joiner import (
    Blocks,
    Joiner,
    Output,
    allocate_blocks,
    fill_hidden,
    fill_logits,
    nanoseconds_per_cell,
    pack_output,
    rows_of,
    spread,
)
from nopad.ops.transducer.cpu.pieces import CELLS, FIRST, LAST, UTTERANCE, cut
from nopad.tensors.arrays import HostArray

_CHUNK = 256  # classes whose slopes stay in L2 through all three products; whole panels
_PIECE = 960  # cells: many enough to outweigh the clearing and adding of a slot
_SLOT_BYTES = 8 << 20  # more slots than threads, within this, let a fast thread do more pieces


class Gradients(NamedTuple):
    """All begin as zeros."""

    encoded: HostArray
    predicted: HostArray
    weight: HostArray
    bias: HostArray


class _Given(NamedTuple):
    batch: Batch
    joiner: Joiner
    output: Output
    panels: HostArray  # the weight, packed for the slopes to multiply, chunk by chunk
    zeros: Rows
    class_starts: HostArray  # of the rows of a chunk's slopes, transposed
    tape: HostArray
    weights: HostArray  # of the losses


class _Scratch(NamedTuple):
    """For each worker."""

    lists: HostArray
    hidden: Blocks
    hidden_panels: HostArray
    slopes: Blocks
    d_hidden: Blocks


class _Slots(NamedTuple):
    weight: Blocks  # with no rows, if that gradient is not needed
    bias: HostArray
    predicted: HostArray


@entry
def backward(
    call: Call,
    batch: Batch,
    joiner: Joiner,
    tape: HostArray,
    weights: HostArray,
    needs_weight: bool,
    out: Gradients,
) -> None:
    flush_denormals(call)
    (classes, width), pieces = joiner.weight.shape, cut(call, batch, tape, _PIECE)
    output = pack_output(call, joiner)
    columns = whole_panels(width, tape)
    stride = spread(width, tape)
    panels, chunks = allocate(call, classes * columns, tape), (classes - 1) // _CHUNK + 1
    run(team_for(call, 0.3 * panels.size), _pack_chunk, chunks, joiner.weight, panels)
    zeros = Rows(allocate_zeros(call, columns, tape), output.bias.at, 0)
    given = _Given(batch, joiner, output, panels, zeros, row_starts(call, _CHUNK, 1), tape, weights)

    cells = prefixes = 0
    for at in range(len(pieces)):
        cells += pieces[at, CELLS]
        prefixes = max(prefixes, grid_of(batch, pieces[at, UTTERANCE]).prefixes)
    cost = 3 * nanoseconds_per_cell(joiner)
    workers = min(team_for(call, cells * cost).size, max(len(pieces), 1))
    scratch = _Scratch(
        allocate(call, (workers, BLOCK, FIELDS), np.int64),
        allocate_blocks(call, workers, BLOCK, stride, tape),
        allocate(call, (workers, BLOCK * columns), tape),
        allocate_blocks(call, workers, BLOCK, spread(min(classes, _CHUNK), tape), tape),
        allocate_blocks(call, workers, BLOCK, stride, tape),
    )
    rows = classes if needs_weight else 0
    slot_size = (rows + prefixes) * stride + len(output.bias.data)
    each = 1 if workers == 1 else max(1, _SLOT_BYTES // (workers * slot_size * tape.itemsize))
    count = min(workers * each, max(len(pieces), 1))
    slots = _Slots(
        allocate_blocks(call, count, rows, stride, tape),
        allocate(call, (count, len(output.bias.data)), tape),
        allocate(call, (count, prefixes, columns), tape),
    )
    team = Team(call, workers, cells * cost * count / max(len(pieces), 1))
    adders = team_for(call, 0.2 * count * slot_size)
    for first in range(0, len(pieces), count):
        some = pieces[first : first + count]
        run(team, _go_back, len(some), some, given, scratch, slots, out.encoded)
        run(adders, _add_slots, task_count(adders, classes), some, batch, slots, out)


@inline
def _pack_chunk(task: Task, weight: HostArray, panels: HostArray) -> None:
    first, width = task.number * _CHUNK, weight.shape[1]
    size, out = min(_CHUNK, len(weight) - first), panels[first * whole_panels(width, weight) :]
    pack(flat(weight), first * width, width, size, width, out, size)


@inline
def _go_back(
    task: Task,
    pieces: HostArray,
    given: _Given,
    scratch: _Scratch,
    slots: _Slots,
    d_encoded: HostArray,
) -> None:
    piece, slot, worker, batch = pieces[task.number], task.number, task.worker, given.batch
    grid, weight = grid_of(batch, piece[UTTERANCE]), given.weights[piece[UTTERANCE]]
    slots.weight.data[slot] = slots.bias[slot] = slots.predicted[slot, : grid.prefixes] = 0
    first = piece[FIRST] * grid.prefixes
    last = piece[LAST] * grid.prefixes
    room = scratch.lists[worker]
    hidden, d_hidden = scratch.hidden.data[worker], scratch.d_hidden.data[worker]
    while first < last:
        count, first = list_cells(grid, first, last, given.tape, batch.least_share, room)
        if count:
            cells, d_predicted = room[:count], slots.predicted[slot]
            fill_hidden(given.joiner, grid, cells, hidden)
            _through_output(task, cells, weight, given, scratch, slots)
            _through_activation(given.joiner, grid, cells, hidden, d_hidden, d_encoded, d_predicted)
            poll(task, 3 * count * nanoseconds_per_cell(given.joiner))


@inline
def _through_output(
    task: Task, cells: HostArray, weight: float, given: _Given, scratch: _Scratch, slots: _Slots
) -> None:
    """From the cells' hidden rows to their gradient, adding to the slot's weight and bias."""
    slot, worker, count, tape = task.number, task.worker, len(cells), given.tape
    classes, width = given.joiner.weight.shape
    columns, needs_weight = whole_panels(width, tape), len(slots.weight.starts) > 0
    hidden, d_hidden = rows_of(scratch.hidden, worker, 0), rows_of(scratch.d_hidden, worker, 0)
    slopes, by_cell = scratch.slopes.data[worker], rows_of(scratch.slopes, worker, 0)
    by_class = Rows(by_cell.data, given.class_starts, 0)
    hidden_panels = scratch.hidden_panels[worker]
    if needs_weight:
        pack(hidden.data, 0, spread(width, tape), count, columns, hidden_panels, count)
    for first in range(0, classes, _CHUNK):
        size = min(_CHUNK, classes - first)
        padded = whole_panels(size, tape)
        fill_logits(given.output, hidden, count, first, padded, by_cell)
        for i in range(count):
            row = slopes[i, :padded]
            fill_slopes(row, first, cells[i], given.batch.blank, tape, weight, row)
        _add_columns(slopes[:count], slots.bias[slot, first : first + padded])
        start, panels = d_hidden if first else given.zeros, given.panels[first * columns :]
        multiply(d_hidden, start, by_cell, 1, panels, count, size, leading(columns))
        if needs_weight:
            sums, step = rows_of(slots.weight, slot, first), slopes.shape[1]
            multiply(sums, sums, by_class, step, hidden_panels, size, count, leading(columns))


@inline
def _add_columns(block: HostArray, sums: HostArray) -> None:
    for at in range(0, len(sums), 2 * lanes(sums)):
        total = load_two(block[0], at)
        for row in range(1, len(block)):
            total += load_two(block[row], at)
        store(sums, at, load_two(sums, at) + total)


@subroutine
def _through_activation(
    joiner: Joiner,
    grid: Grid,
    cells: HostArray,
    hidden: HostArray,
    d_hidden: HostArray,
    d_encoded: HostArray,
    d_predicted: HostArray,
) -> None:
    """Add each cell's gradient to its frame's and its prefix's."""
    width = d_encoded.shape[1]
    for i in range(len(cells)):
        frame, prefix = d_encoded[grid.first_frame + cells[i, FRAME]], d_predicted[cells[i, PREFIX]]
        for at in range(0, width, 2 * lanes(hidden)):
            value, slope = load_two(hidden[i], at), load_two(d_hidden[i], at)
            slope = slope * fma(-value, value, 1) if joiner.is_tanh else where(value <= 0, 0, slope)
            store(frame, at, load_two(frame, at, width - at) + slope, width - at)
            store(prefix, at, load_two(prefix, at) + slope)


@inline
def _add_slots(task: Task, pieces: HostArray, batch: Batch, slots: _Slots, out: Gradients) -> None:
    low, high = span(task, len(out.bias))
    for row in range(low, high if len(slots.weight.starts) else low):
        for slot in range(len(pieces)):
            _add(slots.weight.data[slot, row], out.weight[row])
    for slot in range(len(pieces)):
        _add(slots.bias[slot, low:], out.bias[low:high])
        grid = grid_of(batch, pieces[slot, UTTERANCE])
        first, last = span(task, grid.prefixes)
        for prefix in range(first, last):
            _add(slots.predicted[slot, prefix], out.predicted[grid.first_prefix + prefix])


@inline
def _add(part: HostArray, total: HostArray) -> None:
    for at in range(0, len(total), lanes(total)):
        count = len(total) - at
        store(total, at, load(total, at, count) + load(part, at, count), count)
