"""The call to torch's variable-length kernel. Without a GPU, its definition stands in for it."""

import inspect

import pytest
import torch

import nopad
from nopad import Ragged
from nopad.ops.attention import gpu
from tests.ops.attention import reference
from tests.ops.attention.entries import sample
from tests.table import as_torch, assert_close, gradients

varlen = pytest.importorskip("torch.nn.attention.varlen")


@pytest.mark.parametrize("options", [{}, {"causal": True, "scale": 0.2}, {"window": (2, 1)}])
def test_half_precision_takes_torchs_kernel(options, device, rng, monkeypatch):
    kernel, calls = varlen.varlen_attn, []

    def watched(*args, **keywords):
        calls.append(inspect.signature(kernel).bind(*args, **keywords))
        return (kernel if device.type == "cuda" else by_definition)(*args, **keywords)

    def by_definition(q, k, v, offsets, key_offsets, longest, longest_keys, *, scale, window_size):
        assert (offsets.dtype, offsets.device, longest, longest_keys) == (torch.int32, device, 9, 9)
        rows = (Ragged(x.cpu().double(), key_offsets.cpu()) for x in (q, k, v))
        window = tuple(None if side == -1 else side for side in window_size)
        return reference.attention(*rows, window=window, scale=scale).values.to(device, q.dtype)

    monkeypatch.setattr(varlen, "varlen_attn", watched)
    if device.type != "cuda":
        monkeypatch.setattr(gpu, "_has_flash_attention", lambda _: True)
    args = as_torch(sample(rng, [9, 0, 4], heads=(4, 2), widths=(8, 8)), "float16", device)
    exact = as_torch(args, "float64")
    result, expected = nopad.attention(*args, **options), reference.attention(*exact, **options)
    assert_close((result, gradients(result, args)), (expected, gradients(expected, exact)), 5e-3)
    assert len(calls) == gpu._has_flash_attention(args[0].values)
