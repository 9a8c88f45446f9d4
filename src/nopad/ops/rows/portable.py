"""The look-up in plain torch operations."""

import torch
from torch import Tensor

from nopad.ops.rows.cpu.indices import resolve
from nopad.torch_bridge.transfers import each_sample


def take(
    a: Tensor,
    indices: Tensor,
    axis: int,
    mode: str,
    sparse_grad: bool,
    frozen_row: int | None,
    average: bool,
) -> Tensor:
    size = a.shape[axis]
    for sample in each_sample(indices):
        resolve(sample, size, mode)
    indices = indices.to(a.device)
    rows = (indices.clamp(0, size - 1) if mode == "clip" else indices % max(size, 1)).flatten()
    # The second derivative of an embedding fails on no ids.
    if a.ndim == 2 and axis == 0 and (rows.numel() or sparse_grad):
        options = {"padding_idx": frozen_row, "scale_grad_by_freq": average, "sparse": sparse_grad}
        taken = torch.nn.functional.embedding(rows, a, **options)  # type: ignore[arg-type]
    else:
        taken = a.index_select(axis, rows)
    return taken.reshape((*a.shape[:axis], *indices.shape, *a.shape[axis + 1 :]))
