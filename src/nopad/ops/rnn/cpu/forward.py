"""The forward time loop.

A run goes through its steps in *chunks* of a few dozen rows. The input product of a chunk is done
in one piece, ahead of its steps, so a thin group still fills the tile. Threads that have no run of
their own do that product for the slow runs, some chunks ahead, through a ring of records.
"""

from typing import Any, NamedTuple

import numpy as np

from nopad.cpu import memory
from nopad.cpu.atomics import LINE, exchange, read, relax, replace_if
from nopad.cpu.gemm import Rows, multiply
from nopad.cpu.jit import inline
from nopad.cpu.launch import Task, kernel
from nopad.cpu.packing import copy, flat
from nopad.cpu.simd import lanes, load, store
from nopad.cpu.threads import Team
from nopad.ops.rnn.cpu.cells import close_row, open_row
from nopad.ops.rnn.cpu.layout import (
    GRU_RESET_AFTER,
    GRU_RESET_BEFORE,
    LSTM_PROJECTED,
    Layout,
    row_stride,
    tape_width,
)
from nopad.ops.rnn.cpu.plan import (
    Groups,
    count_live,
    fetch_states,
    length_of,
    make_plan,
    return_states,
    row_of,
)
from nopad.ops.rnn.cpu.weights import Packed
from nopad.tensors.arrays import HostArray

_CHUNK_ROWS, _SHARED_CHUNK_ROWS = 96, 24
_RING = 6
_CLAIMED, _CONSUMED, _READY = range(3)  # a run's counters of chunks; _READY has one per ring slot
_ROW, _X_AT, _RECORD_AT, _STATE_AT, _ZERO = range(5)  # a worker's index vectors


class _Scratch(NamedTuple):
    records: HostArray  # the tape, or else a chunk per worker followed by a ring per slow run
    taped: bool
    states: HostArray  # (workers, sequences, width)
    indices: HostArray  # (workers, 5, the most rows in a chunk)
    progress: HostArray  # (runs, LINE)
    slow_runs: int
    chunk_rows: int


class Workspace:
    """The plan and the scratch memory for one batch. It serves the layers in turn."""

    def __init__(self, layout: Layout, offsets: HostArray, dtype: Any, taped: bool) -> None:
        self._plan = plan = make_plan(layout, offsets, layout.inputs)
        workers, rows, itemsize = plan.team.size, int(offsets[-1]), dtype.itemsize
        chunk_rows = _SHARED_CHUNK_ROWS if plan.slow_runs else _CHUNK_ROWS
        capacity = max(min(chunk_rows, rows), plan.largest)
        if taped:
            shape = layout.directions * rows, tape_width(layout, itemsize)
        else:
            shape = (
                (workers + _RING * plan.slow_runs) * capacity,
                row_stride(layout.saved, itemsize),
            )
        self.records = memory.empty(shape, dtype)
        state_stride = row_stride(layout.state_width, itemsize)
        states = memory.empty((workers, plan.largest, state_stride), dtype)
        indices = np.zeros((workers, 5, capacity), np.int64)
        indices[:, _STATE_AT] = np.arange(0, capacity * state_stride, state_stride)
        progress = np.empty((plan.runs, LINE), np.int64)
        self._scratch = _Scratch(
            self.records, taped, states, indices, progress, plan.slow_runs, chunk_rows
        )
        helpers = min(workers - plan.slow_runs, (_RING - 1) * plan.slow_runs)
        self._tasks = plan.runs + helpers

    def is_outdated(self) -> bool:
        """Whether the thread count has changed since this was planned."""
        return Team(self._plan.nanoseconds).size != self._plan.team.size

    def run(
        self,
        layout: Layout,
        weights: Packed,
        x: HostArray,
        layer: int,
        initial: tuple[HostArray, HostArray],
        final: tuple[HostArray, HostArray],
        with_cells: bool,
    ) -> tuple[HostArray, HostArray]:
        """Return y and the cell states, and write this layer's part of `final`."""
        plan, scratch, rows = self._plan, self._scratch, len(x)
        y = memory.empty((rows, layout.directions * layout.outputs), x.dtype)
        cells = memory.empty((rows, layout.directions * layout.hidden * with_cells), x.dtype)
        for window in plan.windows:
            scratch.progress.fill(0)
            args = layout, weights, plan.groups, scratch, window, x, y, cells, layer, initial, final
            plan.team.run(_run_forward, self._tasks, *args)
            initial = final
        return y, cells


class _Run(NamedTuple):
    """What stays the same through one task."""

    groups: Groups
    members: HostArray
    direction: int
    backwards: bool
    last_step: int
    indices: HostArray


