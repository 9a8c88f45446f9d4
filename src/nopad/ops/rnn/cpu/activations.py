"""The activations and their derivatives, chosen at run time so that one kernel serves them all."""

from functools import partial
from typing import Any

from nopad.cpu.gemm import PANEL_VECTORS
from nopad.cpu.jit import inline, subroutine
from nopad.cpu.simd import Vector, fma, lanes, load, maximum, minimum, shuffle, store, where
from nopad.cpu.tracing import loop, traced, when
from nopad.cpu.vecmath import sigmoid, tanh
from nopad.ops.rnn.cpu.layout import IDENTITY, RELU, SIGMOID, TANH, Span
from nopad.tensors.arrays import HostArray


def _load_joined(array: Any, at: Any, count: int) -> Vector:
    """`count` vectors as one, whose parts LLVM interleaves: a polynomial alone waits on itself."""
    if count == 1:
        return load(array, at)
    half = count // 2 * lanes(array)
    low, high = (_load_joined(array, start, count // 2) for start in (at, at + half))
    return shuffle(low, high, range(2 * half))


@traced
def _map(kind: Any, source: Any, at: Any, out: Any, out_at: Any, count: Any) -> None:
    functions = {IDENTITY: lambda x: x, SIGMOID: sigmoid, TANH: tanh, RELU: partial(maximum, 0)}
    panel = PANEL_VECTORS * lanes(out)
    paired = count & -(2 * panel)
    for choice, function in functions.items():
        with when(kind == choice):
            with loop(paired >> (2 * panel).bit_length() - 1) as pair:
                j = pair * (2 * panel)
                store(out, out_at + j, function(_load_joined(source, at + j, 2 * PANEL_VECTORS)))
            with when(paired < count):
                last = _load_joined(source, at + paired, PANEL_VECTORS)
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
