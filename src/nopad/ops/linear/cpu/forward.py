"""One product and its activation."""

from typing import Any

from nopad.cpu.jit import inline
from nopad.cpu.packing import copy
from nopad.cpu.runtime.call import Call, allocate, entry
from nopad.cpu.runtime.crew import phase
from nopad.cpu.runtime.scheduler import Task, part_of, run, team_for
from nopad.ops.linear.cpu.products import Plan, block_of, nanoseconds_for, plain, plan_for, product
from nopad.ops.linear.cpu.rows import activate
from nopad.ops.linear.cpu.weights import Matrix, one_of
from nopad.tensors.arrays import HostArray


@entry
def linear(call: Call, x: HostArray, stack: Matrix, activation: int, out: HostArray) -> None:
    if not len(x):
        return
    team = team_for(call, nanoseconds_for(len(x), stack))
    plan, columns = plan_for(team, len(x), stack.depth, stack), stack.bias.shape[1]
    # The tile writes whole panels, so it can write to `out` only if that has them.
    sums = allocate(call, (len(plan.left), plan.height, columns * (columns > stack.units)), out)
    run(team, _run_block, plan.tasks, plan, x, one_of(stack, 0), activation, sums, out)


@inline
def _run_block(
    task: Task,
    plan: Plan,
    x: HostArray,
    matrix: Matrix,
    activation: int,
    scratch: HostArray,
    out: HostArray,
) -> None:
    block = block_of(task, plan)
    rows = out[block.first : block.last]
    sums = scratch[block.slot, : len(rows)] if scratch.size else rows
    goal = product(block, 0, plain(x[block.first : block.last]), matrix, sums, sums[:0])
    if activation or scratch.size:
        phase(block.crew, goal, _finish, (sums, activation, rows))


@inline
def _finish(part: int, parts: int, args: Any) -> None:
    sums, activation, out = args
    first, last = part_of(part, parts, len(out))
    for row in range(first, last):
        if sums.shape[1] > out.shape[1]:
            copy(sums[row], 0, out[row], 0, out.shape[1])
        activate(activation, out[row])
