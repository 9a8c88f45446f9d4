"""Registration with torch, and tracing."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import nopad
from nopad import Ragged
from tests.ops.sequence.entries import ragged
from tests.table import as_torch, assert_close, gradients

OFFSETS = torch.tensor([0, 2, 2, 5])


def _model(x, mask):
    both = nopad.sequence_concat([nopad.sequence_softmax(x), nopad.sequence_reverse(x)])
    pooled = nopad.sequence_pool(both, "max") + nopad.sequence_pool(both, "sqrt")
    a, b = nopad.broadcast_tensors(nopad.sequence_expand(pooled, x), x.values[:, :1])
    return a * b


def _branches(x, mask):
    if_true, if_false = nopad.sequence_split(x, mask)
    merged = nopad.sequence_merge(nopad.sequence_reverse(if_true), if_false, mask)
    return nopad.sequence_pool(merged, "last"), nopad.sequence_expand(x, x)


@pytest.mark.parametrize("function", [_model, _branches])
def test_one_graph_serves_every_batch(function, rng):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    for lengths in ([3, 0, 9, 1], [2, 6, 0, 4, 4, 1, 8]):
        x, mask = as_torch(ragged(rng, lengths, 3), "float32"), torch.tensor(lengths) > 2
        got, expected = compiled(x, mask), function(x, mask)
        assert_close((got, gradients(got, x)), (expected, gradients(expected, x)), 1e-6)
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda x: nopad.sequence_pool(x, "sum"),
        lambda x: nopad.sequence_split(x, [True] * 3),
        lambda x: nopad.sequence_expand([1, 2, 3], x),
        lambda x: nopad.sequence_concat([x]),
        nopad.sequence_softmax,
        nopad.sequence_reverse,
        nopad.rank_table,
    ],
)
def test_offsets_edited_in_place_are_refused(call):
    x = Ragged(torch.zeros(5), OFFSETS)
    x.offsets[-1] = 99
    with pytest.raises(ValueError, match="must cover all 5 rows"):
        call(x)
