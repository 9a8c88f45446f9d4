"""The transducer loss and its gradients, beside plain torch on one utterance at a time.

On a CPU that is faster than torchaudio's loss on a padded batch.
"""

import torch
from torch.nn.functional import linear, pad

import nopad
from benchmarks.contest import Contest, row
from benchmarks.operators.inputs import between, floats, gradients, leaf
from nopad import Ragged


def _loss_in_torch(logits, labels):
    """Each prefix takes one scan along the frames."""
    wanted = torch.stack([labels.new_zeros(len(labels) + 1), pad(labels, (0, 1))], 1)
    scores = logits.log_softmax(2).gather(2, wanted.expand(len(logits), -1, -1))
    blanks, emits = scores.double().permute(2, 1, 0)
    reached, *waits = pad(blanks.cumsum(1)[:, :-1], (1, 0))
    for wait, emit in zip(waits, emits.unbind(), strict=False):
        reached = wait + (reached + emit - wait).logcumsumexp(0)
    return -(reached[-1] + blanks[-1, -1])


def train(rng, draw_frames, draw_labels, count, width, classes, device="cpu"):
    frames, sizes = draw_frames(rng, count), draw_labels(rng, count)
    encoded, predicted = (leaf(floats(rng, n.sum(), width), device) for n in (frames, sizes + 1))
    labels = torch.from_numpy(rng.integers(1, classes, sizes.sum())).to(device)
    scale = (3 * width) ** -0.5  # as in a new `Linear`
    joiner = [leaf(scale * floats(rng, *shape), device) for shape in [(classes, width), (classes,)]]
    batch = [(encoded, frames), (predicted, sizes + 1), (labels, sizes)]
    leaves = encoded, predicted, *joiner

    def theirs():
        utterances = zip(*(values.split(n.tolist()) for values, n in batch), strict=True)
        each = (
            gradients(_loss_in_torch(linear((e[:, None] + p).tanh_(), *joiner), y), *leaves)
            for e, p, y in utterances
        )
        return tuple(map(sum, zip(*each, strict=True)))

    def ours():
        losses = nopad.transducer_loss(*(Ragged.from_lengths(*part) for part in batch), *joiner)
        return gradients(losses.sum(), *leaves)

    # Four products, of which backward skips a part: this counts the three that torch makes.
    flops = 6 * int(frames @ (sizes + 1)) * width * classes
    return Contest(ours, theirs(), {"torch loop": theirs}, flops=flops)


def train_on_logits(rng, draw_frames, draw_labels, count, classes, device="cpu"):
    frames, sizes = draw_frames(rng, count), draw_labels(rng, count)
    logits = leaf(floats(rng, frames @ (sizes + 1), classes), device)
    labels = torch.from_numpy(rng.integers(1, classes, sizes.sum())).to(device)
    levels = [[0, *lengths.cumsum().tolist()] for lengths in (frames, (sizes + 1).repeat(frames))]
    levels = list(map(torch.tensor, levels))

    def theirs():
        parts = logits.split((frames * (sizes + 1)).tolist()), labels.split(sizes.tolist())
        pairs = zip(*parts, strict=True)
        loss = sum(_loss_in_torch(x.view(-1, len(y) + 1, classes), y) for x, y in pairs)
        return gradients(loss, logits)

    def ours():
        losses = nopad.rnnt_loss(Ragged(logits, *levels), Ragged.from_lengths(labels, sizes))
        return gradients(losses.sum(), logits)

    return Contest(ours, theirs(), {"torch loop": theirs}, traffic=3 * logits.nbytes)


_SPEECH, _LETTERS = (
    (between(100, 400), between(10, 80), 8),
    (between(50, 200), between(20, 100), 16),
)
# The target on the CPU; frames, labels and utterances; the joiner's width, and classes.
_WORKLOADS = {
    "transducer-speech": (1.6, train, *_SPEECH, 256, 500),
    "transducer-letters": (3, train, *_LETTERS, 128, 32),
    "transducer-subword": (1.2, train, between(100, 200), between(10, 40), 4, 512, 5000),
    "rnnt-speech": (2, train_on_logits, *_SPEECH, 500),
}
ROWS = {name: row(*workload) for name, workload in _WORKLOADS.items()}
GPU_ROWS = {name: row(2, *workload, "cuda") for name, (_, *workload) in _WORKLOADS.items()}
