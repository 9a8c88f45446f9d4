"""The look-up behind `take` and `nn.Embedding`, and its dense and row-sparse gradients."""

from typing import TYPE_CHECKING, Any

from nopad.ops.operator import Gradient, Operator, back_ends
from nopad.ops.rows.cpu import operators as cpu
from nopad.ops.rows.cpu.indices import resolve
from nopad.tensors.arrays import empty, namespace, unknown_size

if TYPE_CHECKING:
    from nopad.ops.rows import onnx, portable
    from nopad.ops.rows.gpu import operators as gpu
else:
    gpu, onnx, portable = back_ends(__package__)

_OPTIONS = "int? frozen_row, bool average"


def _fake_sparse_gradient(upstream: Any, indices: Any, shape: Any, *_: Any) -> tuple[Any, Any]:
    touched = unknown_size()
    return empty((touched,), upstream, "int64"), upstream.new_empty((touched, *shape[1:]))


def _differentiate(saved: Any, _: Any, upstream: Any) -> list[Any]:
    from nopad.tensors.sparse.tensors import row_sparse_tensor

    held, shape, indices, axis, mode, sparse_grad, *options = saved
    torch, dtype = namespace(upstream), upstream.dtype
    narrow = upstream.float() if upstream.itemsize == 1 else upstream  # float8 has no promotion
    wide = narrow.to(torch.promote_types(narrow.dtype, torch.float32))
    if not sparse_grad:
        return [_DENSE_GRADIENT(wide, indices, shape, axis, mode, *options).to(dtype)]
    rows, values = _SPARSE_GRADIENT(wide, indices, shape, mode, *options)
    # Torch moves a gradient that nothing else holds into `.grad` without its coalesced flag, and
    # the optimiser then sorts it again. One that is held is cloned, with the flag.
    held[:] = [row_sparse_tensor(values.to(dtype), rows, shape)]
    return held


TAKE = Operator(
    f"take(Tensor a, Tensor indices, int axis, str mode, bool sparse_grad, {_OPTIONS}) -> Tensor",
    cpu=cpu.take,
    gpu=gpu.take,
    portable=portable.take,
    fake=lambda a, indices, axis, *_: a.new_empty(
        (*a.shape[:axis], *indices.shape, *a.shape[axis + 1 :])
    ),
    gradient=Gradient(
        lambda inputs, output: ([], inputs[0].shape, *inputs[1:]),
        _differentiate,
        is_linear=lambda inputs: True,
        is_sparse=lambda inputs: inputs[4],
    ),
    copies=True,
    onnx=onnx.take,
)
_DENSE_GRADIENT = Operator(
    "take_dense_gradient(Tensor upstream, Tensor indices, SymInt[] shape, int axis, str mode, "
    f"{_OPTIONS}) -> Tensor",
    cpu=cpu.dense_gradient,
    gpu=gpu.dense_gradient,
    fake=lambda upstream, indices, shape, *_: upstream.new_empty(shape),
)
_SPARSE_GRADIENT = Operator(
    f"take_sparse_gradient(Tensor upstream, Tensor indices, SymInt[] shape, str mode, {_OPTIONS})"
    " -> (Tensor, Tensor)",
    cpu=cpu.sparse_gradient,
    gpu=gpu.sparse_gradient,
    fake=_fake_sparse_gradient,
)
POSITIONS = Operator(
    "take_positions(Tensor indices, SymInt size, str mode) -> Tensor",
    cpu=lambda indices, size, mode: resolve(indices, size, mode).copy(),
    gpu=gpu.checked_positions,
    fake=lambda indices, *_: indices.new_empty(indices.numel()),
)
