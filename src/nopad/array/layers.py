"""The rules for torch's layers over channels. Each row is one step, and holds its channels."""

import math
from typing import Any

from nopad.array import refusals
from nopad.array.operands import beside_tensors
from nopad.array.rows import count_to, places, pool, spread, take
from nopad.array.rules import Function, rowwise
from nopad.ops.conv.geometry import Geometry
from nopad.tensors.arrays import astype, concatenate, dtype_name, full, like, namespace, to_torch
from nopad.tensors.checks import as_floats, as_int, in_dtype_of
from nopad.tensors.ragged import Ragged, trusted, with_rows


def batch_norm(op: str, function: Function, x: Any, /, *args: Any, **kwargs: Any) -> Ragged:
    """In training, the statistics are those of all rows that exist."""
    return rowwise(op, function, _with_channels(op, x), *args, **kwargs)


def prelu(op: str, function: Function, x: Any, /, weight: Any) -> Ragged:
    return rowwise(op, function, x if weight.numel() == 1 else _with_channels(op, x), weight)


def group_norm(
    op: str,
    _: Function,
    x: Any,
    /,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Ragged:
    """Each sequence has its own statistics."""
    x = _with_channels(op, x)
    (values,), (rows, channels) = as_floats(op, x=x.values), x.values.shape
    if channels % as_int(op, "num_groups", num_groups, least=1):
        raise ValueError(f"{op}: num_groups={num_groups} must divide the {channels} channels.")
    if any(it is not None and tuple(it.shape) != (channels,) for it in (weight, bias)):
        raise ValueError(
            f"{op}: weight and bias must have one entry for each of {channels} channels."
        )
    groups = values.reshape(rows, num_groups, channels // num_groups)
    centred = groups - spread(pool(x, groups, "mean").mean(2, keepdim=True), x)
    variances = pool(x, centred * centred, "mean").mean(2, keepdim=True)
    result = (centred * spread((variances + eps).rsqrt(), x)).reshape(rows, channels)
    result = result if weight is None else result * weight
    return with_rows(x, in_dtype_of(result if bias is None else result + bias, x.values))


def max_pool(
    op: str,
    _: Function,
    x: Any,
    /,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    x = _with_channels(op, x)
    geometry = _geometry(op, kernel_size, stride, padding, dilation, ceil_mode)
    windows, steps, _ = _windows(op, x, geometry, -math.inf)
    peaks, taps = windows.values.max(1)
    if not return_indices and not op.endswith("indices"):
        return with_rows(windows, peaks)
    found = like(steps, taps).gather(1, taps)
    found = found.where(found >= 0, found % geometry.dilation)  # the padding ties with -inf
    return with_rows(windows, peaks), with_rows(windows, found)


def avg_pool(
    op: str,
    _: Function,
    x: Any,
    /,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Ragged:
    x = _with_channels(op, x)
    geometry = _geometry(op, kernel_size, stride, padding, 1, ceil_mode)
    windows, steps, lengths = _windows(op, x, geometry, 0)
    margin = geometry.before if count_include_pad else 0
    counts = ((steps >= -margin) & (steps < lengths + margin)).sum(1, keepdim=True)
    sums = as_floats(op, x=windows.values)[0].sum(1)  # which may be too large for half precision
    return with_rows(windows, astype(sums / like(counts, sums), dtype_name(x.values)))


def _geometry(
    op: str, taps: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Geometry:
    taps, dilation = _size(op, "kernel_size", taps, 1), _size(op, "dilation", dilation, 1)
    is_unset = stride is None or (isinstance(stride, (list, tuple)) and not stride)
    stride = taps if is_unset else _size(op, "stride", stride, 1)
    if 2 * (padding := _size(op, "padding", padding, 0)) > taps:
        raise ValueError(f"{op}: padding is {padding}, but must be at most half of kernel_size.")
    # With `ceil_mode`, a last window may run over the end, as long as it starts before that.
    after = min(padding + stride - 1, (taps - 1) * dilation) if ceil_mode else padding
    return Geometry(taps, stride, dilation, padding, after)


def _size(op: str, name: str, value: Any, least: int) -> int:
    is_listed = isinstance(value, (list, tuple)) and len(value) == 1
    return as_int(op, name, value[0] if is_listed else value, least=least)


def _windows(op: str, x: Ragged, geometry: Geometry, filler: float) -> tuple[Ragged, Any, Any]:
    """Rows of `(taps, channels)`, the step of each tap, and the length of each row's sequence."""
    as_floats(op, x=x.values[:0])
    values, offsets = x.values, geometry.offsets_after(x.offsets)
    ids, windows = places(offsets)
    taps = count_to(geometry.taps, ids) * geometry.dilation - geometry.before
    steps, lengths = windows[:, None] * geometry.stride + taps, x.lengths[ids][:, None]
    is_inside = (steps >= 0) & (steps < lengths)
    rows = namespace(ids).where(is_inside, x.offsets[ids][:, None] + steps, values.shape[0])
    padded = concatenate([values, full((1, values.shape[1]), filler, values)])
    return trusted(take(padded, rows), [*x.lod[:-1], offsets]), steps, lengths


def _with_channels(op: str, x: Any) -> Ragged:
    if not isinstance(x, Ragged):
        raise refusals.only_first(op)
    if x.values.ndim != 2:
        raise ValueError(f"{op}: each row must be a vector of channels, in shape {x.shape}.")
    return beside_tensors(x, [to_torch(x.values)])
