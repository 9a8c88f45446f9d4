from functools import partial

import nopad
from nopad import Ragged
from tests.ops.attention import reference
from tests.table import Operator


def sample(rng, lengths, key_lengths=None, heads=(2, 2), widths=(5, 5)):
    def rows(lengths, *shape):
        return Ragged.from_lengths(rng.standard_normal((sum(lengths), *shape)), lengths)

    key_lengths = lengths if key_lengths is None else key_lengths
    k, v = (rows(key_lengths, heads[1], width) for width in widths)
    return rows(lengths, heads[0], widths[0]), k, v


def sample_cross(rng, lengths):
    return sample(rng, lengths, [(n + 2) % 11 for n in lengths], (4, 2), (3, 18))


def sample_biased(rng, lengths):
    return *sample_cross(rng, lengths), rng.standard_normal((4, 5))


def attention(q, k, v, bias=None, **options):
    return nopad.attention(q, k, v, bias=bias, **options)


def bad_bias(q, k, v, bias):
    yield (q, k, v, bias[1:]), ValueError, r"bias has shape \(3, 5\), but must be \(4, 2R \+ 1\)"
    yield (q, k, v, bias[:, 1:]), ValueError, "bias has 4 columns, but needs an odd number"


def bad(q, k, v):
    yield (q.values, k, v), TypeError, "q must be a Ragged"
    yield (q, k, v.values), TypeError, "v must be a Ragged"
    yield (q.with_values(q.values[:, 0]), k, v), ValueError, r"must be \(rows, heads, width\)"
    yield (q.with_values(q.values.astype(int)), k, v), TypeError, "q must be float"
    yield (q, k.with_values(k.values[..., 1:]), v), ValueError, "k.values has shape"
    yield (q, k, v.with_values(v.values[:, 1:])), ValueError, "v.values has shape"
    yield (q.with_values(q.values[:, 1:]), k, v), ValueError, "must divide evenly"
    yield (q, k[1:], v[1:]), ValueError, "k has 6 sequences, but q has 7"
    yield (q, k, Ragged.from_lengths(v.values, v.lengths[::-1])), ValueError, "sequence 0 has"
    yield (*(x.with_values(x.values[..., :0]) for x in (q, k)), v), ValueError, "width 0"


def _row(name, draw, bad=bad, **options):
    calls = (partial(function, **options) for function in (attention, reference.attention))
    return Operator(name, *calls, draw, bad)


ENTRIES = [
    _row("attention", sample),
    _row("attention-cross-window", sample_cross, causal=True, window=3, align="start", scale=0.4),
    _row("attention-bias-chunk", sample_biased, bad_bias, causal=True, chunk=3, align="end"),
]
