"""What the GPU path keeps for backward, on tensors that have no memory."""

import numpy as np
import pytest
import torch

import nopad
from nopad import Ragged, nn
from nopad.gpu import routing

pytest.importorskip("triton")

LENGTHS = [30_000, *[250] * 8]
ROWS = sum(LENGTHS)


def floats(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


def integers(lengths):
    return Ragged.from_lengths(np.ones(sum(lengths), np.int64), lengths)


def attention(**options):
    return lambda x: nopad.attention(x, x, x, **options)


def conv(*shape, **options):
    return lambda x: nopad.sequence_conv(x, floats(*shape), **options)


# The shape of a row, the call, and how many times the bytes of the rows it may keep.
CALLS = {
    "attention": ((8, 64), attention(), 2.1),
    "attention-window": ((8, 64), attention(window=64), 2.1),
    "attention-dropout": ((8, 64), attention(causal=True, dropout=0.1), 2.1),
    "attention-bias": ((8, 64), attention(causal=True, chunk=16, bias=floats(8, 60_001)), 2.1),
    "attention-half": ((8, 64), lambda x: attention(dropout=0.1)(x.to(torch.bfloat16)), 1.1),
    "attention-module": (
        (512,),
        lambda x: nn.MultiheadAttention(512, 8, 0.1, device="meta")(x, x, x),
        5.2,
    ),
    "conv": ((512,), conv(512, 512, 3, padding=1), 1.1),
    "conv-depthwise": ((512,), conv(512, 1, 31, padding=15, groups=512), 1.1),
    "conv-dilated": ((512,), conv(512, 1, 2, padding="causal", dilation=10**6, groups=512), 2.1),
    "ctc_loss": ((512,), lambda x: nopad.ctc_loss(x, integers([3000, *[25] * 8])), 2.1),
    "crf_loss": ((64,), lambda x: nopad.crf_loss(x, integers(LENGTHS), floats(64, 64)), 5.1),
    "crf_marginals": ((64,), lambda x: nopad.crf_marginals(x, floats(64, 64)), 1.1),
    "sequence_pool": ((512,), lambda x: nopad.sequence_pool(x, "max"), 1.1),
    "sequence_softmax": ((512,), nopad.sequence_softmax, 2.1),
    "take": ((512,), lambda x: nopad.take(x.values, integers(LENGTHS)), 0.1),
    "embedding_bag": ((512,), lambda x: nopad.embedding_bag(x.values, integers(LENGTHS)), 1.1),
    "rnn": ((256,), lambda x: nn.LSTM(256, 256, device="meta")(x), 9),
}


@pytest.mark.parametrize("name", CALLS)
def test_what_is_kept_follows_the_rows(name, monkeypatch):
    row, call, bound = CALLS[name]
    x, kept = Ragged.from_lengths(floats(ROWS, *row), LENGTHS), {}
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # what it keeps is torch's own
    monkeypatch.setattr("nopad.ops.ctc.definitions.unknown_size", lambda: row[0])  # its most slots

    def keep(tensor):
        kept[tensor.untyped_storage()._cdata] = tensor
        return tensor

    with routing.interpreting("meta"), torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        call(x)
    total = sum(tensor.untyped_storage().nbytes() for tensor in kept.values())
    assert 0 < total <= bound * x.values.nbytes
