"""The forward time loop.

A run goes through its steps in *chunks* of a few dozen rows. The input product of a chunk is done
in one piece, ahead of its steps, so a thin group still fills the tile.
"""

from typing import Any, NamedTuple

import numpy as np

from nopad.cpu import memory
from nopad.cpu.bfloat16 import fill_pairs, pairs_or
from nopad.cpu.crew import NO_PART, Crew, first_part, new_boards, next_part
from nopad.cpu.gemm import Columns, Rows, multiply, panel_width
from nopad.cpu.jit import Pinned, inline, subroutine
from nopad.cpu.launch import Task, kernel, span
from nopad.cpu.packing import clear, copy, flat
from nopad.cpu.simd import lanes, load, store
from nopad.cpu.threads import Team
from nopad.ops.rnn.cpu.cells import close_row, open_row
from nopad.ops.rnn.cpu.layout import (
    GRU_RESET_AFTER,
    GRU_RESET_BEFORE,
    LSTM_PROJECTED,
    Layout,
    Span,
    row_stride,
    tape_width,
)
from nopad.ops.rnn.cpu.plan import Groups, make_plan
from nopad.ops.rnn.cpu.runs import (
    Run,
    count_live,
    move_states,
    row_of,
    run_of,
    units_of,
)
from nopad.ops.rnn.cpu.weights import Packed
from nopad.tensors.arrays import HostArray

_CHUNK_ROWS = 96
_ROW, _X_AT, _RECORD_AT, _STATE_AT, _PAIRS_AT, _ZERO = range(6)  # a worker's index vectors


class _Scratch(NamedTuple):
    records: HostArray  # the tape, or else a chunk per slot
    taped: bool
    # (slots, 2, sequences, width). Steps write the two in turn, as a crew still reads the last.
    states: HostArray
    indices: HostArray  # (workers, 6, the most rows in a chunk)
    boards: HostArray
    pairs: HostArray | None  # for bfloat16 weights: the left operands, rounded


class Workspace:
    """The plan and the scratch memory for one batch. It serves the layers in turn."""

    def __init__(
        self, layout: Layout, offsets: HostArray, dtype: Any, taped: bool, widest_pairs: int = 0
    ) -> None:
        """`widest_pairs` is the greatest depth of any bfloat16 weights."""
        self._plan = plan = make_plan(layout, offsets, panel_width(dtype), backward=False)
        rows, itemsize = int(offsets[-1]), dtype.itemsize
        capacity = max(min(_CHUNK_ROWS, rows), plan.largest)
        if taped:
            shape = layout.directions * rows, tape_width(layout, itemsize)
        else:
            shape = plan.slots * capacity, row_stride(layout.saved, itemsize)
        self.records = memory.empty(shape, dtype, align_from=0)
        stride = row_stride(layout.state_width, itemsize)
        states = memory.empty((plan.slots, 2, plan.largest, stride), dtype, align_from=0)
        indices = np.zeros((plan.team.size, 6, capacity), np.int64)
        indices[:, _STATE_AT] = np.arange(0, capacity * stride, stride)
        boards = new_boards(plan.runs, plan.groups.crew)
        pairs = None
        if widest_pairs:
            stride = row_stride(widest_pairs, itemsize)
            pairs = memory.empty(plan.team.size * capacity * stride, np.int32, align_from=0)
            indices[:, _PAIRS_AT] = np.arange(0, len(pairs), stride).reshape(len(indices), capacity)
        self._scratch = _Scratch(self.records, taped, states, indices, boards, pairs)

        # A stream calls `run` at every step, so all that can be is settled here.
        width = layout.directions * layout.outputs
        self._new_y = memory.allocator((rows, width), dtype)
        self._no_cells = np.empty((rows, 0), dtype)
        self._kernel, self._tasks = Pinned(_run_forward), plan.runs * plan.groups.crew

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
        team, _, windows, groups, _, _ = self._plan
        outputs = self._new_y(), self._no_cells
        if with_cells:
            outputs = outputs[0], memory.empty((len(x), layout.directions * layout.hidden), x.dtype)
        for window in range(windows):
            if groups.crew > 1:
                self._scratch.boards.fill(0)
            place = layer, (window, windows)
            args = layout, weights, groups, self._scratch, place, x, outputs, initial, final
            team.run(self._kernel.call, self._tasks, *args)
            initial = final
        return outputs


