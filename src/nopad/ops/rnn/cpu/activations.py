"""The activations and their derivatives, chosen at run time so that one kernel serves them all."""

from functools import partial
from typing import Any

from nopad.cpu.gemm import PANEL_VECTORS
from nopad.cpu.jit import inline, subroutine
from nopad.cpu.simd import (
    Vector,
    fma,
    lanes,
    load_four,
    load_two,
    maximum,
    minimum,
    store,
    where,
)
from nopad.cpu.tracing import loop, traced, when
from nopad.cpu.vecmath import sigmoid, tanh
from nopad.ops.rnn.cpu.layout import IDENTITY, RELU, SIGMOID, TANH, Span
from nopad.tensors.arrays import HostArray


@traced
def _map(kind: Any, source: Any, at: Any, out: Any, out_at: Any, count: Any) -> None:
    functions: dict[int, Any] = {
        IDENTITY: lambda x: x,
        SIGMOID: sigmoid,
        TANH: tanh,
        RELU: partial(maximum, 0),
    }
    panel = PANEL_VECTORS * lanes(out)
    paired = count & -(2 * panel)
    for choice, function in functions.items():
        with when(kind == choice):
            with loop(paired >> (2 * panel).bit_length() - 1) as pair:
                j = pair * (2 * panel)
                store(out, out_at + j, function(load_four(source, at + j)))
            with when(paired < count):
                last = load_two(source, at + paired)
                store(out, out_at + paired, function(last))


@subroutine
def activate(
    kind: int, source: HostArray, at: int, out: HostArray, out_at: int, units: Span
) -> None:
    """Apply an activation to some units of the block at `at`. It may work in place."""
    first, last = units
    _map(kind, source, at + first, out, out_at + first, last - first)


@inline
def through(kind: int, y: Vector, d_y: Vector) -> Vector:
    """The gradient before an activation, from its result `y` and the gradient after it."""
    if kind == SIGMOID:
        return d_y * y * (1 - y)
    if kind == TANH:
        return d_y * fma(-y, y, 1)
    return where(y <= 0, 0, d_y) if kind == RELU else d_y


@traced
def clip(x: Vector, bounds: tuple[Any, Any], nan_too: Any) -> Vector:
    low, high = bounds
    return minimum(high, where(nan_too, maximum(x, low), maximum(low, x)))


@traced
def was_clipped(raw: Vector, clipped: Vector) -> Vector:
    return (raw != clipped) & (clipped == clipped)  # a NaN that stayed one was not
