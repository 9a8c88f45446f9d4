"""MXNet's storage types: "default", "csr" and "row_sparse"."""

import math
from typing import Any

import numpy as np

from nopad.compat.arguments import check_flags, truncated
from nopad.ops.dot.api import dot as multiply, to_format
from nopad.tensors.arrays import Array, is_torch, like, to_host
from nopad.tensors.checks import as_array, check_choice, check_shape, first_outside
from nopad.tensors.sparse.formats import is_sparse, unpack
from nopad.tensors.sparse.row_sparse import RowSparse
from nopad.torch_bridge.forms import may_train

_FORMATS = {"default": "dense", "csr": "csr", "row_sparse": "row_sparse"}


def dot(
    lhs: Any,
    rhs: Any,
    transpose_a: bool = False,
    transpose_b: bool = False,
    forward_stype: str | None = None,
    *,
    name: str | None = None,
    sparse_grad: bool = False,
) -> Any:
    """As `nopad.dot`, with MXNet's default storage and its N-d dense products.

    By default, dense x CSR is CSR, and CSR transposed x dense or row-sparse is row-sparse.
    `sparse_grad` stands for `rhs.attach_grad(stype="row_sparse")`.
    """
    check_flags("dot", transpose_a=transpose_a, transpose_b=transpose_b, sparse_grad=sparse_grad)
    if forward_stype is not None:
        check_choice("dot", "forward_stype", forward_stype, _FORMATS)
    stypes = storage_of(lhs), storage_of(rhs)
    if stypes == ("default", "default") and not sparse_grad:
        product = _dense_dot(lhs, rhs, transpose_a, transpose_b)
        return cast_storage(product, forward_stype) if forward_stype else product
    usual = "default"
    if stypes == ("default", "csr") and not transpose_a and np.ndim(lhs) == 2:
        usual = "csr"
    elif stypes in (("csr", "default"), ("csr", "row_sparse")) and transpose_a and not transpose_b:
        usual = "row_sparse"
    stype = forward_stype or usual

    options: Any = {
        "transpose_a": transpose_a,
        "transpose_b": transpose_b,
        "sparse_grad": sparse_grad,
    }
    result = multiply(lhs, rhs, out_format=_FORMATS[stype], **options)
    # nopad differentiates stored entries alone. MXNet also differentiates the rows that an
    # operand lacks and the zeros that a result drops, for which it too computes densely.
    lacks_rows = [storage_of(x) == "row_sparse" and may_train(x) for x in (lhs, rhs)]
    drops_zeros = stype != "default" and (stype != usual or transpose_b)
    if not (any(lacks_rows) or (drops_zeros and may_train(lhs, rhs))):
        return result
    from nopad.compat.autograd import StoredAs

    pairs = zip((lhs, rhs), lacks_rows, strict=True)
    a, b = [x.to_dense(masked_grad=False) if lacks else x for x, lacks in pairs]
    return StoredAs.apply(multiply(a, b, out_format="dense", **options), result.detach())


def cast_storage(data: Any, stype: str, *, name: str | None = None) -> Any:
    """Convert to another storage type, as `nopad.to_format` does."""
    check_choice("cast_storage", "stype", stype, _FORMATS)
    result = to_format(data, _FORMATS[stype])
    if not may_train(data) or storage_of(data) == stype:
        return result
    from nopad.compat.autograd import StoredAs

    return StoredAs.apply(data.to_dense(masked_grad=False), result.detach())


def retain(data: Any, indices: Any, *, name: str | None = None) -> Any:
    """Store exactly the rows `indices` of row-sparse `data`, or nothing if it stores nothing."""
    op = "retain"
    if storage_of(data) != "row_sparse":
        raise TypeError(
            f"{op}: data must be row-sparse, but its storage is {storage_of(data)!r}. "
            "Call cast_storage(data, 'row_sparse')."
        )
    rows = to_host(truncated(op, "indices", indices))
    check_shape(op, "indices", rows, "rows")
    if (bad := first_outside(rows, 0, data.shape[0])) is not None:
        raise IndexError(
            f"{op}: indices[{bad}] is {rows[bad]}, but data has {data.shape[0]} rows, "
            f"so it must be in [0, {data.shape[0]})."
        )
    if not is_torch(data):
        return data.retain(rows)
    from nopad.compat.autograd import Retain

    unpack(op, "data", data)  # torch does not check the indices of a sparse tensor
    return Retain.apply(data, like(np.unique(rows), data))


def storage_of(value: Any) -> str:
    if not is_sparse(value):
        return "default"
    is_hybrid = is_torch(value) and value.is_sparse and value.sparse_dim() == 1
    return "row_sparse" if is_hybrid or isinstance(value, RowSparse) else "csr"


def _dense_dot(lhs: Any, rhs: Any, transpose_a: bool, transpose_b: bool) -> Array:
    """Contract the last axis of `lhs` and the first of `rhs`; a transpose picks the other end."""
    a, a_rest = _as_matrix("lhs", lhs, inner_first=transpose_a)
    b, b_rest = _as_matrix("rhs", rhs, inner_first=not transpose_b)
    product = multiply(a, b, transpose_a=transpose_a, transpose_b=transpose_b)
    return product.reshape(a_rest + b_rest or (1,))


def _as_matrix(name: str, value: Any, *, inner_first: bool) -> tuple[Array, tuple[int, ...]]:
    """Merge all axes but the contracted one, and return their sizes too."""
    array = as_array("dot", name, value)
    if not array.ndim:
        raise ValueError(f"dot: {name} is a scalar, but needs at least one axis. Use * instead.")
    rest = tuple(array.shape[1:] if inner_first else array.shape[:-1])
    if inner_first:
        return array.reshape(array.shape[0], math.prod(rest)), rest
    return array.reshape(math.prod(rest), array.shape[-1]), rest
