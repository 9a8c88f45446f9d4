"""What the cells are written with. All of it is traced code.

A cell's work on a step is one or two *stages*, each a function of one panel of one row. A stage is
a routine of its own, so a process compiles only the cells that it uses, and the time loops once.
The activations and the other options are chosen at run time.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nopad.cpu.compiler.tracing import Variable, loop, traced, when
from nopad.cpu.compiler.units import Routine
from nopad.cpu.gemm import PANEL_VECTORS, Rows
from nopad.cpu.jit import routine
from nopad.cpu.simd import Vector, fma, load_two, maximum, minimum, shuffle, store, where
from nopad.cpu.vecmath import sigmoid, tanh
from nopad.ops.rnn.cpu.layout import RELU, SIGMOID, TANH, Layout, Span
from nopad.tensors.arrays import HostArray


class Step(NamedTuple):
    """The live rows of one step. Backward has the gradient of each thing in its place."""

    places: HostArray  # for each, `row * directions + direction`
    records: Rows
    old: Rows  # h and then c. Backward: the tape
    new: Rows
    y: HostArray  # of size 0 if it is absent, as are the cell states
    cells: HostArray
    vectors: HostArray  # a record's starting values up to `saved`, then the peepholes
    taped: bool


class Panel:
    """One row's units from `column` on, a panel wide."""

    def __init__(self, layout: Any, step: Any, row: Any, column: Any) -> None:
        self.layout, self.step, self.row, self.column = layout, step, row, column

    def read(self, rows: Any, at: Any = 0) -> Vector:
        return load_two(rows.data, rows.at[self.row] + at + self.column)

    def write(self, rows: Any, at: Any, value: Vector) -> None:
        store(rows.data, rows.at[self.row] + at + self.column, value)

    def gates(self, rows: Any, *numbers: int) -> list[Vector]:
        return [self.read(rows, number * self.layout.block) for number in numbers]

    def with_peephole(self, number: int, factor: Vector, base: Vector) -> Vector:
        """`base`, plus `factor` times a peephole's weights if there are any."""
        total, at = Variable(base), self.layout.saved + number * self.layout.block + self.column
        with when(self.layout.peepholes):
            total.value = fma(load_two(self.step.vectors, at), factor, base)
        return total.value

    def within(self, width: Any) -> tuple[Any, Any]:
        """Its position in y or the cell states, of that width, and the units left there."""
        return self.step.places[self.row] * width + self.column, width - self.column


def stage(work: Callable[[Panel], None]) -> Routine:
    @traced
    def each_panel(layout: Any, step: Any, units: Any) -> None:
        (first, last), width = units, PANEL_VECTORS * step.vectors.lanes
        with loop(step.places.size) as row, loop((last - first) // width) as number:
            work(Panel(layout, step, row, first + number * width))

    def run(layout: Layout, step: Step, units: Span) -> None:
        each_panel(layout, step, units)

    run.__module__, run.__qualname__ = work.__module__, work.__qualname__
    return routine(run)


@functools.lru_cache(maxsize=256)
def addresses_of(stages: tuple[Routine | None, ...], layout: Layout, dtype: Any) -> Any:
    """For `call_routine`. A stage that a cell lacks gets 0."""
    numbers, indices = np.empty(0, dtype), np.empty(0, np.int64)
    rows = Rows(numbers, indices, 0)
    step = Step(indices, rows, rows, rows, numbers, numbers, numbers, False)
    return tuple(each.address(layout, step, (0, 0)) if each else 0 for each in stages)


def activate(kind: Any, x: Vector) -> Vector:
    y = Variable(x)
    for choice, function in (SIGMOID, sigmoid), (TANH, tanh), (RELU, lambda x: maximum(0, x)):
        with when(kind == choice):
            y.value = function(x)
    return y.value


def activate_both(kind: Any, a: Vector, b: Vector) -> tuple[Vector, Vector]:
    """As one vector, so that neither waits on itself."""
    y = activate(kind, shuffle(a, b, range(2 * a.lanes)))
    return shuffle(y, y, range(a.lanes)), shuffle(y, y, range(a.lanes, 2 * a.lanes))


def through(kind: Any, y: Vector, d_y: Vector) -> Vector:
    """The gradient before an activation, from its result `y` and the gradient after it."""
    d_x = Variable(d_y)
    with when(kind == SIGMOID):
        d_x.value = d_y * y * (1 - y)
    with when(kind == TANH):
        d_x.value = d_y * fma(-y, y, 1)
    with when(kind == RELU):
        d_x.value = where(y <= 0, 0, d_y)
    return d_x.value


def clip(x: Vector, bounds: tuple[Any, Any], nan_too: Any = None) -> Vector:
    low, high = bounds
    raised = maximum(low, x)
    return minimum(high, raised if nan_too is None else where(nan_too, maximum(x, low), raised))


def was_clipped(raw: Vector, clipped: Vector) -> Vector:
    return (raw != clipped) & (clipped == clipped)  # a NaN that stayed one was not
