"""The forward time loop.

A run goes through its steps in *chunks* of a few dozen rows. The input product of a chunk is done
in one piece, ahead of its steps, so a thin group still fills the tile.
"""

from typing import Any, NamedTuple

import numpy as np

from nopad.cpu.formats import room_for
from nopad.cpu.gemm import Columns, Rows, row_stride
from nopad.cpu.jit import call_routine, inline, routine, subroutine
from nopad.cpu.packing import clear
from nopad.cpu.runtime.call import Call, allocate, flush_denormals
from nopad.cpu.runtime.crew import NO_PART, Crew, first_part, next_part
from nopad.cpu.runtime.scheduler import Task, part_of, poll, run
from nopad.cpu.simd import flat, lanes, load, store
from nopad.ops.rnn.cpu.layout import GRU_RESET_AFTER, GRU_RESET_BEFORE, Layout, Span
from nopad.ops.rnn.cpu.plan import Costs, Plan, make_plan
from nopad.ops.rnn.cpu.pointwise import Step
from nopad.ops.rnn.cpu.rounding import Left, left_of, of_direction, product, words_of
from nopad.ops.rnn.cpu.runs import (
    Run,
    State,
    count_live,
    length_of,
    move_states,
    row_of,
    run_of,
    units_of,
)
from nopad.ops.rnn.cpu.weights import Packed
from nopad.tensors.arrays import HostArray

_CHUNK_ROWS = 96
# A worker's index vectors. Three are spare.
_PLACE, _X_AT, _RECORD_AT, _ROOM_AT, _STATE_AT, _ZERO, _SPARE = range(7)


class Engine(NamedTuple):
    """A layer, but for its weights."""

    layout: Layout
    costs: Costs
    stages: tuple[int, int]  # the addresses of its cell's
    words: HostArray  # empty: its dtype tells the format of the products


class Batch(NamedTuple):
    x: HostArray
    offsets: HostArray
    first_state: int  # the layer's place among the states
    initial: State
    final: State
    y: HostArray
    cells: HostArray  # empty unless they are wanted, as is the tape
    tape: HostArray


class _Scratch(NamedTuple):
    records: HostArray  # the tape, or else a chunk per slot
    stride: int
    # (slots, 2, sequences, width). Steps write the two in turn, as a crew still reads the last.
    states: HostArray
    indices: HostArray  # (workers, 9, the most rows in a chunk)
    room: HostArray  # for the left operands, in the format of the weights


@routine
def run_forward(call: Call, engine: Engine, weights: Packed, batch: Batch) -> None:
    if len(batch.offsets) == 1:
        return
    flush_denormals(call)
    layout, x, words = engine.layout, batch.x, words_of(weights.matrices[0])
    team, plan = make_plan(call, engine.costs, batch.offsets)
    capacity = max(min(_CHUNK_ROWS, len(x)), plan.largest)
    records, stride = flat(batch.tape), batch.tape.shape[2]
    if not stride:
        stride = row_stride(layout.saved, x.itemsize)
        records = allocate(call, plan.slots * capacity * stride, x)
    state_stride = row_stride(layout.state_width, x.itemsize)
    states = allocate(call, (plan.slots, 2, plan.largest, state_stride), x)
    room_stride = room_for(max(layout.inputs, layout.hidden, layout.outputs), words)
    room = allocate(call, (team.size, capacity, room_stride), words)
    indices = allocate(call, (team.size, _SPARE + 3, capacity), np.int64)
    scratch = _Scratch(records, stride, states, indices, room)
    run(team, _run_task, len(plan.boards) * plan.crew, engine, weights, batch, plan, scratch)


class _Worker(NamedTuple):
    """All that one task has."""

    layout: Layout
    stages: tuple[int, int]
    run: Run
    matrices: tuple[Any, Any, Any]  # panels, or `Guarded`
    step: Step  # with the rows of a whole chunk
    zeros: HostArray
    room: Rows
    spare: HostArray


