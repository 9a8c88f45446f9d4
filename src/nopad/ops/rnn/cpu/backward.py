"""The backward time loop, which turns the tape into a gradient record for every row."""

import numpy as np

from nopad.cpu import memory
from nopad.cpu.gemm import Rows, multiply
from nopad.cpu.jit import inline
from nopad.cpu.launch import Task, kernel
from nopad.cpu.packing import flat
from nopad.cpu.simd import lanes, load, store
from nopad.ops.rnn.cpu.cell_gradients import close_row, open_row
from nopad.ops.rnn.cpu.layout import GRU_RESET_AFTER, LSTM_PROJECTED, Layout, row_stride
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

_ROW, _RECORD_AT, _STATE_AT, _ZERO = range(4)  # a worker's index vectors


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
    plan, dtype = make_plan(layout, offsets, 0), tape.dtype
    width = row_stride(weights.vectors.shape[1], dtype.itemsize)
    records = memory.empty((*tape.shape[:2], width), dtype)
    stride = row_stride(layout.state_width, dtype.itemsize)
    carries = memory.empty((plan.team.size, plan.largest, stride), dtype)
    indices = np.zeros((plan.team.size, 4, plan.largest), np.int64)
    indices[:, _STATE_AT] = np.arange(plan.largest) * stride
    for window in reversed(plan.windows):
        args = layout, weights, plan.groups, window, tape, d_outputs, d_state, records
        plan.team.run(_run_backward, plan.runs, *args, carries, indices)
    return records


@inline
def _add(source: HostArray, at: int, count: int, carry: HostArray, carry_at: int) -> None:
    for j in range(0, count, lanes(carry)):
        store(carry, carry_at + j, load(carry, carry_at + j) + load(source, at + j, count - j))


@kernel
def _run_backward(
    task: Task,
    layout: Layout,
    weights: Packed,
    groups: Groups,
    window: tuple[int, int],
    tapes: HostArray,
    d_outputs: tuple[HostArray, HostArray],
    d_state: tuple[HostArray, HostArray],
    all_records: HostArray,
    all_carries: HostArray,
    all_indices: HostArray,
) -> None:
    group, direction = divmod(task.number, layout.directions)
    members = groups.order[groups.bounds[group] : groups.bounds[group + 1]]
    backwards = layout.reverse or direction == 1
    tape, records, vectors = tapes[direction], all_records[direction], weights.vectors[direction]
    carries, indices = all_carries[task.worker], all_indices[task.worker]
    (d_y, d_cells), d_h, d_c = d_outputs, d_state[0][direction], d_state[1][direction]
    rows, at, n = indices[_ROW], indices[_RECORD_AT], layout.block
    carry, gates = Rows(flat(carries), indices[_STATE_AT], 0), Rows(flat(records), at, 0)

    fetch_states(layout, d_h, d_c, members, carries)
    for step in range(min(window[1], length_of(groups, members[0])) - 1, window[0] - 1, -1):
        live = count_live(groups, members, step)
        for i in range(live):
            rows[i] = row_of(groups, members[i], step, backwards)
            at[i] = rows[i] * records.shape[1]
            place = rows[i] * layout.directions + direction
            if d_y.shape[1]:
                _add(d_y, place * layout.outputs, layout.outputs, carries[i], 0)
            if d_cells.shape[1]:
                _add(d_cells, place * layout.hidden, layout.hidden, carries[i], layout.out_block)

        if layout.cell >= LSTM_PROJECTED:
            for i in range(live):
                open_row(layout, tape[rows[i]], carries[i], records[rows[i]])
            # The GRU that resets last adds to the carry. The others fill `aux` from zeros.
            shift = layout.projected if layout.cell == LSTM_PROJECTED else 2 * n
            out, start = Rows(gates.data, at, layout.aux), Rows(vectors, indices[_ZERO], 0)
            if layout.cell == GRU_RESET_AFTER:
                shift, out, start = layout.aux, carry, carry
            second = weights.second[direction]
            multiply(out, start, Rows(gates.data, at, shift), 1, second, live, layout.out_block, n)

        for i in range(live):
            close_row(layout, vectors, tape[rows[i]], carries[i], records[rows[i]])
        recurrent, depth = weights.recurrent[direction], layout.recurrent_gates * n
        multiply(carry, carry, gates, 1, recurrent, live, depth, layout.out_block)
    return_states(layout, carries, members, d_h, d_c)
