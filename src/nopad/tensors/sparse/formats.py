"""Between the callers' sparse types and the operators' own, `Csr` and `RowSparse`.

SciPy is imported only to build a result: a SciPy operand can only arrive once it is loaded.
"""

import sys
from typing import Any, Protocol

import numpy as np

from nopad import torch_bridge as bridge
from nopad.tensors.arrays import Array, HostArray, astype, is_torch
from nopad.tensors.checks import as_array
from nopad.tensors.sparse.csr import Csr, check_coordinates, checked_csr, index_dtype
from nopad.tensors.sparse.row_sparse import RowSparse


class SciPyMatrix(Protocol):
    """One of SciPy's sparse arrays or matrices."""

    def tocsr(self) -> Any: ...
    def toarray(self) -> HostArray: ...


def is_sparse(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return False
    if is_torch(value):
        return value.layout != bridge.modules["torch"].strided and not value.is_nested
    return isinstance(value, RowSparse) or (
        hasattr(value, "tocsr") and "scipy.sparse" in sys.modules
    )


def unpack(op: str, name: str, value: Any) -> Array | Csr | RowSparse:
    """Check an operand of any storage. The values of a tensor stay differentiable."""
    if not is_sparse(value):
        return as_array(op, name, value)
    if isinstance(value, RowSparse):
        return value
    if is_torch(value):
        from nopad.tensors.sparse.tensors import from_tensor

        return from_tensor(op, name, value)
    return _from_scipy(op, name, value)


def pack(stored: Array | Csr | RowSparse, *operands: Any) -> Any:
    """Give a result the caller's type: a SciPy matrix if one of `operands` is, else an array."""
    if not isinstance(stored, Csr | RowSparse):
        return stored
    if isinstance(stored, Csr):
        dtype = index_dtype(len(stored.indices), stored.shape).__name__
        indptr, indices = (astype(part, dtype) for part in stored[:2])
        stored = stored._replace(indptr=indptr, indices=indices)
    if is_torch(stored.values):
        from nopad.tensors.sparse.tensors import to_tensor

        return to_tensor(stored)
    return to_scipy(stored, *operands) if isinstance(stored, Csr) else stored


def to_scipy(csr: Csr, *operands: Any) -> Any:
    """Wrap host arrays, with no check, and no copy unless SciPy lacks their dtype."""
    import scipy.sparse

    kind = "matrix" if any(isinstance(x, scipy.sparse.spmatrix) for x in operands) else "array"
    dtype = csr.values.dtype.newbyteorder("=")
    dtype = np.dtype("float32") if dtype.kind not in "biu" and dtype.itemsize == 2 else dtype
    # Given the arrays, the constructor might scan or copy them, so they replace an empty matrix's.
    matrix = getattr(scipy.sparse, f"{'csc' if csr.by_column else 'csr'}_{kind}")(csr.shape)
    matrix.indptr, matrix.indices = csr.indptr, csr.indices
    matrix.data = csr.values.astype(dtype, copy=False)
    return matrix


def _from_scipy(op: str, name: str, matrix: Any) -> Csr:
    if len(matrix.shape) != 2:
        raise ValueError(
            f"{op}: {name} is sparse, so it must be a matrix, but has shape {matrix.shape}. "
            "Reshape it, or call .toarray()."
        )
    if matrix.format not in ("csr", "csc", "coo"):
        raise TypeError(
            f"{op}: {name} must be CSR, CSC or COO, but is {matrix.format.upper()}. Call .tocsr()."
        )
    if matrix.format == "coo":
        check_coordinates(op, name, [matrix.row, matrix.col], matrix.shape)
        matrix = matrix.tocsr()
    shape = int(matrix.shape[0]), int(matrix.shape[1])
    values = as_array(op, name, matrix.data)
    csr = Csr(matrix.indptr, matrix.indices, values, shape, matrix.format == "csc")
    return checked_csr(op, name, csr)
