import numpy as np

import nopad
from tests.ops.ctc.entries import random_labels
from tests.ops.edit import reference
from tests.table import Operator


def bad_pairs(hypotheses, references):
    yield (hypotheses.values, references), TypeError, "hypotheses must be a Ragged"
    yield (hypotheses, references[1:]), ValueError, "7 sequences, but references has 6"
    yield (hypotheses, references.with_values(references.values[:, None])), ValueError, "shape"


ENTRIES = [
    Operator(
        "edit_distance",
        nopad.edit_distance,
        reference.edit_distance,
        lambda rng, lengths: tuple(random_labels(rng, n, 4) for n in (lengths, np.flip(lengths))),
        bad_pairs,
        differentiable=False,
    ),
]
