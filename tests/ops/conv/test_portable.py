"""The portable form, which a GPU runs too, in both of its layouts."""

import pytest
import torch

from nopad import Ragged
from nopad.ops.conv import portable
from nopad.ops.conv.definitions import CONV
from nopad.tensors.ragged import shape_of
from tests.table import assert_close, gradients


@pytest.mark.parametrize("lengths", [[30, 0, 1, 17, 4], [1, 2], [0], []])
@pytest.mark.parametrize(
    "steps",  # stride, dilation, before, after
    [
        (1, 1, 2, 1),
        (2, 1, 0, 0),
        (3, 2, 7, 9),
        (9, 1, 1, 0),
        (1, 1, -2, 5),
        (1, 10**8, 3 * 10**8, 0),
    ],
)
def test_it_agrees_with_the_kernel(lengths, steps):
    shapes = (sum(lengths), 4), (6, 2, 4), (6,)
    floats = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    args = *floats, shape_of("test", "x", Ragged.from_lengths(floats[0], lengths)), 2, *steps
    found, expected = portable.convolve(*args), CONV(*args)
    assert_close((found, gradients(found, floats)), (expected, gradients(expected, floats)), 1e-11)
