from functools import partial

import numpy as np

import nopad
from nopad import Ragged
from tests.ops.crf import reference
from tests.table import Operator

SIZE = 11


def sample_scores(rng, lengths, size=SIZE):
    emissions = Ragged.from_lengths(rng.standard_normal((sum(lengths), size)), lengths)
    return emissions, rng.standard_normal((size, size)), *rng.standard_normal((2, size))


def sample_loss(rng, lengths, size=SIZE, lowest=0):
    emissions, *parameters = sample_scores(rng, lengths, size)
    return emissions, emissions.with_values(rng.integers(lowest, size, sum(lengths))), *parameters


def bad_scores(emissions, transitions, start, end):
    rest, values = (transitions, start, end), emissions.values
    yield (values, *rest), TypeError, "emissions must be a Ragged"
    yield (emissions.with_values(values[:, 0]), *rest), ValueError, r"must be \(rows, tags\)"
    yield (emissions.with_values(values[:, :0]), *rest), ValueError, "no columns"
    yield (emissions.with_values(values.astype(int)), *rest), TypeError, "emissions must be float"
    yield (emissions, None, start, end), TypeError, "transitions is None"
    yield (emissions, transitions[1:], start, end), ValueError, r"transitions has shape \(10, 11\)"
    yield (emissions, transitions, start[1:], end), ValueError, "start has shape"
    yield (emissions, transitions, start, end[None]), ValueError, "end has shape"


def bad_search(emissions, *parameters):
    yield from bad_scores(emissions, *parameters)
    blocked = emissions.values.copy()
    blocked[5] = -np.inf
    yield (emissions.with_values(blocked), *parameters), ValueError, "sequence 2 has no allowed"


def bad_loss(emissions, tags, *parameters):
    for (scores, *rest), error, pattern in bad_scores(emissions, *parameters):
        yield (scores, tags, *rest), error, pattern
    values, rows = tags.values, np.arange(len(tags.values))
    for wrong, error, pattern in [
        (values, TypeError, "tags must be a Ragged"),
        (tags.with_values(values / 2), TypeError, "tags must hold integers"),
        (tags.with_values(values[:, None]), ValueError, "tags.values has shape"),
        (tags.with_values(np.where(rows == 4, SIZE, values)), IndexError, "step 1 of sequence 2"),
        (tags.with_values(np.where(rows == 0, -2, values)), IndexError, "holds -2 at step 0"),
        (tags.with_lod([0, len(values)]), ValueError, "tags has 1 sequences"),
        (Ragged.from_lengths(values, tags.lengths[::-1]), ValueError, "sequence 0 has 4 tags"),
    ]:
        yield (emissions, wrong, *parameters), error, pattern


ENTRIES = [
    Operator("crf_loss", nopad.crf_loss, reference.loss, sample_loss, bad_loss),
    Operator(
        "crf_loss-unknown",
        partial(nopad.crf_loss, unknown_tag=-1),
        partial(reference.loss, unknown_tag=-1),
        partial(sample_loss, lowest=-1),
        bad_loss,
    ),
    Operator("crf_marginals", nopad.crf_marginals, reference.marginals, sample_scores, bad_search),
    Operator(
        "crf_decode",
        nopad.crf_decode,
        reference.decode,
        sample_scores,
        bad_search,
        differentiable=False,
    ),
]
