"""Torch takes a missing forward-mode rule for a derivative of zero, with no warning."""

import pytest
import torch

import nopad
import nopad.nn
from nopad import Ragged

GRU = nopad.nn.GRU(4, 3).requires_grad_(False)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: GRU(x)[1],
        lambda x: nopad.ctc_loss(x, Ragged.from_list([[1], [2]])),
        lambda x: nopad.crf_marginals(x, torch.eye(4)).values,
        lambda x: nopad.sequence_pool(x, "sum"),
        lambda x: nopad.take(x.values, [1, 1]),
    ],
)
def test_forward_mode_is_refused(function):
    x = Ragged.from_lengths(torch.randn(5, 4), [3, 2])
    with pytest.raises(RuntimeError, match="forward-mode derivatives are not supported"):
        torch.func.jvp(lambda values: function(x.with_values(values)), (x.values,), (x.values,))
