"""A product on a block of rows, and how threads share such work.

With many rows, each task takes a block alone, and carries it through as many products as it can.
With few, reading the weights is what takes the time, so a crew takes them all as one block, and
each member reads a part of the columns. The code is the same, and so are the bits.
"""

from typing import Any, NamedTuple

import numpy as np

from nopad.cpu.formats import room_for
from nopad.cpu.gemm import PANEL_VECTORS, Columns, Rows, multiply, row_stride
from nopad.cpu.jit import inline, routine
from nopad.cpu.runtime.call import allocate
from nopad.cpu.runtime.crew import Crew, new_boards, phase
from nopad.cpu.runtime.scheduler import Task, Team, part_of, span
from nopad.cpu.simd import flat, lanes
from nopad.ops.linear.cpu.rows import MIXED, Norm, activate, add, encode, gate, normalise
from nopad.ops.linear.cpu.weights import Matrix
from nopad.tensors.arrays import HostArray

BLOCK_ROWS = 96
SHARED_ROWS = 48  # up to so many for each thread, they form one block
_WORDS_PER_NANOSECOND = 40  # multiplied and added
_LEAST_ROWS = 4  # reading the weights takes as long as this many rows


class Plan(NamedTuple):
    """Scratch memory has a *slot* for each block that is in progress."""

    rows: int
    tasks: int
    crew: int  # either 1 or `tasks`
    height: int  # the most rows in a block
    board: HostArray
    left: HostArray  # (slots, height, words): the left operand
    spare: HostArray  # (workers, floats)
    places: HostArray  # (workers, 3, height)


class Block(NamedTuple):
    """One task's view."""

    crew: Crew
    first: int
    last: int
    slot: int
    left: HostArray
    spare: HostArray
    places: HostArray


class Input(NamedTuple):
    """A block's rows, and what becomes of them before a product. That may overwrite them."""

    rows: HostArray
    norm: Norm
    activation: int
    is_gated: bool  # whether the activations are multiplied by as many values that follow them


@inline
def nanoseconds_for(rows: int, stack: Matrix) -> float:
    return (rows + _LEAST_ROWS) * stack.panels.shape[1] / _WORDS_PER_NANOSECOND


@inline
def plan_for(team: Team, rows: int, depth: int, like: Matrix) -> Plan:
    """For at least one row, and products that are at most `depth` deep."""
    call, tasks, crew, height = team.call, team.size, team.size, rows
    if rows > SHARED_ROWS * team.size:
        tasks, crew = team.size * ((rows - 1) // (team.size * BLOCK_ROWS) + 1), 1
        height = (rows - 1) // tasks + 1
    depth = (depth + MIXED - 1) & -MIXED
    stride = row_stride(room_for(depth, like.panels) or depth, 4)
    left = allocate(call, (team.size // crew, height, stride), like.panels)
    spare = allocate(call, (team.size, depth), like.bias)
    places = allocate(call, (team.size, 3, height + 8), np.int64)
    return Plan(rows, tasks, crew, height, new_boards(call, 1, crew)[0], left, spare, places)


@inline
def block_of(task: Task, plan: Plan) -> Block:
    (first, last), seat, slot = span(task, plan.rows), 0, task.worker
    if plan.crew > 1:
        first, last, seat, slot = 0, plan.rows, task.number, 0
    crew, worker = Crew(plan.board, seat, plan.crew, task.call), task.worker
    return Block(crew, first, last, slot, plan.left[slot], plan.spare[worker], plan.places[worker])


@inline
def plain(rows: HostArray) -> Input:
    nothing = flat(rows)[:0]
    return Input(rows, Norm(nothing, nothing, 0.0, False), 0, False)


@routine
def product(
    block: Block, goal: int, x: Input, matrix: Matrix, out: HostArray, total: HostArray
) -> int:
    """Set `out` to `x @ weight.T + bias`, and add that to `total`. Return the crew's new goal.

    Args:
        out: The block's rows, with room for the padded units. They may be those of `x`.
        total: The same, or no rows. A sum that began there would round as coarsely as its outliers.
    """
    goal = phase(block.crew, goal, _prepare, (block, x, matrix))
    return phase(block.crew, goal, _multiply, (block, matrix, out, total))


@inline
def _prepare(part: int, parts: int, args: Any) -> None:
    block, x, matrix = args
    first, last = part_of(part, parts, len(x.rows))
    for number in range(first, last):
        row = x.rows[number, : matrix.depth]
        if len(x.norm.gains):
            normalised = row if x.norm.replaces else block.spare[: matrix.depth]
            normalise(row, x.norm, normalised)
            row = normalised
        if x.activation:
            activate(x.activation, row)
        if x.is_gated:
            gate(row, x.rows[number, matrix.depth :])
        encode(row, matrix.factors, block.spare, block.left[number])


@inline
def _multiply(part: int, parts: int, args: Any) -> None:
    block, matrix, out, total = args
    width, places = PANEL_VECTORS * lanes(out), block.places
    for row in range(len(out)):
        places[0, row], places[1, row] = row * out.shape[1], row * block.left.shape[1]
        places[2, row] = 0
    sums, left = Rows(flat(out), places[0], 0), Rows(flat(block.left), places[1], 0)
    start = Rows(matrix.bias, places[2], 0)
    first, last = part_of(part, parts, len(matrix.bias) // width)
    columns = Columns(first * width, last * width, 1, 0, False)
    multiply(sums, start, left, 1, matrix.panels, len(out), matrix.length, columns)
    for row in range(len(total)):
        add(total[row, columns.first :], out[row, columns.first : columns.last])
