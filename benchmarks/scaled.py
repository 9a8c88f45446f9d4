"""The work that `benchmarks.scaling` measures.

Each function builds the inputs for sequences of these lengths, and returns the call. Those with a
gradient run forward and backward. Only they import torch, and only once they are called.
"""

import tempfile

import numpy as np

import nopad
from nopad import Ragged

WIDTH, CLASSES, VOCABULARY = 64, 32, 1000
_FRAMES_PER_LABEL = 10  # in a transducer


def _floats(*shape):
    import torch

    return torch.randn(shape, requires_grad=True)


def _rows(lengths, *shape):
    return Ragged.from_lengths(_floats(lengths.sum(), *shape or [WIDTH]), lengths)


def _ids(lengths, bound=WIDTH):
    import torch

    return Ragged.from_lengths(torch.randint(1, bound, (lengths.sum(),)), lengths)


def _step(forward, *leaves):
    import torch

    return lambda: torch.autograd.grad(forward().sum(), leaves)


def _array(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def rnn(lengths):
    x, lstm = _rows(lengths), nopad.nn.LSTM(WIDTH, WIDTH)
    return _step(lambda: lstm(x)[0].values, x.values, *lstm.parameters())


def ctc(lengths):
    x, labels = _rows(lengths), _ids(lengths // 4)
    return _step(lambda: nopad.ctc_loss(x, labels), x.values)


def crf(lengths):
    x, tags, transitions = _rows(lengths), _ids(lengths), _floats(WIDTH, WIDTH)
    return _step(lambda: nopad.crf_loss(x, tags, transitions), x.values, transitions)


def take(lengths):
    table, ids = _floats(WIDTH, WIDTH), _ids(lengths)
    return _step(lambda: nopad.take(table, ids).values, table)


def dot(lengths):
    import torch

    rows, pattern, dense = lengths.sum(), torch.arange(0, WIDTH, 8), _floats(WIDTH, WIDTH)
    sparse = torch.sparse_csr_tensor(
        torch.arange(rows + 1) * len(pattern),
        pattern.repeat(rows),
        torch.ones(rows * len(pattern)),
        (rows, WIDTH),
        check_invariants=False,
    )
    return _step(lambda: nopad.dot(sparse, dense), dense)


def softmax(lengths):
    x = _rows(lengths)
    return _step(lambda: nopad.sequence_softmax(x).values, x.values)


def scan(lengths):
    x = _rows(lengths)
    return _step(lambda: x.cumsum(1).values, x.values)


def attention_with_bias(lengths):
    x, bias = _rows(lengths, 4, WIDTH // 4), _floats(4, 33)
    return _step(lambda: nopad.attention(x, x, x, bias=bias).values, x.values, bias)


def transducer_loss(lengths):
    """The rows are frames."""
    sizes = lengths // _FRAMES_PER_LABEL
    encoded, predicted, labels = _rows(lengths), _rows(sizes + 1), _ids(sizes, CLASSES)
    joiner = _floats(CLASSES, WIDTH), _floats(CLASSES)
    leaves = encoded.values, predicted.values, *joiner
    return _step(lambda: nopad.transducer_loss(encoded, predicted, labels, *joiner), *leaves)


def rnnt_loss(lengths):
    """The rows are logits: each frame has one for each of 5 prefixes."""
    import torch

    frames, labels = lengths // 5, _ids(np.full(len(lengths), 4))
    levels = torch.tensor([0, *frames.cumsum()]), 5 * torch.arange(frames.sum() + 1)
    logits = Ragged(_floats(5 * frames.sum(), WIDTH), *levels)
    return _step(lambda: nopad.rnnt_loss(logits, labels), logits.values)


def frozen_rnn(lengths, layers=1):
    names = [f"weight_{side}_l{layer}" for layer in range(layers) for side in ("ih", "hh")]
    lstm = nopad.FrozenRNN("lstm", {name: _array(4 * WIDTH, WIDTH) / WIDTH for name in names})
    x = Ragged.from_lengths(_array(lengths.sum(), WIDTH), lengths)
    return lambda: lstm(x)


def frozen_linear(lengths):
    layer = nopad.FrozenLinear(_array(WIDTH, WIDTH), _array(WIDTH), activation="gelu")
    x = _array(lengths.sum(), WIDTH)
    return lambda: layer(x)


def encoder(lengths):
    """A BERT of two layers, with random weights."""
    import transformers

    from nopad.models import Encoder

    transformers.logging.disable_progress_bar()
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_attention_heads": 4}
    config = transformers.BertConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes)
    with tempfile.TemporaryDirectory() as folder:
        transformers.BertModel(config).save_pretrained(folder)
        model = Encoder.load(folder)
    ids = Ragged.from_lengths(np.arange(lengths.sum()) % VOCABULARY, lengths)
    return lambda: model(ids)


WORK = {
    work.__name__: work
    for work in (
        rnn,
        ctc,
        crf,
        take,
        dot,
        softmax,
        scan,
        attention_with_bias,
        transducer_loss,
        rnnt_loss,
        frozen_linear,
        encoder,
    )
}
