"""`Csr`: the checked form in which operators hold a SciPy or torch sparse matrix."""

from typing import Any, NamedTuple

import numpy as np

from nopad.tensors.arrays import Array, HostArray, lasting_view
from nopad.tensors.checks import as_integers, first_outside
from nopad.tensors.offsets import sequence_ids, sequence_of

_INT32_LIMIT = 2**31


class Csr(NamedTuple):
    """A compressed matrix. A *line* is a row or, if `by_column`, a column; so `T` costs nothing.

    Line i holds the entries from `indptr[i]` to `indptr[i + 1]`, which may be unsorted or repeated.
    Both index arrays are on the host, whatever the kind of `values`.
    """

    indptr: HostArray
    indices: HostArray
    values: Any
    shape: tuple[int, int]
    by_column: bool = False

    @property
    def T(self) -> "Csr":
        return self._replace(shape=(self.shape[1], self.shape[0]), by_column=not self.by_column)

    def coordinates(self) -> tuple[HostArray, HostArray]:
        """The row and the column of every entry."""
        lines, across = sequence_ids(self.indptr), self.indices.astype(np.int64, copy=False)
        return (across, lines) if self.by_column else (lines, across)


def index_dtype(entries: int, shape: tuple[int, ...]) -> type[np.signedinteger]:
    return np.int32 if max(entries, *shape) < _INT32_LIMIT else np.int64


def checked_csr(op: str, name: str, csr: Csr) -> Csr:
    """Bring index arrays of any kind to the host and to one dtype, and check them.

    Kernels take all this for granted, and neither SciPy nor torch checks it by default.
    """
    pattern = [lasting_view(csr.indptr), lasting_view(csr.indices)]
    if any(part.dtype != np.int32 for part in pattern):
        pattern = [as_integers(op, f"the indices of {name}", part) for part in pattern]
    csr = csr._replace(indptr=pattern[0], indices=pattern[1])
    indptr, indices, values, shape, by_column = csr
    lines, length = shape[::-1] if by_column else shape
    line, across = ("column", "row") if by_column else ("row", "column")
    fault = f"{op}: {name} is malformed:"
    if indptr.shape != (lines + 1,):
        raise ValueError(
            f"{fault} it has {lines} {line}s, so indptr must have shape ({lines + 1},), "
            f"not {indptr.shape}."
        )
    if indices.ndim != 1 or tuple(values.shape) != indices.shape:
        raise ValueError(
            f"{fault} its indices and values must be vectors of one length, but have shapes "
            f"{indices.shape} and {tuple(values.shape)}."
        )
    falls = indptr[1:] < indptr[:-1]
    if np.count_nonzero(falls):
        bad = int(falls.argmax())
        raise ValueError(
            f"{fault} indptr must not fall, but {line} {bad} runs from {indptr[bad]} to "
            f"{indptr[bad + 1]}."
        )
    if indptr[0] != 0 or indptr[-1] != len(indices):
        raise ValueError(
            f"{fault} indptr must run from 0 to its {len(indices)} entries, but runs from "
            f"{indptr[0]} to {indptr[-1]}."
        )
    if (entry := first_outside(indices, 0, length)) is not None:
        raise ValueError(
            f"{fault} {line} {sequence_of(indptr, entry)} has an entry in {across} "
            f"{indices[entry]}, but the shape is {shape}, so it must be in [0, {length})."
        )
    return csr


def checked_pattern(
    indptr: Any, indices: Any, values: Array, shape: tuple[int, int], by_column: bool = False
) -> Csr:
    """The matrix that one of `dot`'s registered operators was given in parts."""
    return checked_csr("dot", "the sparse operand", Csr(indptr, indices, values, shape, by_column))


def check_coordinates(
    op: str, name: str, coordinates: list[HostArray], shape: tuple[int, ...]
) -> None:
    for axis, (places, size) in enumerate(zip(coordinates, shape, strict=False)):
        if (bad := first_outside(places, 0, size)) is not None:
            raise ValueError(
                f"{op}: {name} is malformed: entry {bad} is at {places[bad]} on axis {axis}, "
                f"but the shape is {shape}, so it must be in [0, {size})."
            )
