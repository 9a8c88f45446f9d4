import numpy as np
import pytest
import torch
from scipy.special import logsumexp

import nopad
from nopad import Ragged
from tests.ops.beam.reference import beam_search
from tests.ops.ctc import reference
from tests.ops.ctc.entries import bad_logits, random_logits


def plain(hypotheses):
    return [(found.labels.tolist(), found.score, found.frames.tolist()) for found in hypotheses]


def assert_ranked_as(hypotheses, expected):
    assert [tuple(found.labels) for found in hypotheses] == [labels for labels, _ in expected]
    scores = [found.score for found in hypotheses]
    np.testing.assert_allclose(scores, [score for _, score in expected], rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("blank", range(3))
def test_a_wide_beam_equals_enumeration(blank, rng):
    scores = rng.normal(size=(6, 3))
    scores[2, 1] = -np.inf
    paths = reference.every_path(reference.log_softmax(scores), blank)
    totals = [(labels, logsumexp([s for s, _ in found])) for labels, found in paths.items()]
    expected = sorted((item for item in totals if item[1] > -np.inf), key=lambda item: -item[1])
    (found,) = nopad.ctc_beam_search(Ragged.from_list([scores]), beam=99, n_best=99, blank=blank)
    assert_ranked_as(found, expected)


@pytest.mark.parametrize(
    ("beam", "classes", "scale"), [(1, 4, 1), (3, 3, 1), (9, 6, 2), (5, 4, 1e3), (3, 20, 1e6)]
)
def test_a_narrow_beam_equals_the_plain_search(beam, classes, scale, rng):
    logits = random_logits(rng, [60, 0, 1, 35], classes)
    logits = logits.with_values(scale * logits.values)
    searched = nopad.ctc_beam_search(logits, beam=beam, n_best=beam)
    for scores, hypotheses in zip(logits, searched, strict=True):
        assert_ranked_as(hypotheses, beam_search(reference.log_softmax(scores), beam))
        for found in hypotheses:
            assert (np.diff([-1, *found.frames, len(scores)]) > 0).all()


def test_frames_are_where_labels_begin(rng):
    path = np.repeat(rng.integers(0, 5, 80), rng.integers(1, 5, 80))
    scores = rng.random((len(path), 5)) + 9 * np.eye(5)[path]
    ((found,),) = nopad.ctc_beam_search(Ragged.from_list([torch.tensor(scores)]))
    starts = np.flatnonzero((np.diff(path, prepend=0) != 0) & (path != 0))
    assert torch.equal(found.frames, torch.tensor(starts))
    assert torch.equal(found.labels, torch.tensor(path[starts]))


@pytest.mark.parametrize("chunk", [1, 7, 1500])
def test_a_stream_equals_the_batch(chunk, rng):
    scores = 3 * rng.normal(size=(1500, 6)).astype(np.float32)
    stream = nopad.CTCStream(beam=8, n_best=8, blank=2)
    stream.feed(scores[:5])
    stream.reset()
    assert plain(stream.hypotheses()) == [([], 0, [])]
    for first in range(0, len(scores), chunk):
        stream.feed(scores[first : first + chunk])
    stream.feed(scores[:0])
    (expected,) = nopad.ctc_beam_search(Ragged.from_list([scores]), beam=8, n_best=8, blank=2)
    assert plain(stream.hypotheses()) == plain(expected)


def test_a_stream_keeps_no_memory_for_silence(rng):
    stream = nopad.CTCStream(beam=8)
    for _ in range(300):
        stream.feed(rng.normal(size=(20, 4)) + np.array([12, 0, 0, 0]))
    assert len(stream._stream._marks) < 1000


def test_threads_and_polls_change_no_bit(rng, use_threads, polls):
    logits = random_logits(rng, rng.integers(0, 60, 9))
    expected = [plain(nopad.ctc_beam_search(logits[i : i + 1], n_best=3)[0]) for i in range(9)]
    use_threads(3)
    assert [plain(found) for found in nopad.ctc_beam_search(logits, n_best=3)] == expected


def test_nan_and_impossible_frames_stay_in_their_sequence(rng):
    logits = random_logits(rng, [9, 9, 9])
    logits[0][4, 2], logits[1][4] = np.nan, -np.inf
    (poisoned,), impossible, clean = nopad.ctc_beam_search(logits)
    assert np.isnan(poisoned.score)
    assert impossible == []
    assert plain(clean) == plain(nopad.ctc_beam_search(logits[2:])[0])
    assert nopad.ctc_beam_search(logits[:0]) == []
    stream = nopad.CTCStream()
    for frame in logits[0]:
        stream.feed(frame[None])
    assert np.isnan(stream.hypotheses()[0].score)


def test_bad_input(rng):
    logits = random_logits(rng, [4])
    for args, error, pattern in bad_logits(logits):
        with pytest.raises(error, match=pattern):
            nopad.ctc_beam_search(*args)
    with pytest.raises(ValueError, match="n_best is 5, but beam is only 4"):
        nopad.ctc_beam_search(logits, beam=4, n_best=5)
    stream = nopad.CTCStream()
    stream.feed(logits.values)
    with pytest.raises(ValueError, match=r"shape \(4, 10\), but must be \(frames, 11\)"):
        stream.feed(logits.values[:, 1:])
