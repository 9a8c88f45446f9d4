"""The arithmetic of pairs of float32, against float64. The recursions' accuracy follows from it."""

import math

import numpy as np
import pytest
import torch

pytest.importorskip("triton")
import triton
import triton.language as tl

from nopad.gpu import wide
from nopad.gpu.launch import launch

SIZE = 512


@triton.jit
def apply_all(out, left, right, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    a, b = tl.load(left + at), tl.load(right + at)
    tl.store(out + at, wide.subtract(a, b))
    tl.store(out + SIZE + at, wide.multiply(a, b))
    tl.store(out + 2 * SIZE + at, wide.exp(a))
    tl.store(out + 3 * SIZE + at, wide.log(b))
    tl.store(out + 4 * SIZE + at, wide.add_logs(a, b))
    tl.store(out + 5 * SIZE, wide.sum_along(a, 0))
    tl.store(out + 5 * SIZE + 1, wide.max_along(a, 0))


def run(a, b, device):
    """The two as pairs hold them, and the rows of results."""
    given = np.stack([np.resize(a, SIZE), np.resize(b, SIZE)])
    high = given.astype(np.float32)
    low = np.where(np.isfinite(high), given - high, 0).astype(np.float32)
    pairs = torch.from_numpy(np.stack([high, low], -1).view(np.int64)[..., 0]).to(device)
    out = pairs.new_zeros((6, SIZE))
    launch(apply_all, (1,), out, pairs[0], pairs[1], SIZE=SIZE)
    return *(high.astype(float) + low), wide.as_float64(out).cpu().numpy()


def test_accuracy(gpu, rng):
    a, b, found = run(rng.uniform(-40, 40, SIZE), rng.uniform(0.01, 40, SIZE), gpu)
    assert np.all(abs(found[0] - (a - b)) <= 2**-46 * (abs(a) + b))
    np.testing.assert_allclose(found[1], a * b, rtol=2**-32)
    np.testing.assert_allclose(found[2], np.exp(a), rtol=2**-28)
    np.testing.assert_allclose(found[3:5], [np.log(b), np.logaddexp(a, b)], rtol=0, atol=2**-28)
    assert abs(found[5, 0] - math.fsum(a)) <= 2**-30 * 40
    assert found[5, 1] == a.max()
    # A recursion adds up the errors of 20,000 steps, so they must not lean to one side.
    assert abs(np.mean(found[2] / np.exp(a) - 1)) < 1e-10


def test_infinities_nan_and_huge_numbers(gpu):
    a, b = [-np.inf, -np.inf, np.nan, -1e30, 0, -200], [0, -np.inf, 1, 1, np.nan, 1]
    with np.errstate(all="ignore"):
        a, b, found = run(a, b, gpu)
        expected = [a - b, np.exp(a), np.log(b), np.logaddexp(a, b)]
    np.testing.assert_allclose(found[[0, 2, 3, 4]], expected, rtol=1e-12, atol=1e-37)
    assert np.isnan(found[5, 0])
