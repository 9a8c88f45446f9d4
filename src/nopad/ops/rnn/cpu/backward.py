"""The backward time loop, which turns the tape into a gradient record for every row."""

from typing import NamedTuple

import numpy as np

from nopad.cpu.formats import room_for
from nopad.cpu.gemm import Columns, Rows, row_stride
from nopad.cpu.jit import call_routine, inline
from nopad.cpu.runtime.call import Call, allocate, allocate_zeros
from nopad.cpu.runtime.crew import NO_PART, first_part, next_part
from nopad.cpu.runtime.scheduler import Task, poll, run
from nopad.cpu.simd import flat
from nopad.ops.rnn.cpu.forward import Batch, Engine
from nopad.ops.rnn.cpu.layout import GRU_RESET_AFTER, LSTM_PROJECTED, Layout, Span
from nopad.ops.rnn.cpu.operands import product
from nopad.ops.rnn.cpu.plan import Plan, make_plan
from nopad.ops.rnn.cpu.pointwise import Step
from nopad.ops.rnn.cpu.runs import count_live, length_of, move_states, row_of, run_of, units_of
from nopad.ops.rnn.cpu.weights import Packed
from nopad.tensors.arrays import HostArray

_PLACE, _RECORD_AT, _TAPE_AT, _STATE_AT, _ROOM_AT, _ZERO = range(6)  # a worker's index vectors


class _Scratch(NamedTuple):
    records: HostArray
    carries: HostArray  # (slots, 1, sequences, width): the gradients of h and c
    indices: HostArray  # (workers, 6, sequences)
    room: HostArray  # for the left operands, in the format of the weights


@inline
def gradient_records(call: Call, engine: Engine, weights: Packed, batch: Batch) -> HostArray:
    """Return `(directions, rows, width)` gradient records.

    `batch` has the gradients of y, of the cell states and of the final state, each empty if it is
    zero. It gets those of the initial state.
    """
    layout, x = engine.layout, batch.x
    width = row_stride(layout.saved + 3 * layout.block * layout.peepholes, x.itemsize)
    records = allocate(call, (layout.directions, len(x), width), x)
    if len(batch.offsets) > 1:
        team, plan = make_plan(call, engine.costs, batch.offsets)
        stride = row_stride(layout.state_width, x.itemsize)
        carries = allocate(call, (plan.slots, 1, plan.largest, stride), x)
        indices = allocate_zeros(call, (team.size, 6, plan.largest), np.int64)
        room_stride = room_for(max(layout.aux, layout.out_block), engine.words)
        room = allocate(call, (team.size, plan.largest, room_stride), engine.words)
        scratch = _Scratch(records, carries, indices, room)
        run(team, _run_task, len(plan.boards) * plan.crew, engine, weights, batch, plan, scratch)
    return records


@inline
def _run_task(
    task: Task, engine: Engine, weights: Packed, batch: Batch, plan: Plan, scratch: _Scratch
) -> None:
    layout, (first_stage, second_stage), x = engine.layout, engine.stages, batch.x
    own = run_of(task, layout, plan)
    crew, direction = own.crew, own.direction
    carries, indices = scratch.carries[own.slot], scratch.indices[task.worker]
    gates = Rows(flat(scratch.records[direction]), indices[_RECORD_AT], 0)
    tape = Rows(flat(batch.tape[direction]), indices[_TAPE_AT], 0)
    carry, vectors = Rows(flat(carries), indices[_STATE_AT], 0), weights.vectors[direction]
    zeros, blocks = Rows(vectors, indices[_ZERO], 0), (layout.out_block, layout.state_width)
    recurrent, second = weights.matrices[1][direction], weights.matrices[2][direction]
    room = Rows(flat(scratch.room[task.worker]), indices[_ROOM_AT], 0)

    goal = move_states(own, 0, batch.final, 0, carries, blocks, True)
    for number in range(length_of(own, 0) - 1, -1, -1):
        live, is_odd = count_live(own, number), number & 1 == 1
        for i in range(live):
            row = row_of(own, i, number)
            indices[_PLACE, i] = row * layout.directions + direction
            indices[_RECORD_AT, i] = row * scratch.records.shape[2]
            indices[_TAPE_AT, i] = row * batch.tape.shape[2]
            indices[_STATE_AT, i] = i * carries.shape[2]
            indices[_ROOM_AT, i] = i * scratch.room.shape[2]
        places = indices[_PLACE, :live]
        step = Step(places, gates, tape, carry, flat(batch.y), flat(batch.cells), vectors, True)
        for stage in range(layout.stages + 1):
            goal += crew.size
            part = first_part(crew, goal)
            while part != NO_PART:
                units = units_of(part, crew.size, layout.block, x)
                out_units = units_of(part, crew.size, layout.out_block, x)
                if stage == 0 and first_stage:
                    call_routine(first_stage, layout, step, out_units)
                if stage == layout.stages - 1 and second_stage:
                    if first_stage:
                        _second_product(layout, step, zeros, second, room, units, is_odd)
                    call_routine(second_stage, layout, step, units)
                if stage == layout.stages:
                    _step_back(layout, step, zeros, (recurrent, second), room, out_units, is_odd)
                part = next_part(crew, goal)
        poll(task, live * plan.row_nanoseconds)
    move_states(own, goal, batch.initial, 0, carries, blocks, False)


@inline
def _second_product(
    layout: Layout,
    step: Step,
    zeros: Rows,
    packed: HostArray,
    room: Rows,
    units: Span,
    is_odd: bool,
) -> None:
    gates, columns = step.records, Columns(units[0], units[1], 1, 0, is_odd)
    shift = layout.projected if layout.cell == LSTM_PROJECTED else 2 * layout.block
    out, source = Rows(gates.data, gates.at, layout.aux), Rows(gates.data, gates.at, shift)
    product(out, zeros, source, packed, len(step.places), layout.out_block, columns, room)


@inline
def _step_back(
    layout: Layout,
    step: Step,
    zeros: Rows,
    packed: tuple[HostArray, HostArray],
    room: Rows,
    units: Span,
    is_odd: bool,
) -> None:
    """Take the gates' gradients to the previous h."""
    gates, carry, live, n = step.records, step.new, len(step.places), layout.block
    columns = Columns(units[0], units[1], 1, 0, is_odd)
    if layout.cell == GRU_RESET_AFTER:
        from_n = Rows(gates.data, gates.at, layout.aux)
        product(carry, carry, from_n, packed[1], live, n, columns, room)
    start = carry if layout.cell >= GRU_RESET_AFTER else zeros  # only a GRU keeps part of h
    product(carry, start, gates, packed[0], live, layout.recurrent_gates * n, columns, room)
