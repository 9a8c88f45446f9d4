"""What the operator table leaves out: several tiles and slabs, dropout, NaN and torch's kernel."""

import inspect

import numpy as np
import pytest
import torch

import nopad
from nopad import Ragged
from nopad.ops.attention.definitions import ATTENTION
from nopad.ops.attention.gpu import half
from nopad.ops.attention.sight import Options
from tests.ops.attention import reference
from tests.ops.attention.entries import attention, sample
from tests.ops.attention.hidden import MASKS, assert_hidden_key_is_ignored
from tests.table import as_torch, assert_close, assert_same_bits, gradients

varlen = pytest.importorskip("torch.nn.attention.varlen")


@pytest.mark.parametrize(
    ("options", "reach", "widths", "dtype", "tolerance"),
    [
        ({"align": "start"}, 3, (70, 5), "float32", 1e-5),
        ({"align": "end", "window": (9, 2)}, 100, (3, 35), "float64", 1e-11),
        ({"align": "end", "causal": True, "chunk": 20}, 40, (70, 5), "bfloat16", 2e-2),
    ],
)
def test_several_tiles_and_slabs(options, reach, widths, dtype, tolerance, device, rng):
    drawn = *sample(rng, [35, 2, 0], [40, 0, 3], (2, 2), widths), rng.random((2, 2 * reach + 1))
    args = as_torch(drawn, dtype, device)
    exact = as_torch(args, "float64")
    result, expected = attention(*args, **options), reference.attention(*exact, **options)
    assert_close(
        (result, gradients(result, args)), (expected, gradients(expected, exact)), tolerance
    )


def test_dropout_drops_what_the_cpu_drops(device, rng):
    drawn, outcomes = (*sample(rng, [3, 34], [2, 36]), rng.random((2, 3))), []
    for place in ("cpu", device):
        q, k, v, bias = args = as_torch(drawn, "float32", place)
        seed, options = torch.tensor([2**31 - 5], device=place), Options(9, 5, 0, "end", 0.5, 0.3)
        out = ATTENTION(q.values, k.values, v.values, bias, q, k, v, seed, options)[0]
        outcomes.append((out, gradients(out, args)))
    assert_close(*outcomes, 1e-5)


def test_a_result_does_not_depend_on_companions(device, rng):
    args = as_torch(sample(rng, [3, 34]), "float32", device)
    alone = nopad.attention(*(x[1:] for x in args), window=20).values
    assert_same_bits(nopad.attention(*args, window=20)[1], alone)


@pytest.mark.parametrize(
    ("options", "wild"), list(zip(MASKS, [np.nan, np.inf, -np.inf], strict=True))
)
def test_what_is_hidden_reaches_no_result_and_no_gradient(options, wild, device, rng):
    assert_hidden_key_is_ignored(options, wild, 9, rng, device)


def test_unequal_lengths_need_align(device, rng):
    with pytest.raises(ValueError, match="needs align"):
        nopad.attention(*as_torch(sample(rng, [1], [2]), "float32", device), causal=True)


@pytest.fixture
def flash_calls(device, monkeypatch):
    """The offsets of each call of torch's kernel. Without a GPU, its definition stands in."""
    kernel, calls = varlen.varlen_attn, []

    def watched(*args, **keywords):
        calls.append(inspect.signature(kernel).bind(*args, **keywords).args[3].tolist())
        return (kernel if device.type == "cuda" else by_definition)(*args, **keywords)

    def by_definition(q, k, v, offsets, key_offsets, longest, longest_keys, *, scale, window_size):
        assert (offsets.dtype, offsets.device, longest, longest_keys) == (torch.int32, device, 9, 9)
        rows = (Ragged(x.cpu().double(), key_offsets.cpu()) for x in (q, k, v))
        window = tuple(None if side == -1 else side for side in window_size)
        return reference.attention(*rows, window=window, scale=scale).values.to(device, q.dtype)

    monkeypatch.setattr(varlen, "varlen_attn", watched)
    if device.type != "cuda":
        monkeypatch.setattr(half, "_has_flash_attention", lambda _: True)
    elif not half._has_flash_attention(torch.empty(1, device=device)):
        pytest.skip("this card has no flash kernel")
    return calls


@pytest.mark.parametrize("options", [{}, {"causal": True, "scale": 0.2}, {"window": (2, 1)}])
def test_half_precision_takes_torchs_kernel(options, flash_calls, device, rng):
    args = as_torch(sample(rng, [9, 0, 4], heads=(4, 2), widths=(8, 8)), "float16", device)
    exact = as_torch(args, "float64")
    result, expected = nopad.attention(*args, **options), reference.attention(*exact, **options)
    assert_close((result, gradients(result, args)), (expected, gradients(expected, exact)), 5e-3)
    assert flash_calls == [[0, 9, 9, 13]]


def test_torchs_kernel_gets_no_more_sequences_than_its_grid_holds(device, monkeypatch):
    calls = []

    def kernel(q, k, v, offsets, *_, **__):
        calls.append((len(offsets) - 1, offsets[0].item(), offsets[-1].item(), len(q)))
        return v

    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    monkeypatch.setattr(half, "_has_flash_attention", lambda _: True)
    x = Ragged.from_lengths(torch.randn(70_000, 1, 8).half().to(device), [1] * 70_000)
    assert_same_bits(nopad.attention(x, x, x), x)
    assert calls == [(size, 0, size, size) for size in (65_535, 4_465)]


def test_torchs_kernel_trains_on_short_sequences_in_bounded_memory(device, monkeypatch):
    counts = []

    def kernel(q, k, v, offsets, *_, **__):
        counts.append(len(offsets) - 1)
        return v

    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    monkeypatch.setattr(half, "_has_flash_attention", lambda _: True)
    x = Ragged.from_lengths(torch.randn(1200, 16, 56).half().to(device), [1] * 1200)
    out = nopad.attention(x.requires_grad_(), x, x)
    assert counts == [512, 512, 176]  # each takes 128 rows of 16 x 64 float32
    assert_same_bits(out, x)
    assert (torch.autograd.grad(out.values.sum(), x.values)[0] == 1).all()


def test_torchs_kernel_meets_no_hidden_nan(flash_calls, device, rng):
    drawn = sample(rng, [9], widths=(8, 8))
    clean = nopad.attention(*as_torch(drawn, "float16", device), causal=True).values
    drawn[1].values[7], drawn[2].values[6] = np.inf, np.nan
    args = as_torch(drawn, "float16", device)
    out = nopad.attention(*args, causal=True).values
    assert_same_bits(out[:6], clean[:6])
    assert out[6:].isnan().all()
    assert all(gradient.isfinite().all() for gradient in gradients(out[:6], args))
    assert len(flash_calls) == 2
