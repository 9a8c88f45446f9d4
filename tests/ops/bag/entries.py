from functools import partial

import nopad
from nopad import Ragged
from tests.ops.bag import reference
from tests.table import Operator


def sample(rng, lengths, size=11, width=19):
    ids = Ragged.from_lengths(rng.integers(0, size, sum(lengths)), lengths)
    return rng.standard_normal((size, width)), ids


def sample_weighted(rng, lengths, size=11, width=19):
    table, ids = sample(rng, lengths, size, width)
    return table, ids, ids.with_values(rng.uniform(-1, 1, sum(lengths)))


def bad(table, ids, *weights):
    for case, error, pattern in [
        ((table, ids + 11), IndexError, r"embedding_bag: ids.values\[0\] is \d+"),
        ((table, ids - 11), IndexError, r"must be in \[0, 11\)"),
        ((table, ids / 2), TypeError, "ids must hold integers"),
        ((table, ids.values), TypeError, "ids must be a Ragged"),
        ((table, ids[..., None]), ValueError, "ids.values has shape"),
        ((table[0], ids), ValueError, r"must be \(rows, width\)"),
        ((table.astype(int), ids), TypeError, "table must be float"),
    ]:
        yield (*case, *weights), error, pattern
    for given in weights:
        yield (table, ids, given.values[1:]), ValueError, "weights has shape"
        yield (table, ids, given[::-1]), ValueError, "different offsets"


def _row(name, mode, draw=sample, **options):
    def call(function, table, ids, weights=None):
        return function(table, ids, mode, weights=weights, **options)

    calls = (partial(call, f) for f in (nopad.embedding_bag, reference.embedding_bag))
    return Operator(name, *calls, draw, bad)


ENTRIES = [
    _row("bag-mean", "mean"),
    _row("bag-max-padded", "max", padding_idx=3),
    _row("bag-weighted-padded", "sum", sample_weighted, padding_idx=3),
]
