"""Models that treat a `Ragged` as an array, in ONNX."""

import pytest
import torch
from torch.nn import functional

from nopad import Ragged
from tests.torch_bridge.export.files import OTHER_LENGTHS, Exported, batch

pytestmark = pytest.mark.filterwarnings("ignore")


def test_arithmetic_and_indexing(dynamo):
    linear = torch.nn.Linear(3, 3)

    def run(values, offsets):
        x = Ragged(values, offsets)
        mixed = torch.cat([x + functional.gelu(linear(x)), 2 * x], -1)
        parts = x[:, 1:-1], x[:, ::-2], x[x[..., 0] > 0], x.positions, x.sequence_ids
        return mixed.mean(1) * x.shape[0], *[p.values for p in parts], parts[2].offsets

    exported = Exported(dynamo, run, batch([2, 5], 3), [[0], [0]], linear)
    for lengths in OTHER_LENGTHS:
        exported.assert_agrees(*batch(lengths, 3))


def test_padding_and_unpadding(dynamo):
    def run(padded, lengths):
        x = Ragged.from_padded(padded, lengths)
        return x.values, x.to_padded(-1) * x.to_padded(), x.to_padded(length=7), x[:, -2]

    exported = Exported(dynamo, run, (torch.randn(2, 5, 3), torch.tensor([2, 4])), [[0, 1], [0]])
    exported.assert_agrees(torch.randn(3, 9, 3), torch.tensor([7, 2, 3]))
    for steps, lengths in (9, [8, 2]), (9, [3, 1]), (3, [4, 2]):
        with pytest.raises(Exception, match=r"out of (data )?(bounds|range)|invalid index"):
            exported(torch.randn(2, steps, 3), torch.tensor(lengths))


def test_reading_lengths_on_the_host_is_refused(dynamo):
    with pytest.raises(Exception, match="reads lengths or other contents on the host"):
        Exported(dynamo, lambda *x: [Ragged(*x)[1:].values], batch([2, 3], 3), [[0], [0]])


def test_tracing_refuses_to_fix_the_batch_size():
    with pytest.raises(RuntimeError, match=r"Use r.shape\[0\]"):
        Exported(False, lambda *x: [x[0] / len(Ragged(*x))], batch([2, 3], 3), [[0], [0]])


def test_from_list_follows_the_sizes(dynamo):
    example = torch.ones(2, 3), torch.ones(5, 3)
    exported = Exported(dynamo, lambda *x: [Ragged.from_list(x).offsets], example, [[0], [0]])
    exported.assert_agrees(torch.ones(4, 3), torch.ones(3, 3))
