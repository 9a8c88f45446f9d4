import numpy as np
import pytest

import nopad
from nopad import Ragged
from tests.ops.ctc import reference


@pytest.mark.parametrize("classes", [1, 3, 16, 37])
def test_greedy_follows_argmax_on_ties_and_nan(classes, rng):
    values = rng.choice(
        [-np.inf, 0, 1, np.inf, np.nan], (90, classes), p=[0.6, 0.2, 0.14, 0.03, 0.03]
    )
    logits = Ragged(values.astype(np.float32), [0, 1, 3], [0, 40, 40, 90])
    decoded = nopad.ctc_greedy_decode(logits, blank=classes - 1)
    expected = reference.greedy_decode(logits.with_lod(logits.offsets), classes - 1)
    assert decoded.values.tolist() == expected.values.tolist()
    assert [level.tolist() for level in decoded.lod] == [[0, 1, 3], expected.offsets.tolist()]
