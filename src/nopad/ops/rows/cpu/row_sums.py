"""Weighted sums of chosen rows: both the gradient of `take` and the product CSR x dense.

Each sum has one owner, stays in registers, and runs in the order of its entries.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from nopad.cpu.compiler.target import CACHE_LINE_BYTES
from nopad.cpu.compiler.tracing import Value, Variable, coerce, loop, traced, when
from nopad.cpu.jit import inline, routine
from nopad.cpu.runtime.call import Call
from nopad.cpu.runtime.scheduler import Task, run, sequence_span, task_count, team_for
from nopad.cpu.simd import flat, fma, load, minimum, prefetch, splat, store
from nopad.ops.rows.cpu.long_loops import poll_at
from nopad.tensors.arrays import HostArray

_TILE_VECTORS = 8  # two FMA units with a latency of 4 need 8 sums in flight
ENTRIES_AHEAD = 24


class Terms(NamedTuple):
    """Sum s adds `weights[e] * source[rows[e]]` for e from `offsets[s]` to `offsets[s + 1]`."""

    offsets: HostArray
    rows: HostArray
    weights: HostArray | None  # None stands for ones


@inline
def sum_rows(call: Call, terms: Terms, source: HostArray, out: HostArray) -> None:
    """Make each sum a row of `out`. Expects rising offsets, and rows that `source` has."""
    sums, width = out.shape
    team = team_for(call, (len(terms.rows) + sums) * (2 + 0.25 * width))
    run(team, _sum_some, task_count(team, sums), terms, flat(source), flat(out), width)


@inline
def _sum_some(task: Task, terms: Terms, source: HostArray, out: HostArray, width: int) -> None:
    # Tasks get equally many terms, not sums, as a few frequent ids may hold most of them.
    first, last = sequence_span(task, terms.offsets)
    write_sums(task, terms, first, last, source, out[first * width : last * width], width)


@routine
def write_sums(
    task: Task, terms: Terms, first: int, last: int, source: HostArray, out: HostArray, width: int
) -> None:
    """Write the sums from `first` to `last` into `out`. Both arrays are flat rows of `width`."""
    for number in range(first, last):
        _write_sum(task, terms, number, source, out[(number - first) * width :], width)


@traced
def _write_sum(task: Any, terms: Any, number: Any, source: Any, out: Any, width: Any) -> None:
    start, stop, lanes = terms.offsets[number], terms.offsets[number + 1], source.lanes

    def add_up(zeros: list[Value], read: Callable[[Value], list[Value]]) -> list[Value]:
        totals = [Variable(zero) for zero in zeros]
        with loop(stop - start) as step:
            entry = start + step
            weight = None if terms.weights is None else coerce(terms.weights[entry], zeros[0].kind)
            for total, part in zip(totals, read(entry), strict=True):
                total.value = (
                    total.value + part if weight is None else fma(weight, part, total.value)
                )
            poll_at(task, step, 10)
        return [total.value for total in totals]

    def row_at(entry: Value, fetched: list[Any]) -> Any:
        upcoming = terms.rows[minimum(entry + ENTRIES_AHEAD, terms.rows.size - 1)] * width
        for column in fetched:
            prefetch(source, upcoming + column)
        return terms.rows[entry] * width

    def tile(column: Value, half: int) -> None:
        # At the edge, the halves overlap, which saves masked accesses and most sizes of tile.
        halves = [minimum(at, width - half) for at in (column, column + half)]
        columns = [at + step for at in halves for step in range(0, half, lanes)]
        lines = [*columns[:: CACHE_LINE_BYTES // source.itemsize // lanes], halves[1] + (half - 1)]

        def read(entry: Value) -> list[Value]:
            row = row_at(entry, lines)
            return [load(source, row + at) for at in columns]

        for at, total in zip(columns, add_up([splat(0, out)] * len(columns), read), strict=True):
            store(out, at, total)

    with when(width == 1):
        [out[0]] = add_up([coerce(0, out.dtype)], lambda entry: [source[terms.rows[entry]]])
    with when((width > 1) & (width <= lanes)):
        [total] = add_up(
            [splat(0, out)], lambda e: [load(source, row_at(e, [0, width - 1]), width)]
        )
        store(out, 0, total, width)
    size = _TILE_VECTORS * lanes
    with when(width > lanes), loop((width + size - 1) // size) as step:
        pairs = minimum(width - step * size + 2 * lanes - 1, size) // (2 * lanes)
        for count in range(1, _TILE_VECTORS // 2 + 1):
            with when(pairs == count):
                tile(step * size, count * lanes)
        poll_at(task, step, 10 * (stop - start + 1).astype(width.dtype))
