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
        return (
            nopad.attention(Ragged(queries, offsets), k, v, window=(1, 2), align="start").values,
        )

    exported = Exported(dynamo, run, (*batch([2, 3], 4, 3), *batch([5, 2], 2, 3)), [[0]] * 4)
    for lengths in OTHER_LENGTHS:
        exported.assert_agrees(*batch(lengths, 4, 3), *batch(lengths[::-1], 2, 3))
    exported.assert_agrees(*batch([9, 2], 4, 3), *batch([3, 8], 2, 3))


def test_a_bias_and_chunks_beside_a_cache_with_hidden_nans(dynamo):
    bias = torch.linspace(-2, 2, 20).reshape(4, 5)

    def run(queries, offsets, keys, values, key_offsets):
        q, k = Ragged(queries, offsets), Ragged(keys, key_offsets)
        options = {"causal": True, "chunk": 2, "window": (3, None), "align": "end", "bias": bias}
        return (nopad.attention(q, k, k.with_values(values), **options).values,)

    def inputs(lengths, key_lengths):
        keys, key_offsets = batch(key_lengths, 2, 3)
        values = keys + 1
        keys[-1:, 0], values[:1, 0, 0], values[-1:, 1] = torch.nan, torch.inf, -torch.inf
        values[-2:, 1, 0] = torch.nan
        return *batch(lengths, 4, 3), keys, values, key_offsets

    exported = Exported(dynamo, run, inputs([2, 3], [5, 2]), [[0]] * 5)
    for lengths in OTHER_LENGTHS:
        exported.assert_agrees(*inputs(lengths, lengths[::-1]))
    exported.assert_agrees(*inputs([9, 7], [8, 10]))


def test_a_dilated_same_convolution_of_a_dense_tensor(dynamo):
    conv = nn.Conv1d(2, 3, 3, padding="same", dilation=2)
    exported = Exported(dynamo, lambda x: (conv(x),), (torch.randn(2, 2, 7),), [[0, 2]], conv)
    exported.assert_agrees(torch.randn(3, 2, 11))
