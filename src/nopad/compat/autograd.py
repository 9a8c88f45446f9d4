"""Gradients that the original frameworks define differently from nopad's own operators."""

from typing import Any

import torch
from torch import Tensor

from nopad.torch_bridge.eager import refuse_second_derivative
from nopad.torch_bridge.internals import stored_indices


class ScaleGradient(torch.autograd.Function):
    """The identity, whose gradient is multiplied by `scale`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(scale)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.saved_tensors[0], None


class StoredAs(torch.autograd.Function):
    """Returns `stored`, a sparse equal of `dense`, whose gradient goes whole to `dense`.

    For MXNet, storage is no part of a value: an entry that is not stored has a gradient too.
    """

    @staticmethod
    def forward(ctx: Any, dense: Tensor, stored: Tensor) -> Tensor:
        return stored.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        refuse_second_derivative("dot", "for a sparse result. Ask for a dense one.")
        return grad.to_dense(), None


class Retain(torch.autograd.Function):
    """`retain` of a row-sparse tensor. Its gradient stores `rows`, whatever `data` stores."""

    @staticmethod
    def forward(ctx: Any, data: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return _keep_rows(data, rows if stored_indices(data).numel() else rows[:0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        refuse_second_derivative("retain", "for sparse tensors. Mask a dense one.")
        return _keep_rows(grad, *ctx.saved_tensors), None


def _keep_rows(x: Tensor, rows: Tensor) -> Tensor:
    values = x.index_select(0, rows).to_dense()
    return torch.sparse_coo_tensor(
        rows[None], values, x.shape, is_coalesced=True, check_invariants=False
    )
