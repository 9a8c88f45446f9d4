from functools import partial

import numpy as np

import nopad
from nopad import Ragged
from tests.ops.take import reference
from tests.table import Operator


def _rows_sample(rng, lengths):
    ids = rng.integers(-11, 11, sum(lengths))
    return rng.standard_normal((11, 19)), Ragged.from_lengths(ids, lengths)


def _rows_bad(a, ids):
    yield (a, ids.with_values(ids.values + 22)), IndexError, r"take: indices\[0\] is \d+"
    yield (a, ids.with_values(ids.values - 22)), IndexError, r"must be in \[-11, 11\)"
    yield (a, ids.with_values(ids.values / 2)), TypeError, "indices must hold integers"
    yield (a[:0], ids), IndexError, "the axis is empty"


def _along(axis, mode):
    def sample(rng, lengths):
        return rng.standard_normal((3, 7, 10)), rng.integers(-15, 15, (2, sum(lengths)))

    def bad(a, indices):
        yield (a[:, :0, :0], indices), IndexError, "the axis is empty"
        yield (np.array(1.0), indices), ValueError, "a has 0 axes"

    call, exact = (partial(f, axis=axis, mode=mode) for f in (nopad.take, reference.take))
    return Operator(f"take-axis{axis}-{mode}", call, exact, sample, bad)


def _rows_reference(a, ids):
    return ids.with_values(reference.take(a, ids.values))


ENTRIES = [
    Operator("take-rows", nopad.take, _rows_reference, _rows_sample, _rows_bad),
    _along(1, "clip"),
    _along(-1, "wrap"),
]
