"""The `device` fixture keeps CUDA's rules, whether it is real or pretend."""

import numpy as np
import pytest
import torch

from nopad.gpu.routing import on_gpu


def test_results_follow_their_operands(device):
    host = torch.ones(3, requires_grad=True)
    x = host.to(device)
    for tensor in x, 2 * x[1:], x.new_zeros(2), x[np.arange(2)], torch.arange(2, device=x.device):
        assert tensor.device == device
        assert on_gpu(tensor)
    (gradient,) = torch.autograd.grad(x[1:].sum(), host)
    assert not any(map(on_gpu, (host, gradient, x.cpu(), torch.zeros(2))))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.arange(3),
        lambda x: torch.cat([x, torch.from_numpy(np.ones(3, np.int64))]),
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: torch.ones(3)[x],
        lambda x: x.numpy(),
        np.asarray,
    ],
)
def test_mixing_host_and_device_fails(mistake, device):
    with pytest.raises((RuntimeError, TypeError), match="device"):
        mistake(torch.arange(3, device=device))
