"""LSTM and GRU beside torch (oneDNN or cuDNN; padded and packed), ONNX Runtime and OpenVINO."""

from functools import partial

import numpy as np
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence, unpack_sequence

import nopad.nn
from benchmarks.contest import Contest, row
from benchmarks.operators.buckets import bucketings
from benchmarks.operators.inputs import (
    between,
    floats,
    gradients,
    leaf,
    sequences,
    text,
    twins,
    unpadded,
)
from benchmarks.operators.onnx_peer import RUNTIMES
from benchmarks.without_torch import rnn_outputs, rnn_requests, rnn_step
from nopad import FrozenRNN, Ragged


def _flops(module, rows):
    """Of the forward products. Training does three times as many."""
    return 2 * rows * sum(p.numel() for p in module.parameters() if p.ndim == 2)


def _unpacked(packed):
    return torch.cat(unpack_sequence(packed))


def in_torch(module, batches):
    """Like one of `RUNTIMES`."""
    return lambda: [module(x)[0] for x, _ in batches]


def in_buckets(runtimes, x, lengths):
    """Each runtime on each way to sort the batch, and the layouts of their results."""
    peers, layouts = {}, {}
    for buckets in bucketings(lengths):
        batches = list(zip(buckets.pad(x), buckets, strict=True))
        for name, runtime in runtimes.items():
            label = buckets.label(name)
            peers[label], layouts[label] = runtime(batches), buckets.unpad
    return peers, layouts


def infer(rng, mode, draw, count, inputs, hidden, step=False, dtype=np.float32):
    lengths = draw(rng, count)
    x = floats(rng, lengths.sum(), inputs).astype(dtype)
    packed = pack_sequence(sequences(x, lengths), enforce_sorted=False)
    module = getattr(torch.nn, mode.upper())(inputs, hidden, dtype=packed.data.dtype)
    module.requires_grad_(False)
    runtimes = {"torch": in_torch} | (RUNTIMES if dtype == np.float32 else {})  # they have no other
    peers, layouts = in_buckets({n: partial(it, module) for n, it in runtimes.items()}, x, lengths)
    peers["torch packed"], layouts["torch packed"] = lambda: module(packed)[0], _unpacked
    rnn, zeros = FrozenRNN(mode, module.state_dict()), np.zeros((1, count, hidden), dtype)
    ours = partial(rnn_outputs, rnn, x, lengths)
    if step:
        ours = partial(rnn_step, rnn, x, (zeros, zeros) if mode == "lstm" else zeros)
    expected, flops = _unpacked(module(packed)[0]), _flops(module, len(x))
    return Contest(ours, expected, peers, flops=flops, dtype=dtype, is_numpy=True, layouts=layouts)


def requests(rng, mode, batch_count, count, hidden):
    """A stream of small batches, each with other lengths, so that no plan serves twice in a row."""
    module = getattr(torch.nn, mode.upper())(hidden, hidden).requires_grad_(False)
    lengths = [text(rng, count) for _ in range(batch_count)]
    batches = [(floats(rng, n.sum(), hidden), n) for n in lengths]
    padded = [(pad_sequence(sequences(x, n)), n) for x, n in batches]

    def as_ours(results):
        return tuple(map(unpadded, results, lengths))

    return Contest(
        partial(rnn_requests, FrozenRNN(mode, module.state_dict()), batches),
        as_ours(in_torch(module, padded)()),
        {name: runtime(module, padded) for name, runtime in RUNTIMES.items()},
        flops=_flops(module, np.sum(lengths)),
        is_numpy=True,
        layouts=dict.fromkeys(RUNTIMES, as_ours),
    )


def _train_padded(module, x, buckets):
    """The call and its layout. Padding has no share in the loss."""
    padded = [each.requires_grad_() for each in buckets.pad(x)]
    upstream = [it[..., None].to(x.dtype) for it in buckets.masks()]
    width = module.hidden_size * (1 + module.bidirectional)
    upstream = [it.repeat(1, 1, width) for it in upstream]

    def call():
        outputs = [module(each)[0] for each in padded]
        return torch.autograd.grad(outputs, [*padded, *module.parameters()], upstream)

    def as_ours(result):
        return buckets.unpad(result[: len(padded)]), *result[len(padded) :]

    # The reverse direction reads the padding first, so its results are not those of the batch.
    return call, None if module.bidirectional else as_ours


