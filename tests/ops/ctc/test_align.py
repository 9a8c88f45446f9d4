import numpy as np
import pytest

import nopad
from nopad import Ragged
from tests.ops.ctc import reference
from tests.ops.ctc.entries import labelled, random_labels, random_logits
from tests.table import assert_close, assert_same_bits


@pytest.mark.parametrize("blank", range(3))
def test_equals_enumeration(blank, rng):
    scores = rng.normal(size=(6, 3))
    scores[[1, 4], [0, 2]] = -np.inf
    paths = reference.every_path(reference.log_softmax(scores), blank)
    best = {labels: max(found) for labels, found in paths.items() if max(found)[0] > -np.inf}
    logits = Ragged.from_list([scores] * len(best))
    aligned = nopad.ctc_align(logits, Ragged.from_list(best), blank=blank)
    assert [tuple(path) for path in aligned.path] == [path for _, path in best.values()]
    np.testing.assert_allclose(aligned.scores, [score for score, _ in best.values()], rtol=1e-12)


def test_checkpoints_change_no_bit(rng, treat_as_long):
    sizes = [150, 0, 3, 64, 31, 90, 17]
    labels = random_labels(rng, sizes)
    needed = [len(row) + np.count_nonzero(np.diff(row) == 0) for row in labels]
    logits = random_logits(rng, np.add(needed, [200, 40, 300, 0, 1, 30, 0]))
    whole = nopad.ctc_align(logits, labels)
    assert_close(whole, reference.ctc_align(logits.to("cpu"), labels), 1e-11)
    treat_as_long()
    assert_same_bits(nopad.ctc_align(logits, labels), whole)


def test_recovers_a_long_planted_path(rng):
    path = np.repeat(rng.integers(0, 32, 4000), rng.integers(1, 5, 4000))
    scores = (rng.random((len(path), 32)) + 2 * np.eye(32)[path]).astype(np.float32)
    aligned = nopad.ctc_align(Ragged.from_list([scores]), Ragged.from_list([reference.spell(path)]))
    np.testing.assert_array_equal(aligned.path.values, path)


def test_ties_go_to_the_path_furthest_along():
    aligned = nopad.ctc_align(Ragged.from_list([np.zeros((6, 3))]), Ragged.from_list([[1, 2, 2]]))
    assert aligned.path.values.tolist() == [1, 2, 0, 2, 0, 0]


def test_no_path_is_reported(rng, treat_as_long):
    treat_as_long()
    logits = random_logits(rng, [40, 2])
    with pytest.raises(ValueError, match=r"sequence 1 .* 2 labels need 3 frames, but it has 2"):
        nopad.ctc_align(logits, Ragged.from_list([[1], [1, 1]]))
    logits[0][:, 1] = -np.inf
    with pytest.raises(ValueError, match=r"sequence 0 .* -inf"):
        nopad.ctc_align(logits, Ragged.from_list([[1], [1]]))


def test_nan_stays_in_its_sequence(rng):
    logits, labels = labelled(rng, [20, 30])
    logits[0][5, 3] = np.nan
    aligned = nopad.ctc_align(logits, labels)
    assert np.isnan(aligned.scores[0])
    assert reference.spell(aligned.path[0]) == tuple(labels[0])
    assert_same_bits([part[1:] for part in aligned], list(nopad.ctc_align(logits[1:], labels[1:])))
