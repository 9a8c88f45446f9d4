"""The table holds dense arrays only, so these rows build their CSR operand from its values."""

import numpy as np
import scipy.sparse
import torch

import nopad
from nopad import Ragged
from nopad.tensors.sparse.csr import Csr
from nopad.tensors.sparse.formats import pack
from tests.ops.dot import reference
from tests.table import Operator

COLUMNS, WIDTH = 31, 19


def _matrix(entries, columns):
    shape = len(entries), COLUMNS
    if torch.is_tensor(entries.values):
        pattern = entries.offsets.numpy(), columns.numpy(force=True)
        return pack(Csr(*pattern, entries.values, shape))
    matrix = scipy.sparse.csr_array(shape)
    matrix.indptr, matrix.indices, matrix.data = entries.offsets, columns, entries.values
    return matrix


def _dense_matrix(entries, columns):
    rows = torch.repeat_interleave(entries.lengths)
    return entries.values.new_zeros(len(entries), COLUMNS).index_put(
        (rows, columns), entries.values
    )


def _row(name, *, on_right, transpose):
    def product(function, build):
        def call(entries, columns, dense):
            matrix = build(entries, columns)
            if on_right:
                return function(dense.T, matrix, transpose_b=transpose)
            return function(matrix, dense, transpose_a=transpose)

        return call

    def sample(rng, lengths):
        columns = [column for n in lengths for column in np.sort(rng.permutation(COLUMNS)[:n])]
        entries = Ragged.from_lengths(rng.standard_normal(sum(lengths)), lengths)
        inner = COLUMNS if on_right == transpose else len(lengths)
        return entries, np.array(columns, np.int64), rng.standard_normal((inner, WIDTH))

    def bad(entries, columns, dense):
        yield (entries, columns + COLUMNS, dense), ValueError, "row 0 has an entry in column"
        yield (entries, columns - COLUMNS, dense), ValueError, r"must be in \[0, 31\)"
        yield (entries, columns, dense[1:]), ValueError, "inner sizes .* must be equal"

    call, exact = product(nopad.dot, _matrix), product(reference.dot, _dense_matrix)
    return Operator(name, call, exact, sample, bad)


ENTRIES = [
    _row("dot-csr-dense", on_right=False, transpose=False),
    _row("dot-csrT-dense", on_right=False, transpose=True),
    _row("dot-dense-csr", on_right=True, transpose=False),
    _row("dot-dense-csrT", on_right=True, transpose=True),
]
