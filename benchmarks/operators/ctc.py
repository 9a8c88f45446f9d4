"""The CTC loss and its gradient at the logits, beside torch's."""

import numpy as np
import torch
from torch.nn.functional import ctc_loss
from torch.nn.utils.rnn import pad_sequence

import nopad
from benchmarks.contest import Contest, row
from benchmarks.operators.inputs import between, floats, gradients, leaf, sequences, unpadded
from nopad import Ragged


def train(rng, draw_frames, draw_labels, count, classes, device="cpu"):
    frames = draw_frames(rng, count)
    sizes = np.minimum(draw_labels(rng, count), frames // 3)
    x = leaf(floats(rng, frames.sum(), classes), device)
    labels = torch.from_numpy(rng.integers(1, classes, sizes.sum())).to(device)
    padded = pad_sequence(sequences(x, frames)).requires_grad_()

    def theirs(logits):
        lengths = frames.tolist(), sizes.tolist()
        loss = ctc_loss(logits.log_softmax(-1), labels, *lengths, reduction="sum")
        return gradients(loss, logits)[0]

    def ours():
        loss = nopad.ctc_loss(Ragged.from_lengths(x, frames), Ragged.from_lengths(labels, sizes))
        return gradients(loss.sum(), x)[0]

    expected = unpadded(theirs(padded.double()), frames)
    layouts = {"torch": lambda d_padded: unpadded(d_padded, frames)}
    peers = {"torch": lambda: theirs(padded)}
    return Contest(ours, expected, peers, tolerance=1e-5, layouts=layouts)


# The target on the CPU; frames, labels, sequences and classes.
_WORKLOADS = {
    "ctc-ocr": (12, between(60, 150), between(10, 40), 64, 96),
    "ctc-speech": (30, between(200, 800), between(40, 200), 32, 32),
    "ctc-subword": (20, between(150, 400), between(20, 80), 16, 5000),
    "ctc-long": (40, between(4000, 5000), between(700, 900), 2, 32),
}
ROWS = {name: row(target, train, *shape) for name, (target, *shape) in _WORKLOADS.items()}
GPU_ROWS = {name: row(2, train, *shape, "cuda") for name, (_, *shape) in _WORKLOADS.items()}