@inline
def _run_task(
    task: Task, engine: Engine, weights: Packed, batch: Batch, plan: Plan, scratch: _Scratch
) -> None:
    layout, x, is_taped = engine.layout, batch.x, batch.tape.size > 0
    own = run_of(task, layout, plan)
    crew, direction = own.crew, own.direction
    indices, states = scratch.indices[task.worker], scratch.states[own.slot]
    room, capacity = scratch.room[task.worker], indices.shape[1]
    for i in range(capacity):
        indices[_ROOM_AT, i], indices[_STATE_AT, i] = i * room.shape[1], i * states.shape[2]
        indices[_ZERO, i] = 0
    even = Rows(flat(states[0]), indices[_STATE_AT], 0)
    odd = Rows(flat(states[1]), indices[_STATE_AT], 0)
    records, vectors = Rows(scratch.records, indices[_RECORD_AT], 0), weights.vectors[direction]
    y, cells = flat(batch.y), flat(batch.cells)
    chunk = Step(indices[_PLACE], records, even, odd, y, cells, vectors, is_taped)
    w_ih, w_hh, second = weights.matrices
    matrices = (
        of_direction(w_ih, direction),
        of_direction(w_hh, direction),
        of_direction(second, direction),
    )
    rooms, spare = Rows(flat(room), indices[_ROOM_AT], 0), indices[_SPARE:]
    worker = _Worker(layout, engine.stages, own, matrices, chunk, indices[_ZERO], rooms, spare)

    blocks, first = (layout.out_block, layout.state_width), 0
    goal = move_states(own, 0, batch.initial, batch.first_state, states, blocks, True)
    while first < length_of(own, 0):
        last, count, live = first, 0, count_live(own, first)
        while live and count + live <= capacity:
            for i in range(live):
                row = row_of(own, i, last)
                record = direction * len(x) + row if is_taped else own.slot * capacity + count
                indices[_PLACE, count] = row * layout.directions + direction
                indices[_X_AT, count] = row * x.shape[1]
                indices[_RECORD_AT, count] = record * scratch.stride
                count += 1
            last += 1
            live = count_live(own, last)
        goal += crew.size
        part = first_part(crew, goal)
        while part != NO_PART:
            rows, units = (0, count), units_of(part, plan.slices, layout.block, x)
            if plan.slices == 1:
                rows = part_of(part, crew.size, count)
            _project(worker, flat(x), indices[_X_AT], rows, units, scratch.stride)
            part = next_part(crew, goal)
        if plan.slices == crew.size:
            goal = _run_steps(worker, crew, goal, first, last)
        else:  # the steps are too short to share, so they are all one part of one phase
            goal += crew.size
            part = first_part(crew, goal)
            while part != NO_PART:
                if part == 0:
                    _run_steps(worker, Crew(crew.board, 0, 1, crew.call), 0, first, last)
                part = next_part(crew, goal)
        poll(task, count * plan.row_nanoseconds)
        first = last
    move_states(own, goal, batch.final, batch.first_state, states, blocks, False)


@inline
def _project(
    w: _Worker, x: HostArray, x_at: HostArray, rows: Span, units: Span, stride: int
) -> None:
    """Start the gates of some of a chunk: the bias plus the input product."""
    layout, records, count = w.layout, w.step.records, rows[1] - rows[0]
    gates, source = Rows(records.data, records.at[rows[0] :], 0), Rows(x, x_at[rows[0] :], 0)
    if w.step.taped and units[0] == 0:  # even the padding of a result must be repeatable
        used = layout.saved + layout.state_width
        for i in range(count):
            clear(gates.data, gates.at[i] + used, stride - used)
    if layout.inputs:
        columns = Columns(units[0], units[1], layout.gates, layout.block, False)
        left = left_of(w.matrices[0], source, count, layout.inputs, w.room)
        bias = Rows(w.step.vectors, w.zeros, 0)
        product(gates, bias, left, w.matrices[0], columns, w.spare)
        return
    for i in range(count):
        for gate in range(layout.gates):
            at = source.at[i] + (w.run.direction * layout.gates + gate) * layout.hidden
            for j in range(units[0], units[1], lanes(x)):
                column, given = gate * layout.block + j, load(x, at + j, layout.hidden - j)
                store(gates.data, gates.at[i] + column, load(w.step.vectors, column) + given)


@subroutine
def _run_steps(w: _Worker, crew: Crew, goal: int, first: int, last: int) -> int:
    """Run the steps of a chunk, and return the crew's goal after them."""
    layout, (places, records, even, odd, y, cells, vectors, is_taped), done = w.layout, w.step, 0
    for number in range(first, last):
        live, is_odd = count_live(w.run, number), number & 1 == 1
        old, new = (odd, even) if is_odd else (even, odd)
        gates = Rows(records.data, records.at[done:], 0)
        step = Step(places[done : done + live], gates, old, new, y, cells, vectors, is_taped)
        for stage in range(layout.stages):
            goal += crew.size
            part = first_part(crew, goal)
            while part != NO_PART:
                left = left_of(w.matrices[1], old, 0 if stage else live, layout.outputs, w.room)
                if stage == 0:
                    units = units_of(part, crew.size, layout.block, y)
                    columns = Columns(
                        units[0], units[1], layout.recurrent_gates, layout.block, is_odd
                    )
                    product(gates, gates, left, w.matrices[1], columns, w.spare)
                    if w.stages[0]:
                        call_routine(w.stages[0], layout, step, units)
                if stage == layout.stages - 1 and w.stages[1]:
                    units = units_of(part, crew.size, layout.out_block, y)
                    _second_product(w, gates, left, live, Columns(units[0], units[1], 1, 0, is_odd))
                    call_routine(w.stages[1], layout, step, units)
                part = next_part(crew, goal)
        done += live
    return goal


@inline
def _second_product(w: _Worker, gates: Rows, left: Left, live: int, columns: Columns) -> None:
    """`left` is h, as the first product read it."""
    layout, at = w.layout, w.layout.aux
    if layout.cell != GRU_RESET_AFTER:
        left = left_of(w.matrices[2], Rows(gates.data, gates.at, at), live, layout.hidden, w.room)
        at = 2 * layout.block if layout.cell == GRU_RESET_BEFORE else layout.projected
    out = Rows(gates.data, gates.at, at)
    # The GRU that resets first adds to its n. The others fill a block from its bias.
    start = out if layout.cell == GRU_RESET_BEFORE else Rows(w.step.vectors, w.zeros, at)
    product(out, start, left, w.matrices[2], columns, w.spare)
