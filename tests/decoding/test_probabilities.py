import numpy as np
import pytest
import torch
from scipy.special import softmax

import nopad
from nopad import Ragged
from nopad.decoding import CTCDecoder
from nopad.ops.ctc.checks import refuse_probabilities

DECODER = CTCDecoder(["", "|", "a", "b"])
LOGITS = 3 * np.random.default_rng(0).standard_normal((5, 4))
PROBABILITIES = {
    "float64": softmax(LOGITS, 1),
    "float16": softmax(LOGITS, 1).astype(np.float16),
    "bfloat16": torch.tensor(LOGITS).softmax(1).bfloat16(),
    "rounded": softmax(LOGITS, 1).round(3),
    "one-hot": np.eye(4)[[2, 0, 3]],
    "one frame": softmax(LOGITS[:1], 1).astype(np.float32),
    "one frame of bfloat16": torch.tensor(LOGITS[:1]).softmax(1).bfloat16(),
}
BATCH_CALLS = [
    nopad.ctc_beam_search,
    lambda logits: nopad.ctc_align(logits, Ragged.from_list([[2]] * len(logits))),
    DECODER,
    lambda logits: DECODER.align(logits, ["a"] * len(logits)),
]


@pytest.mark.parametrize("kind", PROBABILITIES)
def test_probabilities_are_refused(kind):
    scores = PROBABILITIES[kind]
    for call in BATCH_CALLS:
        with pytest.raises(ValueError, match=r"holds probabilities.*Pass their logarithm"):
            call(Ragged.from_list([scores]))
    for stream in nopad.CTCStream(), DECODER.stream():
        with pytest.raises(ValueError, match="holds probabilities"):
            stream.feed(scores)


@pytest.mark.parametrize("call", BATCH_CALLS)
def test_one_sequence_of_probabilities_is_named(call):
    with pytest.raises(ValueError, match="sequence 2 of logits"):
        call(Ragged.from_list([LOGITS, LOGITS[:0], softmax(LOGITS, 1), LOGITS[:0]]))


def test_logits_that_come_near_are_taken(rng):
    frames = rng.random((20_000, 2))
    assert (abs(frames.sum(1) - 1) < 1e-3).any()
    refuse_probabilities("op", frames, np.arange(len(frames) + 1))
    stream = nopad.CTCStream()
    for frame in [0, 9], [0.5, 0.5], [9, 0]:
        stream.feed(np.array([frame], float))
    assert stream.hypotheses()[0].labels.tolist() == [1]
