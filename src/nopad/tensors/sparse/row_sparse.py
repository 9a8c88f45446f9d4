"""`RowSparse`: an array of which only some rows are stored."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from nopad.tensors.arrays import Array, HostArray, dtype_name, is_torch, to_host
from nopad.tensors.checks import as_array, as_int, as_integers, check_shape, first_outside
from nopad.tensors.shape import read_only


class RowSparse:
    """An array that stores some whole rows and is zero elsewhere, as an embedding's gradient is.

    It holds NumPy arrays. Its counterpart in torch is a COO tensor with one sparse dimension.

    Args:
        values: `(stored, ...)`, the stored rows. They are never copied.
        indices: `(stored,)`, where each row belongs: rising, with no repeats. They are copied to
            a read-only int64 array.
        shape: `(rows, ...)`, the shape of the whole array.

    Example:
        >>> import numpy as np
        >>> s = RowSparse(np.array([[1.0, 2.0]]), [1], (3, 2))
        >>> s.to_dense().tolist()
        [[0.0, 0.0], [1.0, 2.0], [0.0, 0.0]]
    """

    __module__ = "nopad"  # pickles name the public path, which never moves
    __slots__ = ("_indices", "_shape", "_values")
    _values: Array
    _indices: HostArray
    _shape: tuple[int, ...]

    def __init__(self, values: Any, indices: Any, shape: Iterable[int]) -> None:
        op = "RowSparse"
        if is_torch(values):
            raise TypeError(
                f"{op}: values must be a NumPy array, but is a tensor. "
                "With torch, use torch.sparse_coo_tensor(indices[None], values, shape)."
            )
        sizes = tuple(shape) if isinstance(shape, Iterable) else ()
        if not sizes:
            raise ValueError(f"{op}: shape must be a tuple (rows, ...), but is {shape!r}.")
        sizes = tuple(as_int(op, "each size in shape", size, least=0) for size in sizes)
        values, indices = as_array(op, "values", values), _as_rows(op, "indices", indices, sizes[0])
        check_shape(op, "values", values, len(indices), *sizes[1:])
        check_rising(op, "indices", indices)
        self._values, self._indices, self._shape = values, read_only(indices.copy()), sizes

    @property
    def values(self) -> Array:
        """The stored rows."""
        return self._values

    @property
    def indices(self) -> HostArray:
        """The position of each stored row, rising."""
        return self._indices

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense array."""
        return self._shape

    @property
    def ndim(self) -> int:
        """The length of `shape`."""
        return len(self._shape)

    @property
    def dtype(self) -> Any:
        """The dtype of the values."""
        return self._values.dtype

    def to_dense(self) -> HostArray:
        """A new array, with zeros in the rows that are not stored."""
        dense = np.zeros(self._shape, self.dtype)
        dense[self._indices] = self._values
        return dense

    def retain(self, rows: Any) -> "RowSparse":
        """Store exactly `rows`, given in any order; those that were not stored hold zeros.

        As in MXNet, an array that stores nothing gives another that stores nothing.
        """
        rows = np.unique(_as_rows("RowSparse.retain", "rows", rows, self._shape[0]))
        if not len(self._indices):
            rows = rows[:0]
        found, places = locate(rows, self._indices)
        values = np.zeros((len(rows), *self._shape[1:]), self.dtype)
        values[found] = self._values[places]
        return trusted(values, rows, self._shape)

    def __array__(self, *_: Any, **__: Any) -> HostArray:
        raise TypeError("RowSparse: it never becomes dense implicitly. Call .to_dense().")

    def __reduce__(self) -> tuple[Any, ...]:
        return RowSparse, (self._values, self._indices, self._shape)

    def __repr__(self) -> str:
        kind = f"{dtype_name(self._values)}{list(self._shape)}"
        return f"RowSparse({kind}, stored_rows={len(self._indices)})"


def trusted(values: Array, indices: HostArray, shape: Iterable[int]) -> RowSparse:
    """Build a `RowSparse` with no check and no copy. Inside an operator, it may hold a tensor."""
    rows = object.__new__(RowSparse)
    rows._values, rows._indices, rows._shape = values, read_only(indices.view()), tuple(shape)
    return rows


def locate(wanted: HostArray, stored: HostArray) -> tuple[HostArray, HostArray]:
    """Which of `wanted` are among the rising `stored`: their positions in the one and the other."""
    places = np.searchsorted(stored, wanted)
    inside = np.flatnonzero(places < len(stored))
    found = inside[stored[places[inside]] == wanted[inside]]
    return found, places[found]


def check_rising(op: str, name: str, indices: HostArray) -> None:
    stalls = indices[1:] <= indices[:-1]
    if stalls.any():
        bad = int(stalls.argmax())
        raise ValueError(
            f"{op}: {name} must rise, but {indices[bad]} is followed by {indices[bad + 1]}. "
            "Sort the rows, and add up repeated ones."
        )


def _as_rows(op: str, name: str, rows: Any, count: int) -> HostArray:
    rows = to_host(as_integers(op, name, rows))
    check_shape(op, name, rows, "stored")
    if (bad := first_outside(rows, 0, count)) is not None:
        raise IndexError(
            f"{op}: {name}[{bad}] is {rows[bad]}, but there are {count} rows, "
            f"so it must be in [0, {count})."
        )
    return rows
