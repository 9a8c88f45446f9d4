"""What happens to one row between products, while it is in L1."""

import math
from typing import Any, NamedTuple

from nopad.cpu.compiler.tracing import loop, traced, when
from nopad.cpu.formats import INT8, format_of
from nopad.cpu.jit import inline, routine
from nopad.cpu.packing import copy
from nopad.cpu.simd import (
    Vector,
    fma,
    iota,
    lanes,
    load,
    load_two,
    maximum,
    shuffle,
    splat,
    store,
    sum_lanes,
    to_bits,
    where,
)
from nopad.cpu.vecmath import gelu, sigmoid, tanh
from nopad.tensors.arrays import HostArray

MIXED = 64  # features, in a block of `mix`


def _gelu_tanh(x: Vector) -> Vector:
    return x * sigmoid(math.sqrt(8 / math.pi) * x * fma(0.044715 * x, x, 1))


_FUNCTIONS = {
    "relu": lambda x: maximum(0, x),
    "gelu": gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x: x * sigmoid(x),
    "tanh": tanh,
    "sigmoid": sigmoid,
}
ACTIVATIONS = (None, *_FUNCTIONS)
"""Kernels know each by its place here."""


class Norm(NamedTuple):
    """A layer norm. With no gains, it stands for none."""

    gains: HostArray
    shifts: HostArray
    epsilon: float
    replaces: bool  # whether the row itself changes, or only what the next product sees of it


@traced
def _apply(activation: Any, row: Any) -> None:
    count, step = row.size, 2 * row.lanes
    for number, function in enumerate(_FUNCTIONS.values(), 1):
        with when(activation == number), loop((count + (step - 1)) // step) as pair:
            left = count - pair * step
            store(row, pair * step, function(load_two(row, pair * step, left)), left)


@routine
def activate(activation: int, row: HostArray) -> None:
    _apply(activation, row)


@inline
def gate(row: HostArray, gates: HostArray) -> None:
    for at in range(0, len(row), lanes(row)):
        left = len(row) - at
        store(row, at, load(row, at, left) * load(gates, at, left), left)


@inline
def add(row: HostArray, other: HostArray) -> None:
    """`other` is whole vectors."""
    for at in range(0, len(other), lanes(row)):
        store(row, at, load(row, at) + load(other, at))


@routine
def normalise(row: HostArray, norm: Norm, out: HostArray) -> None:
    count, step = len(norm.gains), 2 * lanes(row)
    total = load_two(row, 0, count)
    for at in range(step, count, step):
        total += load_two(row, at, count - at)
    mean = sum_lanes(total) / count
    squares = splat(0, total)
    for at in range(0, count, step):
        centred = load_two(row, at, count - at, mean) - mean
        squares = fma(centred, centred, squares)
    scale = splat(1 / math.sqrt(sum_lanes(squares) / count + norm.epsilon), total)
    for at in range(0, count, step):
        left = count - at
        centred, gains = load_two(row, at, left) - mean, load_two(norm.gains, at, left)
        store(out, at, fma(centred * scale, gains, load_two(norm.shifts, at, left)), left)


def _hadamard(vectors: list[Vector]) -> list[Vector]:
    """Sums and differences of pairs, at every distance: within vectors, then across them."""
    size, places = vectors[0].lanes, to_bits(splat(0, vectors[0]))
    for gap in (1 << power for power in range(size.bit_length() - 1)):
        signs = where(iota(places) & gap == 0, splat(1, vectors[0]), -1)
        partners = [lane ^ gap for lane in range(size)]
        vectors = [fma(vector, signs, shuffle(vector, vector, partners)) for vector in vectors]
    for gap in (1 << power for power in range(len(vectors).bit_length() - 1)):
        vectors = [
            vectors[i ^ gap] - vector if i & gap else vector + vectors[i ^ gap]
            for i, vector in enumerate(vectors)
        ]
    return vectors


@traced
def _mix(row: Any, factors: Any, out: Any) -> None:
    def mix_block(first: Any, is_whole: bool) -> None:
        places = [first + at for at in range(0, MIXED, row.lanes)]
        read = [load(row, at, None if is_whole else row.size - at) for at in places]
        scaled = [vector * load(factors, at) for vector, at in zip(read, places, strict=True)]
        for at, vector in zip(places, _hadamard(scaled), strict=True):
            store(out, at, vector)

    with loop(row.size // MIXED) as number:
        mix_block(number * MIXED, is_whole=True)
    with when(row.size < factors.size):
        mix_block(row.size & -MIXED, is_whole=False)


@routine
def mix(row: HostArray, factors: HostArray, out: HostArray) -> None:
    """Multiply by `factors`, then take the Hadamard transform of each block. `out` may be `row`.

    Done to both operands, this only scales their product. But it spreads an outlier over a block,
    where it no longer sets the scale of the row (Ashkboos et al., 2024).
    """
    _mix(row, factors, out)


@traced
def encode(row: Any, factors: Any, spare: Any, out: Any) -> None:
    """Make a row of the left operand, in the format of `out`."""
    form = format_of(out)
    if form is INT8:
        mix(row, factors, spare)
        row = spare[: factors.size]
    if form.word is None:
        copy(row, 0, out, 0, row.size)
    else:
        form.encode_row(row, out)
