"""The convolution's CPU back end: it allocates the results, and picks the kernels."""

from types import ModuleType

import numpy as np

from nopad.cpu.runtime import memory
from nopad.ops.conv.cpu import dense, depthwise, parameters
from nopad.ops.conv.cpu.windows import Windows
from nopad.ops.conv.geometry import Geometry, shape_after
from nopad.tensors.arrays import HostArray
from nopad.tensors.shape import Shape


def _windows(shape: Shape, geometry: Geometry) -> Windows:
    taps, stride, dilation, before, _ = geometry
    offsets = shape_after(shape, geometry).offsets
    return Windows(shape.offsets, offsets, taps, stride, dilation, -before, 1)


def _kernels(weight: HostArray, groups: int, for_dense: ModuleType) -> ModuleType:
    return depthwise if weight.shape[:2] == (groups, 1) else for_dense


def forward(
    x: HostArray, weight: HostArray, bias: HostArray | None, shape: Shape, groups: int, *steps: int
) -> HostArray:
    windows = _windows(shape, Geometry(weight.shape[2], *steps))
    out = memory.empty((int(windows.offsets[-1]), len(weight)), x.dtype)
    bias = np.zeros(len(weight), x.dtype) if bias is None else bias
    filters = weight.reshape(groups, len(weight) // groups, -1)
    _kernels(weight, groups, dense).convolve(windows, x, filters, bias, out, False)
    return out


def input_gradient(
    d_out: HostArray, weight: HostArray, rows: int, shape: Shape, groups: int, *steps: int
) -> HostArray:
    """The reversed filters slide over `d_out`, spread out by the stride."""
    geometry = Geometry(weight.shape[2], *steps)
    taps, stride, dilation, before, _ = geometry
    offsets = shape_after(shape, geometry).offsets, shape.offsets
    windows = Windows(*offsets, taps, 1, dilation, before - geometry.reach(), stride)
    d_x = memory.empty((rows, groups * weight.shape[1]), d_out.dtype)
    filters = weight.reshape(groups, len(weight) // groups, -1)
    zeros = np.zeros(d_x.shape[1], d_x.dtype)
    _kernels(weight, groups, dense).convolve(windows, d_out, filters, zeros, d_x, True)
    return d_x


def weight_gradient(
    d_out: HostArray, x: HostArray, taps: int, shape: Shape, groups: int, *steps: int
) -> HostArray:
    d_weight = memory.empty((d_out.shape[1], x.shape[1] // groups, taps), x.dtype)
    windows = _windows(shape, Geometry(taps, *steps))
    d_filters = d_weight.reshape(groups, -1, *d_weight.shape[1:])
    _kernels(d_weight, groups, parameters).filter_gradient(windows, x, d_out, d_filters)
    return d_weight


def bias_gradient(d_out: HostArray) -> HostArray:
    d_bias = memory.empty(d_out.shape[1], d_out.dtype)
    parameters.bias_gradient(d_out, d_bias)
    return d_bias
