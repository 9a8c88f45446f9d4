"""Ctrl-C is heard within one huge row, sum or sequence, which no cut into tasks can shorten."""

from functools import partial

import numpy as np
import pytest
import scipy.sparse

from nopad import Ragged, dot, sequence_pool, sequence_softmax, take
from nopad.ops.dot.cpu import operators as products
from nopad.ops.rows.cpu import indices, operators as rows
from nopad.ops.sequence.cpu import pool, softmax
from nopad.tensors.shape import Shape
from nopad.tensors.sparse.csr import Csr
from tests.table import assert_same_bits

SIZE = 1 << 19
VALUES = np.arange(SIZE, dtype=np.float32) % 7
KEYS, ZEROS, ONE_LINE = np.arange(SIZE), np.zeros(SIZE, np.int64), np.array([0, SIZE])
ROW, COLUMN = VALUES[None], VALUES[:, None]
LINE = Csr(ONE_LINE, KEYS, VALUES, (1, SIZE))
SPARSE_ROW = scipy.sparse.csr_array((VALUES, KEYS, ONE_LINE))
SLABS = VALUES.reshape(2, -1)

CALLS = {
    "take": partial(take, ROW, [0]),
    "renumber": partial(indices.renumber, KEYS, SIZE),
    "group": partial(indices.group, KEYS % 5, 5),
    "repeats": partial(rows.dense_gradient, COLUMN, ZEROS, (1, 1), 0, "raise", None, False),
    "slabs": partial(
        rows.dense_gradient, SLABS, ZEROS[::2].copy(), (2, 1), 1, "raise", None, False
    ),
    "long sum": partial(dot, SPARSE_ROW, COLUMN),
    "wide sum": partial(dot, scipy.sparse.csr_array(ROW[:, 1:2]), np.tile(ROW, 8)),
    "panel": partial(dot, np.tile(ROW, (2, 1)), SPARSE_ROW.T),
    "sample": partial(products.sample, ONE_LINE, KEYS, COLUMN[1:2], COLUMN),
    "row products": partial(products.row_products, LINE, ZEROS[:1], LINE, ZEROS[:1]),
}
for width in (1, 4, SIZE):
    x = np.tile(VALUES, 4 if width == SIZE else 1).reshape(-1, width)
    batch = Ragged.from_lengths(x, [len(x)])
    shape = Shape("test", "offsets", batch.offsets, len(x))
    CALLS |= {
        f"sum {width}": partial(sequence_pool, batch, "sum"),
        f"max {width}": partial(sequence_pool, batch, "max"),
        f"softmax {width}": partial(sequence_softmax, batch),
        f"sum gradient {width}": partial(pool.sum_backward, x[:1], shape, "mean", len(x)),
        f"max gradient {width}": partial(pool.extreme_backward, x[:1], shape, x, x[:1] + 6),
        f"softmax gradient {width}": partial(softmax.backward, x, shape, x),
    }


@pytest.mark.parametrize("name", CALLS)
def test_one_long_loop_can_be_interrupted(name, use_threads, request):
    use_threads(1)
    expected = CALLS[name]()
    polls = request.getfixturevalue("polls")
    assert_same_bits(CALLS[name](), expected)
    assert len(polls) >= 8
    polls.append(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        CALLS[name]()
    assert_same_bits(CALLS[name](), expected)
