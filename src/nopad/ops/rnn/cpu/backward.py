"""The backward time loop, which turns the tape into a gradient record for every row."""

from typing import NamedTuple

import numpy as np

from nopad.cpu import memory
from nopad.cpu.crew import NO_PART, first_part, new_boards, next_part
from nopad.cpu.gemm import Columns, Rows, multiply, panel_width
from nopad.cpu.jit import inline
from nopad.cpu.launch import Task, kernel
from nopad.cpu.packing import flat
from nopad.cpu.simd import lanes, load, store
from nopad.ops.rnn.cpu.cell_gradients import close_row, open_row
from nopad.ops.rnn.cpu.layout import GRU_RESET_AFTER, LSTM_PROJECTED, Layout, Span, row_stride
from nopad.ops.rnn.cpu.plan import Groups, make_plan
from nopad.ops.rnn.cpu.runs import count_live, move_states, row_of, run_of, units_of
from nopad.ops.rnn.cpu.weights import Packed
from nopad.tensors.arrays import HostArray

_ROW, _RECORD_AT, _STATE_AT, _ZERO = range(4)  # a worker's index vectors


class _Scratch(NamedTuple):
    carries: HostArray  # (slots, 1, sequences, width): the gradients of h and c
    indices: HostArray  # (workers, 4, sequences)
    boards: HostArray


def gradient_records(
    layout: Layout,
    weights: Packed,
    offsets: HostArray,
    tape: HostArray,
    d_outputs: tuple[HostArray, HostArray],
    d_state: tuple[HostArray, HostArray],
) -> HostArray:
    """Return `(directions, rows, width)` gradient records.

    Args:
        d_outputs: The gradients of y and of the cell states. One with no columns counts as zero.
        d_state: The gradients of the final h and c, which become those of the initial ones.
    """
    dtype = tape.dtype
    plan = make_plan(layout, offsets, panel_width(dtype), backward=True)
    width = row_stride(weights.vectors.shape[1], dtype.itemsize)
    records = memory.empty((*tape.shape[:2], width), dtype)
    stride = row_stride(layout.state_width, dtype.itemsize)
    carries = memory.empty((plan.slots, 1, plan.largest, stride), dtype, align_from=0)
    indices = np.zeros((plan.team.size, 4, plan.largest), np.int64)
    indices[:, _STATE_AT] = np.arange(0, plan.largest * stride, stride)
    for window in reversed(range(plan.windows)):
        scratch = _Scratch(carries, indices, new_boards(plan.runs, plan.groups.crew))
        args = layout, weights, plan.groups, scratch, (window, plan.windows), tape, d_outputs
        plan.team.run(_run_backward, plan.runs * plan.groups.crew, *args, d_state, records)
    return records


class _Step(NamedTuple):
    """The live rows of one step."""

    live: int
    rows: HostArray
    tape: HostArray
    gates: Rows  # their gradient records
    carry: Rows
    zeros: Rows
    is_odd: bool


@kernel
def _run_backward(
    task: Task,
    layout: Layout,
    weights: Packed,
    groups: Groups,
    scratch: _Scratch,
    window: tuple[int, int],
    tapes: HostArray,
    d_outputs: tuple[HostArray, HostArray],
    d_state: tuple[HostArray, HostArray],
    records: HostArray,
) -> None:
    run = run_of(task, layout, groups, window, scratch.boards)
    crew, direction = run.crew, run.direction
    carries, indices = scratch.carries[run.slot], scratch.indices[task.worker]
    own_state = d_state[0][direction], d_state[1][direction]
    gates = Rows(flat(records[direction]), indices[_RECORD_AT], 0)
    carry = Rows(flat(carries), indices[_STATE_AT], 0)
    zeros = Rows(weights.vectors[direction], indices[_ZERO], 0)
    goal = move_states(layout, run, 0, own_state, carries, True)
    for number in range(run.last_step - 1, run.first_step - 1, -1):
        live, is_odd = count_live(run, number), number & 1 == 1
        for i in range(live):
            indices[_ROW, i] = row_of(run, i, number)
            indices[_RECORD_AT, i] = indices[_ROW, i] * records.shape[2]
        step = _Step(live, indices[_ROW], tapes[direction], gates, carry, zeros, is_odd)
        for stage in range(layout.stages + 1):
            goal += crew.size
            part = first_part(crew, goal)
            while part != NO_PART:
                units = units_of(part, crew.size, layout.block, records)
                out_units = units_of(part, crew.size, layout.out_block, records)
                if stage == 0:
                    _open(layout, direction, step, units, out_units, d_outputs)
                if stage == layout.stages - 1 and layout.cell != GRU_RESET_AFTER:
                    _close(layout, weights, direction, step, units)
                if stage == layout.stages:
                    _step_back(layout, weights, direction, step, out_units)
                part = next_part(crew, goal, part)
    move_states(layout, run, goal, own_state, carries, False)


@inline
def _add(source: HostArray, at: int, size: int, carry: HostArray, units: Span) -> None:
    for j in range(units[0], units[1], lanes(carry)):
        store(carry, j, load(carry, j) + load(source, at + j, size - j))


@inline
def _open(
    layout: Layout,
    direction: int,
    step: _Step,
    units: Span,
    out_units: Span,
    d_outputs: tuple[HostArray, HostArray],
) -> None:
    d_y, d_cells = d_outputs
    for i in range(step.live):
        carry, row = step.carry.data[step.carry.at[i] :], step.rows[i]
        place = row * layout.directions + direction
        if d_y.shape[1]:
            _add(d_y, place * layout.outputs, layout.outputs, carry, out_units)
        if d_cells.shape[1]:
            _add(d_cells, place * layout.hidden, layout.hidden, carry[layout.out_block :], units)
        if layout.cell >= LSTM_PROJECTED:
            out = step.gates.data[step.gates.at[i] :]
            open_row(layout, step.tape[row], carry, out, out_units)


@inline
def _close(layout: Layout, weights: Packed, direction: int, step: _Step, units: Span) -> None:
    gates, carry = step.gates, step.carry
    if layout.cell >= LSTM_PROJECTED:
        shift = layout.projected if layout.cell == LSTM_PROJECTED else 2 * layout.block
        out, source = Rows(gates.data, gates.at, layout.aux), Rows(gates.data, gates.at, shift)
        packed, columns = weights.second[direction], Columns(units[0], units[1], 1, 0, step.is_odd)
        multiply(out, step.zeros, source, 1, packed, step.live, layout.out_block, columns)
    for i in range(step.live):
        record, own = step.tape[step.rows[i]], carry.data[carry.at[i] :]
        close_row(layout, step.zeros.data, record, own, gates.data[gates.at[i] :], units)


@inline
def _step_back(layout: Layout, weights: Packed, direction: int, step: _Step, units: Span) -> None:
    """Take the gates' gradients to the previous h."""
    gates, carry, n = step.gates, step.carry, layout.block
    columns = Columns(units[0], units[1], 1, 0, step.is_odd)
    if layout.cell == GRU_RESET_AFTER:
        source = Rows(gates.data, gates.at, layout.aux)
        multiply(carry, carry, source, 1, weights.second[direction], step.live, n, columns)
    start = carry if layout.cell >= GRU_RESET_AFTER else step.zeros  # only a GRU keeps part of h
    depth = layout.recurrent_gates * n
    multiply(carry, start, gates, 1, weights.recurrent[direction], step.live, depth, columns)
