from functools import partial

import numpy as np
import torch

import nopad
from nopad import Ragged
from tests.ops.sequence import reference
from tests.table import Operator


def ragged(rng, lengths, *row_shape):
    # Multiples of 1/64 survive half precision, and tie now and then.
    return Ragged.from_lengths(rng.integers(-128, 128, (sum(lengths), *row_shape)) / 64, lengths)


def _one(*row_shape):
    return lambda rng, lengths: (ragged(rng, lengths, *row_shape),)


def _needs_ragged(x):
    yield (x.values,), TypeError, "x must be a Ragged"


def _needs_ragged_floats(x):
    yield from _needs_ragged(x)
    yield (x.with_values(x.values.astype(np.int32)),), TypeError, "x must be float16.*is int32"


def _needs_reals(x):
    yield (x.with_values(x.values.astype(np.complex64)),), TypeError, "x must be float16"


def _pool(mode):
    call = partial(nopad.sequence_pool, mode=mode, pad_value=0.5)
    exact = partial(reference.pool, mode=mode, pad_value=0.5)
    return Operator(f"sequence_pool-{mode}", call, exact, _one(3, 7), _needs_ragged_floats)


def _expand_sample(rng, lengths):
    counts = rng.integers(0, 3, len(lengths))
    return ragged(rng, lengths, 3), Ragged.from_lengths(np.zeros(counts.sum(), int), counts)


def _expand_bad(x, y):
    yield (x[1:], y), ValueError, "x has 6 items, but level 0 of y has 7"
    yield (x, y.values), TypeError, "y must be a Ragged"


def _concat_sample(rng, lengths):
    return ([ragged(rng, order, 3) for order in (lengths, lengths[::-1], lengths)],)


def _concat_bad(inputs):
    a, b, _ = inputs
    yield (a,), TypeError, "inputs must be a list"
    yield ([],), ValueError, "inputs is empty"
    yield ([a, b[1:]],), ValueError, r"input 1 has \[6\] sequences"
    yield ([a, b.with_values(b.values[:, :2])],), ValueError, r"input 1 has shape \(37, 2\)"
    nested = [a.with_lod([0, 2, 7], a.offsets), b.with_lod([0, 3, 7], b.offsets)]
    yield (nested,), ValueError, "inputs 0 and 1 differ in level 0"


def _split_sample(rng, lengths):
    return ragged(rng, lengths, 3), np.arange(len(lengths)) % 3 != 1


def _split_bad(x, mask):
    yield (x, mask[1:]), ValueError, r"mask has shape \(6,\), but must be \(7,\)"
    yield (x, mask.astype(int)), TypeError, "mask must hold booleans"


def _merge_sample(rng, lengths):
    x, mask = _split_sample(rng, lengths)
    return x[mask], x[~mask], mask


def _merge_bad(if_true, if_false, mask):
    yield (if_false, if_true, mask), ValueError, "mask has 5 true and 2 false.*if_true has 2"
    yield (if_true, if_false.values, mask), ValueError, "if_false has 0 levels"


def _to_steps(x):
    return nopad.to_steps(x, nopad.rank_table(x))


def _through_steps(x):
    table = nopad.rank_table(x)
    return nopad.from_steps([-step for step in nopad.to_steps(x, table)], table)


def _broadcast_sample(rng, lengths):
    return ragged(rng, lengths, 1, 2).values, rng.standard_normal((3, 1))


def _broadcast_bad(a, b):
    yield (a, b, np.zeros(5)), ValueError, r"array 2 has shape \(5,\).*size 1 or 2"


ENTRIES = [
    *map(_pool, reference.POOLS),
    *(
        Operator(name, nopad.sequence_softmax, reference.softmax, sample, _needs_ragged_floats)
        for name, sample in [("sequence_softmax", _one()), ("sequence_softmax-wide", _one(19))]
    ),
    Operator("cumsum", lambda x: x.cumsum(1), reference.running_sums, _one(19), _needs_reals),
    Operator("sequence_reverse", nopad.sequence_reverse, reference.reverse, _one(3), _needs_ragged),
    Operator(
        "sequence_expand", nopad.sequence_expand, reference.expand, _expand_sample, _expand_bad
    ),
    Operator(
        "sequence_concat", nopad.sequence_concat, reference.concat, _concat_sample, _concat_bad
    ),
    Operator("sequence_split", nopad.sequence_split, reference.split, _split_sample, _split_bad),
    Operator("sequence_merge", nopad.sequence_merge, reference.merge, _merge_sample, _merge_bad),
    Operator("to_steps", _to_steps, reference.steps, _one(3), _needs_ragged),
    Operator(
        "from_steps", _through_steps, lambda x: x.with_values(-x.values), _one(3), _needs_ragged
    ),
    Operator(
        "broadcast_tensors",
        nopad.broadcast_tensors,
        torch.broadcast_tensors,
        _broadcast_sample,
        _broadcast_bad,
    ),
]
