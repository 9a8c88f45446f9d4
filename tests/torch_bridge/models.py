"""Two small sequence labellers, each on this library's layers and on torch's."""

import torch
import torchcrf
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import nopad
import nopad.nn
from nopad import Ragged

SYMBOLS, WIDTH, HIDDEN, CLASSES = 23, 6, 5, 7
LOSSES = ["crf", "ctc"]


class Labeller(torch.nn.Module):
    """Embedding, 2-layer BiLSTM and a linear layer, then the mean CRF or CTC loss."""

    layers, crf_layer = nopad.nn, nopad.nn.CRF

    def __init__(self, loss):
        super().__init__()
        self.embedding = self.layers.Embedding(SYMBOLS, WIDTH)
        self.lstm = self.layers.LSTM(WIDTH, HIDDEN, 2, bidirectional=True, batch_first=True)
        self.linear = torch.nn.Linear(2 * HIDDEN, CLASSES)
        self.crf = self.crf_layer(CLASSES, batch_first=True) if loss == "crf" else None

    def forward(self, tokens, targets):
        hidden, _ = self.lstm(self.embedding(tokens))
        scores = hidden.with_values(self.linear(hidden.values))
        if self.crf is None:
            return nopad.ctc_loss(scores, targets).mean()
        return -self.crf(scores, targets, reduction="mean")


class PaddedLabeller(Labeller):
    layers, crf_layer = torch.nn, torchcrf.CRF

    def forward(self, tokens, targets):
        lengths = tokens.lengths
        packed = pack_padded_sequence(self.embedding(tokens.to_padded()), lengths, True, False)
        scores = self.linear(pad_packed_sequence(self.lstm(packed)[0], True)[0])
        if self.crf is None:
            frames = scores.log_softmax(2).transpose(0, 1)
            batch = frames, targets.values, lengths, targets.lengths
            return torch.nn.functional.ctc_loss(*batch, reduction="none").mean()
        mask = torch.arange(scores.shape[1]) < lengths[:, None]
        return -self.crf(scores, targets.to_padded(), mask, reduction="mean")


def labelled(loss, rng, lengths):
    """(tokens, targets): a tag per token for the CRF, and a label per two for CTC."""

    def draw(low, high, lengths):
        return Ragged.from_lengths(torch.from_numpy(rng.integers(low, high, sum(lengths))), lengths)

    counts = lengths if loss == "crf" else [length // 2 for length in lengths]
    return draw(0, SYMBOLS, lengths), draw(1, CLASSES, counts)


def batches(loss, rng, count, shortest=0):
    for _ in range(count):
        yield labelled(loss, rng, rng.integers(shortest, 12, rng.integers(2, 9)).tolist())


def loss_and_gradients(call, model, batch):
    loss = call(*batch)
    return loss, torch.autograd.grad(loss, list(model.parameters())) if loss.requires_grad else ()