def _train_ragged(module, x, lengths):
    y = module(Ragged.from_lengths(x, lengths))[0]
    return gradients(y.values.sum(), x, *module.parameters())


def train(rng, mode, draw, count, inputs, hidden, device="cpu", dtype=np.float32, **options):
    lengths = draw(rng, count)
    x = leaf(floats(rng, lengths.sum(), inputs).astype(dtype), device)
    theirs, ours = twins(mode.upper(), inputs, hidden, device=device, dtype=x.dtype, **options)
    weights = list(theirs.parameters())
    packed = pack_sequence(sequences(x, lengths), enforce_sorted=False)
    packed.data.requires_grad_()
    peers = {"torch packed": lambda: gradients(theirs(packed)[0].data.sum(), packed.data, *weights)}
    layouts = {"torch packed": lambda d: (_unpacked(packed._replace(data=d[0])), *d[1:])}
    for buckets in bucketings(lengths) if x.is_cpu else ():
        label = buckets.label("torch")
        peers[label], layouts[label] = _train_padded(theirs, x, buckets)
    one_by_one = sum(theirs(s)[0].sum() for s in x.split(lengths.tolist()))
    expected, flops = gradients(one_by_one, x, *weights), 3 * _flops(theirs, len(x))
    call = partial(_train_ragged, ours, x, lengths)
    return Contest(call, expected, peers, flops=flops, dtype=dtype, layouts=layouts)


def train_on_last_step(rng, draw, count, inputs, hidden):
    """The gradients decay into denormal numbers. They slow torch too, so it is no measure."""
    lengths = draw(rng, count)
    x = leaf(floats(rng, lengths.sum(), inputs), "cpu")
    theirs, ours = twins("LSTM", inputs, hidden)

    def call():
        _, (h, _) = ours(Ragged.from_lengths(x, lengths))
        return gradients(h.sum(), x, *ours.parameters())

    one_by_one = sum(theirs(s)[0][-1].sum() for s in x.split(lengths.tolist()))
    expected, flops = gradients(one_by_one, x, *theirs.parameters()), 3 * _flops(theirs, len(x))
    peers = {"nopad, every step": partial(_train_ragged, ours, x, lengths)}
    return Contest(call, expected, peers, flops=flops, layouts=dict.fromkeys(peers))


def infer_on_gpu(rng, mode, draw, count, inputs, hidden, device="cuda"):
    lengths = draw(rng, count)
    x = torch.from_numpy(floats(rng, lengths.sum(), inputs)).to(device)
    packed = pack_sequence(sequences(x, lengths), enforce_sorted=False)
    theirs, ours = (
        m.eval().requires_grad_(False) for m in twins(mode.upper(), inputs, hidden, device=device)
    )
    peers, layouts = {"torch packed": lambda: theirs(packed)[0]}, {"torch packed": _unpacked}
    expected = _unpacked(theirs(packed)[0])
    return Contest(partial(rnn_outputs, ours, x, lengths), expected, peers, layouts=layouts)


def dense(rng, steps, count, inputs, hidden, training):
    """The two `nn.LSTM`s on a plain `(steps, batch, inputs)` tensor."""
    x = torch.from_numpy(floats(rng, steps, count, inputs)).requires_grad_(training)
    theirs, ours = (m.requires_grad_(training) for m in twins("LSTM", inputs, hidden))

    def call(module):
        y = module(x)[0]
        return gradients(y.sum(), x, *module.parameters()) if training else y

    flops = (3 if training else 1) * _flops(theirs, steps * count)
    return Contest(partial(call, ours), call(theirs), {"torch": partial(call, theirs)}, flops=flops)


