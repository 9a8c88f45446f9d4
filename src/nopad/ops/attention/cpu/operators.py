"""Attention's CPU back end: it allocates the results, and runs a pass."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nopad.cpu.runtime import memory
from nopad.ops.attention.checks import check_lengths
from nopad.ops.attention.cpu.backward import differentiate
from nopad.ops.attention.cpu.blocks import Problem
from nopad.ops.attention.cpu.forward import attend
from nopad.ops.attention.dropout import threshold_and_gain
from nopad.ops.attention.sight import Options
from nopad.tensors.arrays import HostArray
from nopad.tensors.shape import Shape

_NO_BIAS = {size: np.empty((0, 0), f"float{8 * size}") for size in (4, 8)}
_pinned: dict[tuple[Any, ...], Callable[..., Any]] = {}


def _fields(
    q: HostArray,
    k: HostArray,
    v: HostArray,
    bias: HostArray | None,
    q_shape: Shape,
    k_shape: Shape,
    v_shape: Shape,
    seed: HostArray | None,
    options: Options,
) -> tuple[Any, ...]:
    """Those of a `Problem`. Pinned code takes them as a plain tuple, which is quicker to make."""
    before, after, chunk, align, scale, dropout = options
    if not q_shape is k_shape is v_shape:
        check_lengths(q_shape, k_shape, v_shape, align)
    drops = (0, 0, 1.0) if seed is None else (int(seed[0]), *threshold_and_gain(dropout))
    places = _NO_BIAS[q.itemsize] if bias is None else bias, chunk, align == "end"
    return (q, k, v, q_shape.offsets, k_shape.offsets, before, after, scale) + drops + places  # noqa: RUF005


def forward(*args: Any) -> tuple[HostArray, HostArray]:
    fields, (q, k, v, bias) = _fields(*args), args[:4]
    (rows, heads, _), dtype = q.shape, q.dtype
    out = memory.empty((rows, heads, v.shape[2]), dtype)
    norms = memory.empty((heads, 2, rows), dtype)
    kind = dtype, k.dtype, v.dtype, dtype if bias is None else bias.dtype
    if (code := _pinned.get(kind)) is None:
        code = _pinned[kind] = attend.pin(Problem(*fields), out, norms)
    code(fields, out, norms)
    return out, norms


def backward(
    d_out: HostArray, out: HostArray, norms: HostArray, needs_bias: bool, *args: Any
) -> tuple[HostArray, ...]:
    problem = Problem(*_fields(*args))
    shapes = *(x.shape for x in args[:3]), problem.bias.shape if needs_bias else (0, 0)
    results = tuple([memory.empty(shape, out.dtype) for shape in shapes])
    differentiate(problem, (d_out, out, norms), results)
    return results