class _Step(NamedTuple):
    """The live rows of one step."""

    live: int
    rows: HostArray
    gates: Rows
    old: Rows
    new: Rows
    pairs: Rows
    zeros: HostArray
    is_odd: bool


@kernel
def _run_forward(
    task: Task,
    layout: Layout,
    weights: Packed,
    groups: Groups,
    scratch: _Scratch,
    place: tuple[int, tuple[int, int]],
    x: HostArray,
    outputs: tuple[HostArray, HostArray],
    initial: tuple[HostArray, HostArray],
    final: tuple[HostArray, HostArray],
) -> None:
    layer, window = place
    run = run_of(task, layout, groups, window, scratch.boards)
    crew, indices, states = run.crew, scratch.indices[task.worker], scratch.states[run.slot]
    own, job = layer * layout.directions + run.direction, (layout, weights, run, scratch, outputs)
    goal = move_states(layout, run, 0, (initial[0][own], initial[1][own]), states, True)
    step = run.first_step
    while step < run.last_step:
        end, count = _list_rows(run, scratch, indices, x, step)
        goal += crew.size
        part = first_part(crew, goal)
        while part != NO_PART:
            rows, units = (0, count), units_of(part, groups.slices, layout.block, x)
            if groups.slices == 1:
                rows = span(Task(part, crew.size, 0), count)
            _project(layout, weights, run, x, scratch, indices, rows, units)
            part = next_part(crew, goal, part)
        if groups.slices == crew.size:
            goal = _run_steps(job, crew, goal, indices, step, end)
        else:  # the steps are too short to share, so they are all one part of one phase
            goal += crew.size
            part = first_part(crew, goal)
            while part != NO_PART:
                if part == 0:
                    _run_steps(job, Crew(crew.board, 0, 1), 0, indices, step, end)
                part = next_part(crew, goal, part)
        step = end
    move_states(layout, run, goal, (final[0][own], final[1][own]), states, False)


@inline
def _list_rows(
    run: Run, scratch: _Scratch, indices: HostArray, x: HostArray, step: int
) -> tuple[int, int]:
    """Fill the index vectors for the chunk that starts at `step`. Return its end, and its rows."""
    count, capacity = 0, indices.shape[1]
    while step < run.last_step:
        live = count_live(run, step)
        if count + live > capacity:
            break
        for i in range(live):
            row = row_of(run, i, step)
            record = run.direction * len(x) + row if scratch.taped else run.slot * capacity + count
            indices[_ROW, count] = row
            indices[_X_AT, count] = row * x.shape[1]
            indices[_RECORD_AT, count] = record * scratch.records.shape[1]
            count += 1
        step += 1
    return step, count


@inline
def _multiply(
    c: Rows,
    start: Rows,
    a: tuple[Rows, Rows],
    b: HostArray,
    rows: int,
    depth: int,
    columns: Columns,
) -> None:
    """`a` is the left operand, and room for its bfloat16 copy if `b` needs one."""
    plain, pairs = a
    depth = fill_pairs(pairs, plain, rows, depth)
    multiply(c, start, pairs_or(pairs, plain), 1, b, rows, depth, columns)


@inline
def _project(
    layout: Layout,
    weights: Packed,
    run: Run,
    x: HostArray,
    scratch: _Scratch,
    indices: HostArray,
    rows: tuple[int, int],
    units: Span,
) -> None:
    """Start the gates of some of a chunk: the bias plus the input product."""
    x_at, record_at = indices[_X_AT][rows[0] : rows[1]], indices[_RECORD_AT][rows[0] :]
    records, bias = flat(scratch.records), Rows(weights.vectors[run.direction], indices[_ZERO], 0)
    if layout.inputs:
        gates, packed = Rows(records, record_at, 0), weights.input[run.direction]
        columns = Columns(units[0], units[1], layout.gates, layout.block, False)
        source, pairs = Rows(flat(x), x_at, 0), Rows(scratch.pairs, indices[_PAIRS_AT], 0)
        _multiply(gates, bias, (source, pairs), packed, len(x_at), layout.inputs, columns)
        return
    for i in range(len(x_at)):
        for gate in range(layout.gates):
            at = x_at[i] + (run.direction * layout.gates + gate) * layout.hidden
            for j in range(units[0], units[1], lanes(x)):
                column = gate * layout.block + j
                given = load(x, at + j, layout.hidden - j)
                store(records, record_at[i] + column, load(bias.data, column) + given)


