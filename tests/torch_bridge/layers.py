"""Each layer inside a model that takes tensors and returns one, for the table of tools."""

import torch
from torch.nn.utils.rnn import pack_padded_sequence

import nopad
from nopad import Ragged, nn

WIDTH = 3


def _floats(*shape):
    return torch.randn(*shape, WIDTH, dtype=torch.float64)


def _dense(lengths):
    return (_floats(max(lengths), len(lengths)),)


def _channels(lengths):
    return (_floats(len(lengths), max(lengths)).mT,)


def _with_lengths(lengths):
    return *_dense(lengths), torch.tensor(lengths)


def _ids(lengths):
    return (torch.randint(7, (max(lengths), len(lengths))),)


def _rows(lengths):
    return _floats(sum(lengths)), torch.tensor(lengths)


def _tagged(lengths):
    mask = torch.arange(max(lengths))[:, None] < torch.tensor(lengths)
    return *_dense(lengths), torch.randint(2, mask.shape), mask


def _labelled(lengths):
    labels = torch.randint(1, WIDTH, (len(lengths), max(lengths)))
    return *_dense(lengths), labels, torch.tensor(lengths), torch.tensor(lengths) // 2


class Model(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)


class First(Model):
    def forward(self, x):
        return self.layer(x)[0]


class Packed(Model):
    def forward(self, x, lengths):
        return self.layer(pack_padded_sequence(x, lengths, enforce_sorted=False))[0].data


class Rows(Model):
    def forward(self, x, lengths):
        result = self.layer(Ragged.from_lengths(x, lengths))
        return (result[0] if isinstance(result, tuple) else result).values


class Attender(Model):
    def forward(self, x):
        return self.layer(x, x, x)[0]


class RowAttender(Model):
    def forward(self, x, lengths):
        x = Ragged.from_lengths(x, lengths)
        return self.layer(x, x, x, is_causal=True)[0].values


class Tagger(Model):
    def forward(self, x, tags, mask):
        return self.layer(x, tags, mask, reduction="none")


class Speller(Model):
    def forward(self, x, labels, lengths, label_lengths):
        return self.layer(x, labels, lengths, label_lengths)


_BIO = nopad.crf_constraints(["O", "B-X", "I-X"])

# name: (a function that builds the model, one from lengths to its arguments)
LAYERS = {
    "LSTM": (lambda: First(nn.LSTM(WIDTH, 4, 2, bidirectional=True, proj_size=2)), _dense),
    "GRU": (lambda: First(nn.GRU(WIDTH, 4, batch_first=True)), _dense),
    "RNN": (lambda: First(nn.RNN(WIDTH, 4, nonlinearity="relu", bias=False)), _dense),
    "LSTM-ragged": (lambda: Rows(nn.LSTM(WIDTH, 4, peepholes=True)), _rows),
    "GRU-packed": (lambda: Packed(nn.GRU(WIDTH, 4, bidirectional=True)), _with_lengths),
    "LSTMCell": (lambda: First(nn.LSTMCell(WIDTH, 4)), lambda n: (_floats(len(n)),)),
    "GRUCell-ragged": (lambda: Rows(nn.GRUCell(WIDTH, 4)), _rows),
    "Embedding": (lambda: Model(nn.Embedding(7, WIDTH)), _ids),
    "EmbeddingBag": (lambda: Model(nn.EmbeddingBag(7, WIDTH, padding_idx=0)), _ids),
    "Conv1d": (lambda: Model(nn.Conv1d(WIDTH, 4, 2, padding="causal")), _channels),
    "Conv1d-ragged": (lambda: Rows(nn.Conv1d(WIDTH, 4, 3, stride=2, padding=1)), _rows),
    "MultiheadAttention": (lambda: Attender(nn.MultiheadAttention(WIDTH, 1)), _dense),
    "MultiheadAttention-ragged": (lambda: RowAttender(nn.MultiheadAttention(WIDTH, 1)), _rows),
    "CRF": (lambda: Tagger(nn.CRF(WIDTH, constraints=_BIO)), _tagged),
    "CTCLoss": (lambda: Speller(nn.CTCLoss()), _labelled),
}


def build(name):
    """The model in float64, and two batches that differ in every size."""
    make, arguments = LAYERS[name]
    return make().double(), arguments([5, 2]), arguments([3, 7, 4])
