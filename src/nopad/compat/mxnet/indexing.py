"""MXNet's look-ups, which clip by default and accept float indices."""

from typing import Any

from nopad.compat.arguments import check_flags, truncated
from nopad.compat.mxnet.sparse import cast_storage, storage_of
from nopad.ops.dot.api import to_format
from nopad.ops.take.api import take as take_entries
from nopad.tensors.arrays import Array, is_torch, to_host
from nopad.tensors.checks import as_array, check_shape
from nopad.tensors.sparse.formats import is_sparse


def take(
    a: Any, indices: Any, axis: int = 0, mode: str = "clip", *, name: str | None = None
) -> Any:
    """As `nopad.take`, but floats are truncated, and "raise" rejects negative indices too."""
    indices = truncated("take", "indices", indices)
    if mode == "raise" and (lowest := to_host(indices).min(initial=0)) < 0:
        raise IndexError(
            f"take: indices holds {lowest}, but mode 'raise' accepts no negative index. "
            "To count from the end, use mode='wrap'."
        )
    if storage_of(a) == "row_sparse":
        a = cast_storage(a, "default")
    if is_sparse(a) and axis in (1, -1):
        return to_format(_transposed(take_entries(_transposed(a), indices, mode=mode)), "csr")
    return take_entries(a, indices, axis, mode=mode)


def Embedding(
    data: Any,
    weight: Any,
    input_dim: int | None = None,
    output_dim: int | None = None,
    dtype: Any = "float32",
    sparse_grad: bool = False,
    *,
    name: str | None = None,
) -> Array:
    """The rows `data` of `weight`, with indices clipped. The result has the dtype of `weight`."""
    op = "Embedding"
    check_flags(op, sparse_grad=sparse_grad)
    if storage_of(weight) == "row_sparse":  # as MXNet saves the tables that it trained sparsely
        weight, sparse_grad = cast_storage(weight, "default"), False
    weight = as_array(op, "weight", weight)
    check_shape(op, "weight", weight, input_dim or "input_dim", output_dim or "output_dim")
    return take_entries(weight, truncated(op, "data", data), mode="clip", sparse_grad=sparse_grad)


def _transposed(matrix: Any) -> Any:
    matrix = to_format(matrix, "csr")
    return matrix.t() if is_torch(matrix) else matrix.T
