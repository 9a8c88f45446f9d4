"""Attention's CPU back end: it allocates the results, and runs a pass."""

from typing import Any

from nopad.cpu.runtime import memory
from nopad.ops.attention.checks import check_same_sequences
from nopad.ops.attention.cpu.backward import differentiate
from nopad.ops.attention.cpu.blocks import Problem
from nopad.ops.attention.cpu.forward import attend
from nopad.ops.attention.dropout import threshold_and_gain
from nopad.tensors.arrays import HostArray
from nopad.tensors.shape import Shape


def _problem(
    q: HostArray,
    k: HostArray,
    v: HostArray,
    q_shape: Shape,
    k_shape: Shape,
    v_shape: Shape,
    seed: HostArray | None,
    before: int,
    after: int,
    scale: float,
    dropout: float,
) -> Problem:
    check_same_sequences(k_shape, v_shape)
    drops = 0 if seed is None else int(seed[0]), *threshold_and_gain(dropout)
    return Problem(q, k, v, q_shape.offsets, k_shape.offsets, before, after, scale, *drops)


def forward(*args: Any) -> tuple[HostArray, HostArray]:
    problem = _problem(*args)
    (rows, heads, _), dtype = problem.q.shape, problem.q.dtype
    out = memory.empty((rows, heads, problem.v.shape[2]), dtype)
    norms = memory.empty((heads, 2, rows), dtype)
    attend(problem, out, norms)
    return out, norms


def backward(
    d_out: HostArray, out: HostArray, norms: HostArray, *args: Any
) -> tuple[HostArray, ...]:
    results = tuple([memory.empty(x.shape, x.dtype) for x in args[:3]])
    differentiate(_problem(*args), (d_out, out, norms), results)
    return results
