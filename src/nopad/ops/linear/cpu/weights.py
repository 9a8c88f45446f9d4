"""Weights on their way to the tile: rounded to a format, then packed for this processor."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from nopad.cpu.compiler.tracing import traced
from nopad.cpu.formats import FLOAT, INT8, Format, check_quantisable, feature_octaves
from nopad.cpu.gemm import padded, panel_width
from nopad.cpu.jit import serial
from nopad.cpu.runtime import memory
from nopad.ops.linear.cpu.rows import MIXED, mix
from nopad.tensors.arrays import HostArray

_MOST_SHARED_OCTAVES = 1.5


class Rounded(NamedTuple):
    """A weight and its bias, as any processor can read them."""

    words: HostArray  # a row for each unit
    bias: HostArray
    factors: HostArray  # for `mix` to apply to the input, in int8, and else empty
    depth: int


class Matrix(NamedTuple):
    """The same for the tile, with the units padded. Each array has a row for each of a stack."""

    panels: HostArray
    bias: HostArray
    factors: HostArray
    depth: int
    length: int  # `depth` in words
    units: int


@traced
def one_of(stack: Any, number: Any) -> Matrix:
    return Matrix(stack.panels[number], stack.bias[number], stack.factors[number], *stack[3:])


def rounded(op: str, name: str, weight: HostArray, bias: HostArray | None, form: Format) -> Rounded:
    """`weight` is contiguous, and float32 unless the format is plain floats."""
    (units, depth), factors = weight.shape, np.empty(0, weight.dtype)
    if form is INT8:
        check_quantisable(op, name, weight, INT8.MOST_DEPTH & -MIXED)
        factors = _factors_for(weight)
        mixed = np.empty((units, len(factors)), np.float32)
        _mix_rows(weight, 1 / (MIXED * factors), mixed)
        weight = mixed
    bias = np.zeros(units, weight.dtype) if bias is None else bias
    return Rounded(form.encode_weights(weight), bias, factors, depth)


def _factors_for(weight: HostArray) -> HostArray:
    """Weights that differ widely tell the sizes of the features, so the input takes all of that.

    Where only a few stand out, as in a transformer, the two operands do better to share the
    difference (Xiao et al., 2023).
    """
    octaves = feature_octaves(weight)
    shared = octaves / (2 + 2 * abs(octaves).mean() ** 2)
    octaves -= shared.clip(-_MOST_SHARED_OCTAVES, _MOST_SHARED_OCTAVES)
    factors = np.exp2(np.pad(octaves, (0, -len(octaves) % MIXED)), dtype=np.float32)
    # Without random signs, the transform would gather the mean of a block into one outlier.
    return np.where(np.random.PCG64(0).random_raw(len(factors)) & 1, factors, -factors)


@serial
def _mix_rows(rows: HostArray, factors: HostArray, out: HostArray) -> None:
    for number in range(len(rows)):
        mix(rows[number], factors, out[number])


def pack(weights: Iterable[Rounded], count: int) -> Matrix:
    """`count` weights of one shape. They are taken one by one, so that few are held twice."""
    for number, (words, bias, factors, depth) in enumerate(weights):
        (units, length), width = words.shape, panel_width(bias.dtype)
        if not number:
            columns = padded(units, bias.dtype)
            panels = memory.aligned((count, columns * length), words.dtype)
            biases = np.zeros((count, columns), bias.dtype)
            all_factors = np.empty((count, len(factors)), bias.dtype)
            stack = Matrix(panels, biases, all_factors, depth, length, units)
        if units < columns:
            words = np.pad(words, ((0, columns - units), (0, 0)))
        _by_unit(panels[number], length, width)[...] = words.reshape(-1, width, length)
        biases[number, :units], all_factors[number] = bias, factors
    return stack


def _by_unit(panels: HostArray, length: int, width: int) -> HostArray:
    return panels.reshape(-1, length, width).swapaxes(1, 2)


def unpack(stack: Matrix) -> list[dict[str, Any]]:
    """For a pickle."""
    width, length, units = panel_width(stack.bias.dtype), stack.length, stack.units
    words = [_by_unit(panels, length, width).reshape(-1, length) for panels in stack.panels]
    parts = zip(words, stack.bias, stack.factors, strict=True)
    return [Rounded(w[:units], b[:units], f, stack.depth)._asdict() for w, b, f in parts]


def repack(stored: list[dict[str, Any]], form: Format = FLOAT) -> Matrix:
    """The reverse of `unpack`, on any processor."""
    weights = (Rounded(**it)._replace(words=form.adopt(it["words"])) for it in stored)
    return pack(weights, len(stored))
