"""The activations and their derivatives, chosen at run time so that one kernel serves them all."""

from typing import Any

from nopad.cpu.jit import inline, subroutine
from nopad.cpu.simd import Vector, fma, lanes, load, maximum, minimum, shuffle, store, where
from nopad.cpu.tracing import traced
from nopad.cpu.vecmath import sigmoid, tanh
from nopad.ops.rnn.cpu.layout import RELU, SIGMOID, TANH
from nopad.tensors.arrays import HostArray


@traced
def _load_pair(array: Any, at: Any) -> Vector:
    """Two vectors as one, whose halves LLVM interleaves: a polynomial alone waits on itself."""
    return shuffle(load(array, at), load(array, at + lanes(array)), range(2 * lanes(array)))


@subroutine
def activate(
    kind: int, source: HostArray, at: int, out: HostArray, out_at: int, count: int
) -> None:
    """Apply an activation to `count` elements, a whole number of panels. It may work in place."""
    pairs = range(0, count, 2 * lanes(out))
    if kind == SIGMOID:
        for j in pairs:
            store(out, out_at + j, sigmoid(_load_pair(source, at + j)))
    elif kind == TANH:
        for j in pairs:
            store(out, out_at + j, tanh(_load_pair(source, at + j)))
    else:
        for j in pairs:
            x = _load_pair(source, at + j)
            store(out, out_at + j, maximum(0, x) if kind == RELU else x)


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
