"""The layers of a transformer encoder, as one loop in compiled code.

    x += attention(qkv(norm(x))) @ attended
    x += activation(norm(x) @ widen) @ narrow

and one more norm after the last layer. Where a norm *replaces* x, this is BERT's post-norm layer,
with each norm written at the start of the next step. Only attention looks across rows, so a block
of rows is carried from the end of one attention to the start of the next while it is in cache.
"""

import math
from typing import Any, NamedTuple

from nopad.cpu.compiler.tracing import Buffer, traced
from nopad.cpu.gemm import row_stride
from nopad.cpu.jit import inline, subroutine
from nopad.cpu.runtime.call import Call, allocate, entry, flush_denormals
from nopad.cpu.runtime.crew import phase
from nopad.cpu.runtime.scheduler import Task, part_of, poll, run, team_for
from nopad.cpu.simd import fma, lanes, load, store
from nopad.ops.attention.cpu.blocks import Problem, new_buffers, running_costs
from nopad.ops.attention.cpu.forward import BUFFERS, attend_some
from nopad.ops.linear.cpu.products import (
    Block,
    Input,
    Plan,
    block_of,
    nanoseconds_for,
    plain,
    plan_for,
    product,
)
from nopad.ops.linear.cpu.rows import Norm, normalise
from nopad.ops.linear.cpu.weights import Matrix, one_of
from nopad.tensors.arrays import HostArray

_ATTENTION_TASKS = 4  # for each thread


class Layers(NamedTuple):
    """Each matrix is a stack, with one for every layer."""

    qkv: Matrix
    attended: Matrix
    widen: Matrix
    narrow: Matrix
    norms: HostArray  # (2 * layers + 1, 2, width): gains and shifts
    replacing_norms: int  # how many replace x, from the first on. The last always does.
    epsilon: float
    heads: int
    activation: int
    windows: HostArray  # for each layer, how far a token sees to either side
    turns: HostArray  # (tables, positions, head's width): cosines, then sines. It may be empty.
    tables: HostArray  # for each layer, which of those turns its queries and keys
    bias: HostArray  # of attention's scores. It may be empty.


class _Work(NamedTuple):
    x: HostArray
    offsets: HostArray
    positions: HostArray
    qkv: HostArray  # (rows, parts, head's width). Attention's results take the queries' place.
    hidden: HostArray  # (slots, the rows of a block, units), for the results of the other products
    softmax: HostArray  # what attention keeps for a backward pass


class _Attention(NamedTuple):
    costs: HostArray
    buffers: HostArray


