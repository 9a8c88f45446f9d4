import pytest
import torch

import nopad
from nopad import Ragged, nn
from tests.torch_bridge.export.files import OTHER_LENGTHS, Exported, batch

pytestmark = pytest.mark.filterwarnings("ignore")


def test_modules(dynamo):
    layers = torch.nn.ModuleList(
        [
            nn.Conv1d(4, 6, 3, 2, (0, 1), bias=False),
            nn.Conv1d(6, 12, 2, padding="causal", dilation=2, groups=6),
            nn.MultiheadAttention(12, 3, dropout=0.5),
        ]
    )

    def run(values, offsets):
        x = layers[1](layers[0](Ragged(values, offsets)))
        return layers[2](x, x, x, is_causal=True)[0].values, x.offsets

    exported = Exported(dynamo, run, batch([5, 8], 4), [[0], [0]], layers)
    for lengths in OTHER_LENGTHS:
        values, offsets = batch(lengths, 4)
        values[:1] = torch.nan
        exported.assert_agrees(values, offsets)


def test_cross_attention_with_a_window_and_grouped_heads(dynamo):
    def run(queries, offsets, keys, key_offsets):
        k = Ragged(keys, key_offsets)
        v = k.with_values(keys[..., 1:])
        return (nopad.attention(Ragged(queries, offsets), k, v, window=(1, 2)).values,)

    exported = Exported(dynamo, run, (*batch([2, 3], 4, 3), *batch([5, 2], 2, 3)), [[0]] * 4)
    for lengths in OTHER_LENGTHS:
        exported.assert_agrees(*batch(lengths, 4, 3), *batch(lengths[::-1], 2, 3))
    exported.assert_agrees(*batch([9, 2], 4, 3), *batch([3, 8], 2, 3))