@kernel
def _run_forward(
    task: Task,
    layout: Layout,
    weights: Packed,
    groups: Groups,
    scratch: _Scratch,
    window: tuple[int, int],
    x: HostArray,
    y: HostArray,
    cells: HostArray,
    layer: int,
    initial: tuple[HostArray, HostArray],
    final: tuple[HostArray, HostArray],
) -> None:
    runs = len(scratch.progress)
    is_helper = task.number >= runs
    number = (task.number - runs) % scratch.slow_runs if is_helper else task.number
    group, direction = divmod(number, layout.directions)
    members = groups.order[groups.bounds[group] : groups.bounds[group + 1]]
    last = min(window[1], length_of(groups, members[0]))
    backwards = layout.reverse or direction == 1
    run = _Run(groups, members, direction, backwards, last, scratch.indices[task.worker])
    progress, states = scratch.progress[number], scratch.states[task.worker]
    ring, first_slot = 1, task.worker
    if number < scratch.slow_runs:
        ring, first_slot = _RING, len(scratch.states) + number * _RING

    own = layer * layout.directions + direction
    if not is_helper:
        fetch_states(layout, initial[0][own], initial[1][own], members, states)
    # Two cursors: the next chunk to run, and the next whose input product may be unclaimed.
    chunk = ahead = spins = 0
    step = ahead_step = window[0]
    while (ahead_step if is_helper else step) < last:
        if not is_helper and read(progress, _READY + chunk % ring) > chunk:
            end, _ = _list_rows(run, scratch, x, step, first_slot + chunk % ring)
            _run_steps(layout, weights, run, scratch, step, end, states, y, cells)
            step, chunk = end, chunk + 1
            exchange(progress, _CONSUMED, chunk)
        elif ahead_step < last and ahead < read(progress, _CONSUMED) + ring:
            ahead_step, count = _list_rows(run, scratch, x, ahead_step, first_slot + ahead % ring)
            if replace_if(progress, _CLAIMED, ahead, ahead + 1):
                _project(layout, weights, run, x, scratch.records, count)
                exchange(progress, _READY + ahead % ring, ahead + 1)
            ahead += 1
        else:
            relax(spins)
            spins += 1
    if not is_helper:
        return_states(layout, states, members, final[0][own], final[1][own])


@inline
def _list_rows(run: _Run, scratch: _Scratch, x: HostArray, step: int, slot: int) -> tuple[int, int]:
    """Fill the index vectors for the chunk that starts at `step`. Return its end, and its rows."""
    indices, count = run.indices, 0
    while step < run.last_step:
        live = count_live(run.groups, run.members, step)
        if count and count + live > scratch.chunk_rows:
            break
        for i in range(live):
            row = row_of(run.groups, run.members[i], step, run.backwards)
            in_tape, in_ring = run.direction * len(x) + row, slot * indices.shape[1] + count
            record = in_tape if scratch.taped else in_ring
            indices[_ROW, count] = row
            indices[_X_AT, count] = row * x.shape[1]
            indices[_RECORD_AT, count] = record * scratch.records.shape[1]
            count += 1
        step += 1
    return step, count


@inline
def _project(
    layout: Layout, weights: Packed, run: _Run, x: HostArray, records: HostArray, count: int
) -> None:
    """Start the gates of a chunk: the bias plus the input product."""
    x_at, record_at = run.indices[_X_AT], run.indices[_RECORD_AT]
    bias = Rows(weights.vectors[run.direction], run.indices[_ZERO], 0)
    if layout.inputs:
        gates, packed = Rows(flat(records), record_at, 0), weights.input[run.direction]
        multiply(gates, bias, Rows(flat(x), x_at, 0), 1, packed, count, layout.inputs, layout.aux)
        return
    for i in range(count):
        for gate in range(layout.gates):
            at = x_at[i] + (run.direction * layout.gates + gate) * layout.hidden
            for j in range(0, layout.block, lanes(x)):
                column = gate * layout.block + j
                given = load(x, at + j, layout.hidden - j)
                store(records, record_at[i] + column, load(bias.data, column) + given)


@inline
def _run_steps(
    layout: Layout,
    weights: Packed,
    run: _Run,
    scratch: _Scratch,
    first: int,
    last: int,
    states: HostArray,
    y: HostArray,
    cells: HostArray,
) -> None:
    records, direction, n = flat(scratch.records), run.direction, layout.block
    vectors, recurrent = weights.vectors[direction], weights.recurrent[direction]
    h = Rows(flat(states), run.indices[_STATE_AT], 0)
    done = 0
    for step in range(first, last):
        live = count_live(run.groups, run.members, step)
        at = run.indices[_RECORD_AT][done:]
        gates = Rows(records, at, 0)
        multiply(gates, gates, h, 1, recurrent, live, layout.outputs, layout.recurrent_gates * n)
        for i in range(live):
            if scratch.taped:
                copy(states[i], 0, records, at[i] + layout.saved, layout.state_width)
            open_row(layout, vectors, records[at[i] :], states[i])

        if layout.cell >= LSTM_PROJECTED:
            # The GRU that resets first adds to its n. The others fill a block from its bias.
            source = h if layout.cell == GRU_RESET_AFTER else Rows(records, at, layout.aux)
            shift = layout.aux if layout.cell == GRU_RESET_AFTER else layout.projected
            out, start = Rows(records, at, shift), Rows(vectors, run.indices[_ZERO], shift)
            if layout.cell == GRU_RESET_BEFORE:
                out = start = Rows(records, at, 2 * n)
            second = weights.second[direction]
            multiply(out, start, source, 1, second, live, layout.hidden, layout.out_block)
            for i in range(live):
                close_row(layout, records[at[i] :], states[i])

        for i in range(live):
            place = run.indices[_ROW, done + i] * layout.directions + direction
            copy(states[i], 0, y, place * layout.outputs, layout.outputs)
            if cells.shape[1]:
                copy(states[i], layout.out_block, cells, place * layout.hidden, layout.hidden)
        done += live
