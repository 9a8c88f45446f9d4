"""The sparse products as operators, which see a compressed matrix as three dense vectors.

Backward passes check a pattern again: it shares the caller's memory, and may have changed.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from nopad.ops.dot.cpu import operators as cpu
from nopad.ops.operator import Gradient, Operator, back_ends
from nopad.tensors.arrays import HostArray, to_host, to_torch
from nopad.tensors.sparse.csr import Csr, checked_pattern

if TYPE_CHECKING:
    from nopad.ops.dot import portable
    from nopad.ops.dot.gpu import operators as gpu
else:
    gpu, onnx, portable = back_ends(__package__)


def multiply(csr: Csr, dense: Any, on_right: bool) -> Any:
    """`csr @ dense`, or if `on_right`, `dense @ csr.T`."""
    if isinstance(dense, np.ndarray):  # no backward pass follows, so the pattern needs no new check
        return cpu.multiply(csr, to_host(dense), on_right)
    pattern = to_torch(csr.indptr), to_torch(csr.indices)
    return _MULTIPLY(*pattern, csr.values, dense, csr.shape[0], csr.by_column, on_right)


def _multiply_on_host(
    indptr: HostArray,
    indices: HostArray,
    values: HostArray,
    dense: HostArray,
    rows: int,
    by_column: bool,
    on_right: bool,
) -> HostArray:
    csr = checked_pattern(indptr, indices, values, (rows, dense.shape[on_right]), by_column)
    return cpu.multiply(csr, dense, on_right)


def _sample_on_host(
    indptr: HostArray, indices: HostArray, left: HostArray, right: HostArray
) -> HostArray:
    pattern = checked_pattern(indptr, indices, indices, (len(left), len(right)))
    return cpu.sample(pattern.indptr, pattern.indices, left, right)


def _fake_multiply(*args: Any) -> Any:
    *_, dense, rows, _, on_right = args
    return dense.new_empty((dense.shape[0], rows) if on_right else (rows, dense.shape[1]))


def _backward(saved: Any, needs: Any, upstream: Any) -> tuple[Any, ...]:
    indptr, indices, values, dense, _, by_column, on_right = saved
    d_values = d_dense = None
    if needs[2]:
        factors = (upstream.T, dense.T) if on_right else (upstream, dense)
        d_values = _SAMPLE(indptr, indices, *(factors[::-1] if by_column else factors))
    if needs[3]:
        inner = dense.shape[int(on_right)]
        d_dense = _MULTIPLY(indptr, indices, values, upstream, inner, not by_column, on_right)
    return None, None, d_values, d_dense


_MULTIPLY = Operator(
    "dot(Tensor indptr, Tensor indices, Tensor values, Tensor dense, SymInt rows, bool by_column, "
    "bool on_right) -> Tensor",
    cpu=_multiply_on_host,
    gpu=gpu.multiply,
    portable=portable.multiply,
    fake=_fake_multiply,
    gradient=Gradient(lambda inputs, output: inputs, _backward),
    lead="values",
)
_SAMPLE = Operator(
    "dot_sample(Tensor indptr, Tensor indices, Tensor left, Tensor right) -> Tensor",
    cpu=_sample_on_host,
    gpu=gpu.sample,
    fake=lambda indptr, indices, left, right: left.new_empty(indices.shape),
    lead="left",
)
