"""The convolution as one call of torch's own, on the sequences laid end to end with zeros between.

This is also what a GPU runs.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.functional import conv1d

from nopad.ops.conv.geometry import Geometry, shape_after
from nopad.tensors.arrays import HostArray, like
from nopad.tensors.offsets import from_lengths
from nopad.tensors.shape import Shape


class _Line(NamedTuple):
    """A long sequence of zeros, which has the input's `rows` in its `cells`."""

    length: int
    rows: HostArray
    cells: HostArray
    stride: int
    dilation: int
    kept: HostArray  # the steps of its convolution that are the result's rows


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, shape: Shape, groups: int, *steps: int
) -> Tensor:
    line = shape.derived(_lay_out, Geometry(weight.shape[2], *steps))
    rows, cells, kept = (like(indices, x) for indices in (line.rows, line.cells, line.kept))
    laid = x.new_zeros(line.length, x.shape[1]).index_put((cells,), x[rows])
    out = conv1d(laid.T[None], weight, bias, line.stride, 0, line.dilation, groups)
    return out[0].T[kept].contiguous()


def _lay_out(shape: Shape, geometry: Geometry) -> _Line:
    result, stride = shape_after(shape, geometry), geometry.stride
    # Each sequence starts at a whole stride, and has room for its own padding.
    steps = np.where(result.lengths > 0, result.lengths + geometry.reach() // stride, 0)
    if steps.sum(dtype=float) * stride >= result.rows * geometry.taps:
        return _window_by_window(shape, result, geometry)
    starts, ids, at = from_lengths(steps), shape.sequence_ids, shape.positions + geometry.before
    (rows,) = np.nonzero((at >= 0) & (at < steps[ids] * stride))
    cells, kept = (starts[ids] * stride + at)[rows], starts[result.sequence_ids] + result.positions
    return _Line(int(starts[-1]) * stride, rows, cells, stride, geometry.dilation, kept)


def _window_by_window(shape: Shape, result: Shape, geometry: Geometry) -> _Line:
    """The shorter line where the filter reaches far beyond the sequences, or skips most rows."""
    taps, ids = geometry.taps, result.sequence_ids[:, None]
    at = result.positions[:, None] * geometry.stride + np.arange(taps) * geometry.dilation
    at -= geometry.before
    is_inside = (at >= 0) & (at < shape.lengths[ids])
    rows, length = (shape.offsets[ids] + at)[is_inside], max(result.rows, 1) * taps
    return _Line(length, rows, np.flatnonzero(is_inside), taps, 1, np.arange(result.rows))