@entry
def run_layers(
    call: Call, layers: Layers, x: HostArray, offsets: HostArray, positions: HostArray
) -> None:
    """Replace `x`, at least one row of float32 that is padded to whole panels, by the states."""
    flush_denormals(call)
    rows, count, size = len(x), len(layers.windows), layers.qkv.depth // layers.heads
    team = team_for(call, _nanoseconds(layers, rows))
    plan = plan_for(team, rows, max(layers.qkv.depth, layers.narrow.depth), layers.qkv)
    # An odd number of parts spreads the rows over the cache. The keys' view needs a spare row.
    qkv = allocate(call, (rows + 1, (layers.qkv.bias.shape[1] + size - 1) // size | 1, size), x)
    units = max(layers.widen.bias.shape[1], x.shape[1])
    hidden = allocate(call, (len(plan.left), plan.height, row_stride(units, 4)), x)
    work = _Work(x, offsets, positions, qkv, hidden, allocate(call, (layers.heads, 2, rows), x))
    problem = _problem(layers, work, 0)
    attention = _Attention(running_costs(call, problem), new_buffers(team, problem, BUFFERS))
    if plan.crew > 1:
        run(team, _run_together, plan.tasks, layers, work, plan, attention)
        return
    tasks = _ATTENTION_TASKS * team.size if team.size > 1 else 1
    for layer in range(count + 1):
        run(team, _carry_alone, plan.tasks, layers, work, plan, layer)
        if layer < count:
            run(team, _attend, tasks, layers, work, attention, layer)


@inline
def _nanoseconds(layers: Layers, rows: int) -> float:
    """Of one layer."""
    total = nanoseconds_for(rows, layers.qkv) + nanoseconds_for(rows, layers.attended)
    return total + nanoseconds_for(rows, layers.widen) + nanoseconds_for(rows, layers.narrow)


@inline
def _run_together(
    task: Task, layers: Layers, work: _Work, plan: Plan, attention: _Attention
) -> None:
    block, count = block_of(task, plan), len(layers.windows)
    goal = _carry(block, 0, layers, work, 0)
    for layer in range(count):
        goal = phase(block.crew, goal, _attend_part, (task, layers, work, attention, layer))
        goal = _carry(block, goal, layers, work, layer + 1)
        poll(task, _nanoseconds(layers, plan.rows) / plan.crew)


@inline
def _carry_alone(task: Task, layers: Layers, work: _Work, plan: Plan, layer: int) -> None:
    _carry(block_of(task, plan), 0, layers, work, layer)


@subroutine
def _carry(block: Block, goal: int, layers: Layers, work: _Work, layer: int) -> int:
    """Take a block from the previous layer's attention up to this one's."""
    x, qkv = work.x[block.first : block.last], _rows_of(work.qkv[block.first : block.last])
    if layer:
        done, hidden = layer - 1, work.hidden[block.slot, : len(x)]
        activated = Input(
            hidden, plain(x).norm, layers.activation, layers.widen.units > layers.narrow.depth
        )
        goal = product(block, goal, plain(qkv), one_of(layers.attended, done), hidden, x)
        normed = _normed(x, layers, 2 * layer - 1)
        goal = product(block, goal, normed, one_of(layers.widen, done), hidden, x[:0])
        goal = product(block, goal, activated, one_of(layers.narrow, done), hidden, x)
    normed = _normed(x, layers, 2 * layer)
    if layer == len(layers.windows):
        return phase(block.crew, goal, _normalise, normed)
    goal = product(block, goal, normed, one_of(layers.qkv, layer), qkv, x[:0])
    if len(layers.turns):
        turns, positions = layers.turns[layers.tables[layer]], work.positions[block.first :]
        goal = phase(block.crew, goal, _turn, (qkv, 2 * layers.heads, turns, positions))
    return goal


@inline
def _normed(x: HostArray, layers: Layers, number: int) -> Input:
    gains, shifts = layers.norms[number, 0], layers.norms[number, 1]
    return Input(x, Norm(gains, shifts, layers.epsilon, number < layers.replacing_norms), 0, False)


@inline
def _normalise(part: int, parts: int, x: Input) -> None:
    first, last = part_of(part, parts, len(x.rows))
    for row in range(first, last):
        normalise(x.rows[row], x.norm, x.rows[row])


@inline
def _turn(part: int, parts: int, args: Any) -> None:
    """Rotary positions (Su et al., 2021), with the two halves of a head as the pairs."""
    qkv, heads, turns, positions = args
    (first, last), half = part_of(part, parts, len(qkv)), turns.shape[1] // 2
    for number in range(first, last):
        row, angles = qkv[number], turns[positions[number]]
        for j in range(0, half, lanes(row)):
            left = half - j
            cosine, sine = load(angles, j, left), load(angles, half + j, left)
            for at in range(j, 2 * half * heads, 2 * half):
                a, b = load(row, at, left), load(row, at + half, left)
                store(row, at, fma(a, cosine, -b * sine), left)
                store(row, at + half, fma(b, cosine, a * sine), left)


@inline
def _problem(layers: Layers, work: _Work, layer: int) -> Problem:
    q, window = work.qkv[: len(work.x)], layers.windows[layer]
    k, v = _from_part(q, layers.heads), _from_part(q, 2 * layers.heads)
    at, scale = work.offsets, 1 / math.sqrt(q.shape[2])
    return Problem(q, k, v, at, at, window, window, scale, 0, 0, 1.0, layers.bias, 0, False)


@inline
def _attend(task: Task, layers: Layers, work: _Work, attention: _Attention, layer: int) -> None:
    problem = _problem(layers, work, layer)
    attend_some(task, problem, attention.costs, attention.buffers, (problem.q, work.softmax))


@inline
def _attend_part(part: int, parts: int, args: Any) -> None:
    task, layers, work, attention, layer = args
    _attend(Task(part, parts, task.worker, task.call), layers, work, attention, layer)


@traced
def _rows_of(qkv: Any) -> Any:
    return Buffer(qkv.dtype, qkv.data, (qkv.shape[0], qkv.shape[1] * qkv.shape[2]))


@traced
def _from_part(qkv: Any, part: Any) -> Any:
    return Buffer(qkv.dtype, qkv.pointer(part * qkv.shape[2], 0), qkv.shape)
