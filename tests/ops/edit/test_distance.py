import numpy as np

import nopad
from tests.ops.ctc.entries import random_labels
from tests.ops.edit import reference


def test_edit_distance_across_stripes(rng, use_threads, polls):
    sizes = [0, 1, 63, 64, 65, 128, 200]
    pair = [random_labels(rng, n, 4) for n in (np.repeat(sizes, 7), np.tile(sizes, 7))]
    pair = [tokens.with_values((tokens.values - 2) << 61) for tokens in pair]
    expected = reference.edit_distance(*pair).tolist()
    assert nopad.edit_distance(*pair).tolist() == expected
    use_threads(3)
    assert nopad.edit_distance(*pair).tolist() == expected
