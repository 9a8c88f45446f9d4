"""Build sparse and ragged arrays from the parts that a file holds, checking that they agree."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from nopad.io.loaded import Loaded
from nopad.io.source import as_damage, byte_size
from nopad.tensors.arrays import HostArray
from nopad.tensors.checks import check_shape, first_outside
from nopad.tensors.errors import FormatError
from nopad.tensors.offsets import check_lod, check_offsets
from nopad.tensors.ragged import Ragged
from nopad.tensors.sparse.row_sparse import RowSparse

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def csr(
    what: str, shape: Sequence[int], data: HostArray, indices: HostArray, indptr: HostArray
) -> "csr_array":
    from scipy.sparse import csr_array

    if len(shape) != 2 or min(shape) < 0:
        raise FormatError(f"{what} is CSR, but has shape {tuple(shape)}.")
    indices, indptr = _as_indices(what, indices), _as_indices(what, indptr)
    with as_damage(lead=""):
        check_shape(what, "data", data, len(indices))
        check_shape(what, "indptr", indptr, shape[0] + 1)
        check_offsets(what, "indptr", indptr, len(indices), "stored values")
    _check_range(what, "column", indices, shape[1])
    if data.dtype == np.float16:
        data = data.astype(np.float32)  # SciPy has no half precision
    index = np.int32 if max(*shape, len(indices)) < 2**31 else np.int64
    return csr_array((data, indices.astype(index), indptr.astype(index)), tuple(shape))


def row_sparse(what: str, shape: Sequence[int], data: HostArray, indices: HostArray) -> RowSparse:
    if not shape:
        raise FormatError(f"{what} is row-sparse, but has no axes.")
    byte_size(data.dtype, shape, what)
    indices = _as_indices(what, indices)
    with as_damage(lead=""):
        check_shape(what, "data", data, len(indices), *shape[1:])
    _check_range(what, "row", indices, shape[0])
    if (np.diff(indices) <= 0).any():  # MXNet's retain leaves rows in the order asked for
        order = np.argsort(indices)
        data, indices = data[order], indices[order]
        if (repeats := np.diff(indices) == 0).any():
            raise FormatError(f"{what} stores row {indices[repeats.argmax()]} twice.")
    return RowSparse(data, indices, tuple(shape))


def ragged(what: str, values: HostArray, lod: Sequence[HostArray]) -> Ragged:
    if not values.ndim or not lod:
        raise FormatError(f"{what} is ragged, but lacks rows or offsets.")
    lod = [_as_indices(what, level) for level in lod]
    with as_damage(lead=""):
        check_lod(what, lod, len(values))
    return Ragged(values, *lod)


def pop_sparse(what: str, kind: str, arrays: dict[str, HostArray], stem: str) -> Loaded:
    """Assemble a "csr" or "row_sparse" array from the `arrays` named `stem` and a part's name."""
    parts = ["data", "indices", "indptr"] if kind == "csr" else ["data", "indices"]
    shape, *stored = pop_parts(what, arrays, [stem + part for part in ("shape", *parts)])
    if shape.ndim != 1 or shape.dtype.kind != "i":
        raise FormatError(f"the shape of {what} is not a vector of integers.")
    build = csr if kind == "csr" else row_sparse
    return build(what, shape.tolist(), *stored)


def pop_parts(what: str, arrays: dict[str, HostArray], names: list[str]) -> list[HostArray]:
    if missing := [name for name in names if name not in arrays]:
        raise FormatError(f"{what} lacks its parts {missing}.")
    return [arrays.pop(name) for name in names]


def _as_indices(what: str, array: HostArray) -> HostArray:
    if array.ndim != 1 or array.dtype.kind != "i":
        raise FormatError(
            f"the indices of {what} must be a vector of signed integers, "
            f"but are {array.dtype} with shape {array.shape}."
        )
    return array.astype(np.int64, copy=False)


def _check_range(what: str, axis: str, indices: HostArray, size: int) -> None:
    if (bad := first_outside(indices, 0, size)) is not None:
        raise FormatError(f"{what} stores {axis} {indices[bad]}, but has {size} {axis}s.")
