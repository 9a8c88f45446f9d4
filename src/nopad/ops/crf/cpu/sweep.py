"""Taking a batch through a recursion whose step is a row times a matrix.

A task advances a group of its sequences together, so that one pass over the matrix serves them
all. When one ends, the next takes its place. No sequence's bits depend on its companions.
"""

from typing import Any, NamedTuple

from nopad.cpu.compiler.tracing import traced
from nopad.cpu.gemm import Rows, leading, multiply, whole_panels
from nopad.cpu.jit import inline, routine
from nopad.cpu.packing import pack
from nopad.cpu.runtime.call import Call, allocate
from nopad.cpu.runtime.scheduler import Task, poll, sequence_span, task_count, team_for
from nopad.cpu.simd import flat
from nopad.ops.crf.cpu.chain import Chain
from nopad.tensors.arrays import HostArray

_GROUP = 24
_SEQUENCE, _ROW, _FACTOR_AT, _PRODUCT_AT, _ZEROS_AT, _STATE, _LISTS = range(7)
_MEMBERS, _NEXT = range(2)  # in the state: how many there are, and which sequence joins next


class Sweep(NamedTuple):
    chain: Chain
    offsets: HostArray
    lists: HostArray  # for each worker, where its group's members stand
    products: HostArray  # for each worker, a row for each member, and one of zeros


class Group(NamedTuple):
    """A task's part of a `Sweep`: the sequences `[first, last)`."""

    task: Task
    first: int
    last: int
    chain: Chain
    offsets: HostArray
    lists: HostArray
    products: HostArray


@traced
def step_nanoseconds(size: Any) -> Any:
    """About how long one core takes for one row, outside log space."""
    return 20 + size + size * size // 24


@inline
def plan_sweep(call: Call, chain: Chain, offsets: HostArray, row_nanoseconds: float) -> Any:
    """The threads, the number of tasks, and the `Sweep`, for that much other work on each row."""
    sequences, width = len(offsets) - 1, whole_panels(chain.size, chain.end)
    team = team_for(call, offsets[sequences] * (step_nanoseconds(chain.size) + row_nanoseconds))
    # Small groups are slow, so a thread gets several tasks only if each fills one.
    most = min(sequences, team.size * max(1, sequences // (team.size * _GROUP)))
    lists = allocate(call, (team.size, _LISTS, _GROUP), offsets)
    products = allocate(call, (team.size, _GROUP + 1, width), chain.end)
    return team, task_count(team, most), Sweep(chain, offsets, lists, products)


@traced
def group_of(task: Task, sweep: Sweep) -> Group:
    first, last = sequence_span(task, sweep.offsets)
    lists, products = sweep.lists[task.worker], sweep.products[task.worker]
    lists[_STATE, _MEMBERS] = 0
    return Group(task, first, last, sweep.chain, sweep.offsets, lists, products)


@traced
def members_of(group: Any) -> Any:
    return group.lists[_STATE, _MEMBERS]


@traced
def place_of(group: Any, member: Any) -> Any:
    """A member's sequence and row."""
    return group.lists[_SEQUENCE, member], group.lists[_ROW, member]


@inline
def packed(call: Call, chain: Chain, matrix: HostArray) -> HostArray:
    """The weights, or their transpose, as `advance` takes them."""
    size = chain.size
    panels = allocate(call, (size, whole_panels(size, chain.shift)), matrix)
    pack(flat(matrix), 0, len(matrix), size, len(matrix), flat(panels), size)
    return panels


@routine
def advance(
    group: Group, step: int, table: HostArray, panels: HostArray, skipped: HostArray
) -> int:
    """Move each member by `step`, which is 1 or -1, and return their new number.

    An empty group starts over, so call this until it gives 0. A member's product is the row of
    `table` that it has just left times the matrix, or else ones. `skipped` marks sequences.
    """
    task, first, last, _, offsets, lists, products = group
    (size, width), members = panels.shape, lists[_STATE, _MEMBERS]
    if members == 0:
        lists[_STATE, _NEXT], lists[_ZEROS_AT], products[_GROUP] = first, _GROUP * width, 0
    poll(task, members * step_nanoseconds(size))
    live = 0
    for i in range(members):
        sequence, row = lists[_SEQUENCE, i], lists[_ROW, i]
        if offsets[sequence] <= row + step < offsets[sequence + 1] and not skipped[sequence]:
            lists[_SEQUENCE, live], lists[_ROW, live] = sequence, row + step
            lists[_FACTOR_AT, live], lists[_PRODUCT_AT, live] = row * table.shape[1], live * width
            live += 1
    out = Rows(flat(products), lists[_PRODUCT_AT], 0)
    zeros, left = Rows(out.data, lists[_ZEROS_AT], 0), Rows(flat(table), lists[_FACTOR_AT], 0)
    multiply(out, zeros, left, 1, flat(panels), live, size, leading(width))
    for sequence in range(lists[_STATE, _NEXT], last):
        if live == _GROUP:
            break
        lists[_STATE, _NEXT] = sequence + 1
        if offsets[sequence] < offsets[sequence + 1] and not skipped[sequence]:
            lists[_ROW, live] = offsets[sequence] if step > 0 else offsets[sequence + 1] - 1
            lists[_SEQUENCE, live], products[live] = sequence, 1
            live += 1
    lists[_STATE, _MEMBERS] = live
    return live
