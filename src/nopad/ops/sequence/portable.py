"""Pooling, softmax and running sums in plain torch operations."""

import numpy as np
import torch
from torch import Tensor

from nopad.tensors.arrays import HostArray, like
from nopad.tensors.shape import Shape


def pool(x: Tensor, shape: Shape, mode: str, pad_value: float) -> Tensor:
    lengths = _column(shape.lengths, x)
    if mode in ("sum", "mean", "sqrt"):
        power = {"sum": 0, "mean": 1, "sqrt": 0.5}[mode]
        pooled = _sums(x, shape) / lengths.clamp(min=1).to(x.dtype) ** power
        return pooled.masked_fill(lengths == 0, pad_value)
    # An empty sequence picks a row of `pad_value` that follows the rest.
    padded = torch.cat([x, x.new_full((1, *x.shape[1:]), pad_value)])
    if mode in ("first", "last"):
        rows = shape.offsets[:-1] if mode == "first" else shape.offsets[1:] - 1
        return padded[like(np.where(shape.lengths > 0, rows, shape.rows), x)]
    values = x.detach() if mode == "max" else -x.detach()
    holds = (values == _peaks(values, shape)) | values.isnan()
    holders = torch.where(holds, _column(np.arange(shape.rows), x), shape.rows)
    return padded.gather(0, _reduce(holders, shape, "amin", shape.rows))


def softmax(x: Tensor, shape: Shape) -> Tensor:
    weights = (x - _peaks(x.detach(), shape)).exp()
    return weights / _sums(weights, shape)[like(shape.sequence_ids, x)]


def scan(x: Tensor, shape: Shape, reverse: bool) -> Tensor:
    """Each round doubles the run of rows that a row has summed."""
    behind = shape.lengths[shape.sequence_ids] - 1 - shape.positions if reverse else shape.positions
    behind, sums = _column(behind, x), x.clone()
    for reach in (1 << power for power in range(max(shape.longest - 1, 0).bit_length())):
        sums = sums + torch.where(behind >= reach, sums.roll(-reach if reverse else reach, 0), 0)
    return sums


def _column(numbers: HostArray, x: Tensor) -> Tensor:
    return like(numbers, x).reshape(len(numbers), *[1] * (x.ndim - 1))


def _sums(x: Tensor, shape: Shape) -> Tensor:
    return x.new_zeros(shape.sequences, *x.shape[1:]).index_add(0, like(shape.sequence_ids, x), x)


def _peaks(x: Tensor, shape: Shape) -> Tensor:
    """For each row, the largest values of its sequence."""
    return _reduce(x, shape, "amax", -torch.inf)[like(shape.sequence_ids, x)]


def _reduce(x: Tensor, shape: Shape, how: str, start: float) -> Tensor:
    sequences = _column(shape.sequence_ids, x).expand(x.shape)
    return x.new_full((shape.sequences, *x.shape[1:]), start).scatter_reduce(0, sequences, x, how)
