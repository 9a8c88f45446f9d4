"""Whether the product of two compressed matrices will fit in memory, without storing it."""

from itertools import pairwise
from typing import Any

import numpy as np

from nopad.cpu.runtime import memory
from nopad.tensors import offsets
from nopad.tensors.arrays import HostArray
from nopad.tensors.sparse.csr import Csr, index_dtype
from nopad.tensors.sparse.formats import to_scipy

_ENTRIES_AT_ONCE = 1 << 22


def check_product_fits(left: Csr, right: Csr) -> None:
    """Raise `MemoryError` if it will not. Bounds settle most cases, and the rest are counted."""
    height, width = shape = left.shape[0], right.shape[1]

    def check(entries: int) -> None:
        index_bytes = np.dtype(index_dtype(entries, shape)).itemsize
        memory.check_fits(entries * (left.values.itemsize + index_bytes))

    def fits(entries: int) -> bool:
        try:
            check(entries)
        except MemoryError:
            return False
        return True

    if fits(min(height * width, len(left.indices) * len(right.indices))):
        return
    # An entry of `left` reaches as many entries of the product as a row of `right` stores.
    if fits(int(_row_lengths(left.T).astype(float) @ _row_lengths(right))):
        return
    a, b = _pattern(left), _pattern(right)
    reach = offsets.to_lengths(b.indptr)[a.indices].astype(np.int64)
    starts = a.indptr[np.flatnonzero(offsets.to_lengths(a.indptr))]
    check(int(np.maximum.reduceat(reach, starts).sum()))  # a row has at least its longest reach

    most = np.minimum(offsets.to_lengths(offsets.from_lengths(reach)[a.indptr]), width)
    blocks = offsets.from_lengths(most)[:-1] // _ENTRIES_AT_ONCE
    counted, uncounted = 0, int(most.sum())
    for first, last in pairwise([*np.unique(blocks, return_index=True)[1], height]):
        if fits(counted + uncounted):
            return
        counted += (a[first:last] @ b).nnz
        uncounted -= int(most[first:last].sum())
        check(counted)


def _row_lengths(csr: Csr) -> HostArray:
    if csr.by_column:
        return np.bincount(csr.indices, minlength=csr.shape[0])
    return offsets.to_lengths(csr.indptr)


def _pattern(csr: Csr) -> Any:
    """A SciPy CSR array that is true, once, wherever `csr` stores anything."""
    pattern = to_scipy(csr._replace(values=np.ones(len(csr.indices), bool))).tocsr(copy=True)
    pattern.sum_duplicates()
    return pattern