def with_option(rng, **option):
    """An LSTM whose option does its work but changes nothing, beside our own plain one."""
    lengths = text(rng, 64)
    x = leaf(floats(rng, lengths.sum(), 256), "cpu")
    plain, module = nopad.nn.LSTM(256, 256), nopad.nn.LSTM(256, 256, **option)
    for weight in module.parameters():
        torch.nn.init.zeros_(weight)
    module.load_state_dict(plain.state_dict(), strict=False)
    ours, peer = (lambda m=m: _train_ragged(m, x, lengths)[:5] for m in (module, plain))
    return Contest(ours, peer(), {"nopad, plain": peer})


_EQUAL, _LONG = between(50, 50), between(200, 400)
_STACKED = {"num_layers": 2, "bidirectional": True}
_OPTION_TARGET = 0.87  # at most 15% more time

# The sizes are the number of sequences, the width of the input, and the hidden units.
ROWS = {
    "lstm-infer-text-128": row(1.5, infer, "lstm", text, 32, 128, 128),
    "lstm-infer-text-256": row(1.5, infer, "lstm", text, 64, 256, 256),
    "lstm-infer-speech": row(1.1, infer, "lstm", between(100, 400), 16, 256, 512),
    "lstm-infer-equal": row(1.0, infer, "lstm", _EQUAL, 32, 256, 256),
    "lstm-infer-single": row(1.5, infer, "lstm", between(100, 100), 1, 128, 128),
    "lstm-infer-step": row(2.5, infer, "lstm", between(1, 1), 1, 128, 128, step=True),
    "lstm-infer-requests": row(2.0, requests, "lstm", 300, 4, 128),
    "lstm-infer-32": row(1.0, infer, "lstm", text, 32, 32, 32),
    "lstm-infer-650": row(1.0, infer, "lstm", between(35, 35), 20, 650, 650),
    "lstm-infer-1024": row(1.0, infer, "lstm", _EQUAL, 16, 1024, 1024),
    "lstm-infer-float64": row(1.0, infer, "lstm", _EQUAL, 32, 256, 256, dtype=np.float64),
    "lstm-infer-one-thread": row(1.0, infer, "lstm", _EQUAL, 32, 256, 256, threads=1),
    "gru-infer-text": row(1.5, infer, "gru", text, 64, 256, 256),
    "gru-infer-equal": row(1.0, infer, "gru", _EQUAL, 32, 256, 256),
    "gru-infer-requests": row(1.0, requests, "gru", 300, 4, 128),
    "lstm-train-text": row(1.5, train, "lstm", text, 64, 256, 256),
    "lstm-train-stacked": row(1.5, train, "lstm", text, 32, 100, 150, **_STACKED),
    "lstm-train-speech": row(1.2, train, "lstm", between(50, 200), 16, 256, 512),
    "lstm-train-equal": row(1.1, train, "lstm", _EQUAL, 32, 256, 256),
    "lstm-train-last-step": row(_OPTION_TARGET, train_on_last_step, _LONG, 16, 128, 128),
    "lstm-train-32": row(1.0, train, "lstm", text, 32, 32, 32),
    "lstm-train-dense": row(1.0, dense, 50, 32, 256, 256, training=True),
    "lstm-train-peepholes": row(_OPTION_TARGET, with_option, peepholes=True),
    "gru-train-text": row(1.5, train, "gru", text, 64, 256, 256),
}

_train_on_gpu = partial(train, device="cuda")
GPU_ROWS = {
    "lstm-infer-text-256": row(0.9, infer_on_gpu, "lstm", text, 64, 256, 256),
    "lstm-infer-speech": row(0.9, infer_on_gpu, "lstm", between(100, 400), 16, 256, 512),
    "gru-infer-text": row(0.9, infer_on_gpu, "gru", text, 64, 256, 256),
    "lstm-train-text": row(0.9, _train_on_gpu, "lstm", text, 64, 256, 256),
    "lstm-train-stacked": row(0.9, _train_on_gpu, "lstm", text, 32, 100, 150, **_STACKED),
    "lstm-train-speech": row(0.9, _train_on_gpu, "lstm", between(50, 200), 16, 256, 512),
    "gru-train-text": row(0.9, _train_on_gpu, "gru", text, 64, 256, 256),
}