@subroutine
def _run_steps(job: Any, crew: Crew, goal: int, indices: HostArray, first: int, last: int) -> int:
    """Run the steps of a chunk, and return the crew's goal after them."""
    layout, weights, run, scratch, outputs = job
    records, states = flat(scratch.records), scratch.states[run.slot]
    done, pairs = 0, Rows(scratch.pairs, indices[_PAIRS_AT], 0)
    for number in range(first, last):
        live, parity = count_live(run, number), number & 1
        old = Rows(flat(states[parity]), indices[_STATE_AT], 0)
        new = Rows(flat(states[1 - parity]), indices[_STATE_AT], 0)
        gates = Rows(records, indices[_RECORD_AT][done:], 0)
        step = _Step(
            live, indices[_ROW][done:], gates, old, new, pairs, indices[_ZERO], parity == 1
        )
        for stage in range(layout.stages):
            goal += crew.size
            part = first_part(crew, goal)
            while part != NO_PART:
                units = units_of(part, crew.size, layout.block, records)
                out_units = units_of(part, crew.size, layout.out_block, records)
                if stage == 0:
                    _open(layout, weights, run.direction, step, units)
                if stage == layout.stages - 1:
                    if layout.cell >= LSTM_PROJECTED:
                        _close(layout, weights, run.direction, step, out_units)
                    _emit(layout, run.direction, step, units, out_units, scratch, outputs)
                part = next_part(crew, goal, part)
        done += live
    return goal


@inline
def _open(layout: Layout, weights: Packed, direction: int, step: _Step, units: Span) -> None:
    gates, old, new, packed = step.gates, step.old, step.new, weights.recurrent[direction]
    columns = Columns(units[0], units[1], layout.recurrent_gates, layout.block, step.is_odd)
    _multiply(gates, gates, (old, step.pairs), packed, step.live, layout.outputs, columns)
    for i in range(step.live):
        record, at = gates.data[gates.at[i] :], old.at[i]
        open_row(layout, weights.vectors[direction], record, old.data[at:], new.data[at:], units)


@inline
def _close(layout: Layout, weights: Packed, direction: int, step: _Step, units: Span) -> None:
    gates, old, new = step.gates, step.old, step.new
    # The GRU that resets first adds to its n. The others fill a block from its bias.
    source = old if layout.cell == GRU_RESET_AFTER else Rows(gates.data, gates.at, layout.aux)
    shift = layout.aux if layout.cell == GRU_RESET_AFTER else layout.projected
    out = Rows(gates.data, gates.at, shift)
    start = Rows(weights.vectors[direction], step.zeros, shift)
    if layout.cell == GRU_RESET_BEFORE:
        out = start = Rows(gates.data, gates.at, 2 * layout.block)
    columns = Columns(units[0], units[1], 1, 0, step.is_odd)
    packed = weights.second[direction]
    _multiply(out, start, (source, step.pairs), packed, step.live, layout.hidden, columns)
    for i in range(step.live):
        at = old.at[i]
        close_row(layout, gates.data[gates.at[i] :], old.data[at:], new.data[at:], units)


@inline
def _emit(
    layout: Layout,
    direction: int,
    step: _Step,
    units: Span,
    out_units: Span,
    scratch: _Scratch,
    outputs: tuple[HostArray, HostArray],
) -> None:
    """Write a step's results, and to the tape the state from which it started."""
    (y, cells), (first_c, last_c), (first_h, last_h) = outputs, units, out_units
    for i in range(step.live):
        h_at, c_at = step.new.at[i] + first_h, step.new.at[i] + layout.out_block + first_c
        place = step.rows[i] * layout.directions + direction
        count = min(last_h, layout.outputs) - first_h
        copy(step.new.data, h_at, y, place * layout.outputs + first_h, count)
        if cells.shape[1]:
            count = min(last_c, layout.hidden) - first_c
            copy(step.new.data, c_at, cells, place * layout.hidden + first_c, count)
        if scratch.taped:
            if first_h == 0 < last_h:  # even the padding of an operator's result must be repeatable
                used = layout.saved + layout.state_width
                clear(step.gates.data, step.gates.at[i] + used, scratch.records.shape[1] - used)
            shift = step.gates.at[i] + layout.saved - step.old.at[i]
            copy(step.old.data, h_at, step.gates.data, shift + h_at, last_h - first_h)
            if layout.state_width > layout.out_block:
                copy(step.old.data, c_at, step.gates.data, shift + c_at, last_c - first_c)
