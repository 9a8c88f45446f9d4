from functools import partial

import nopad
from nopad import Ragged
from tests.ops.conv import reference
from tests.table import Operator


def sample(rng, lengths, shape, groups=1):
    x = Ragged.from_lengths(rng.standard_normal((sum(lengths), shape[1] * groups)), lengths)
    weight = rng.standard_normal(shape) / (shape[1] * shape[2]) ** 0.5
    return x, weight, rng.standard_normal(shape[0])


def bad(x, weight, bias):
    yield (x.values, weight, bias), TypeError, "x must be a Ragged"
    yield (x.with_values(x.values[:, 0]), weight, bias), ValueError, r"must be \(rows, channels\)"
    yield (x.with_values(x.values[:, 1:]), weight, bias), ValueError, r"x has \d+ channels, but"
    yield (x.with_values(x.values.astype(int)), weight, bias), TypeError, "x must be float"
    yield (x, None, bias), TypeError, "weight is None"
    yield (x, weight[0], bias), ValueError, "weight has shape"
    yield (x, weight[..., :0], bias), ValueError, "no axis may be empty"
    yield (x, weight, bias[1:]), ValueError, "bias has shape"


def _row(name, shape, **options):
    calls = (partial(call, **options) for call in (nopad.sequence_conv, reference.sequence_conv))
    return Operator(name, *calls, partial(sample, shape=shape, groups=options["groups"]), bad)


ENTRIES = [
    _row("sequence_conv", (5, 7, 3), padding=(1, 1), groups=1),
    _row("sequence_conv-strided", (6, 2, 2), stride=2, padding=(2, 0), dilation=2, groups=2),
    _row("sequence_conv-depthwise", (19, 1, 5), padding=(4, 0), groups=19),
]
