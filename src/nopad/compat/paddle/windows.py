"""Fluid's operators that slide a window along each innermost sequence."""

from typing import Any

import numpy as np

import nopad
from nopad.compat.arguments import unpadded, without_column
from nopad.compat.paddle.activations import activation_named
from nopad.compat.paddle.parameters import as_parameter
from nopad.ops.conv.definitions import CONV
from nopad.tensors.arrays import Array, full, namespace, to_host
from nopad.tensors.checks import as_array, as_floats, as_int, as_integers, check_shape, in_dtype_of
from nopad.tensors.ragged import Ragged, check_ragged

_FAR = 1 << 48  # past any sequence, and far from overflow


def sequence_conv(
    input: Ragged,
    num_filters: int,
    filter_size: int = 3,
    filter_stride: int = 1,
    padding: bool = True,
    padding_start: int | None = None,
    bias_attr: Array | bool | None = None,
    param_attr: Array | None = None,
    act: str | None = None,
    name: str | None = None,
) -> Ragged:
    """Join `filter_size` rows, which are 0 outside their sequence, and multiply them by a weight.

    Args:
        input: `(rows, W)`.
        padding: It has no effect, as in fluid.
        padding_start: Where a row's window starts, from that row. The default centres it.
        bias_attr: `(num_filters,)`; False or None for no bias.
        param_attr: `(filter_size * W, num_filters)`.
    """
    op = "sequence_conv"
    check_ragged(op, "input", input)
    check_shape(op, "input", input.values, "rows", "width")
    filters = as_int(op, "num_filters", num_filters, least=1)
    size = as_int(op, "filter_size", filter_size, least=1)
    if as_int(op, "filter_stride", filter_stride) != 1:
        raise ValueError(f"{op}: filter_stride must be 1, as in fluid, but is {filter_stride}.")
    start = -(size // 2) if padding_start is None else as_int(op, "padding_start", padding_start)
    activation = activation_named(op, "act", act)
    weight = as_parameter(op, "param_attr", param_attr, size * input.values.shape[1], filters)
    has_bias = bias_attr is not None and bias_attr is not False
    bias = as_parameter(op, "bias_attr", bias_attr, filters) if has_bias else None
    x, weight, bias = as_floats(op, input=input.values, param_attr=weight, bias_attr=bias)
    if x.shape[1]:
        taps = weight.T.reshape(filters, size, x.shape[1]).swapaxes(1, 2)
        start = max(-_FAR, min(start, _FAR))
        # Unlike `nopad.sequence_conv`, this takes a window that leaves out its own row.
        out = CONV(x, taps, bias, input, 1, 1, 1, -start, start + size - 1)
    else:
        out = x @ weight if bias is None else x @ weight + bias
    return input.with_values(in_dtype_of(activation(out), input.values))


def row_conv(
    input: Array | Ragged,
    future_context_size: int,
    param_attr: Array | None = None,
    act: str | None = None,
) -> Array | Ragged:
    """Sum each row and the next `future_context_size`, with a weight per step and column.

    Args:
        input: `(rows, W)` sequences, or a plain `(N, T, W)` array.
        param_attr: `(future_context_size + 1, W)`.
    """
    op = "row_conv"
    if not isinstance(input, Ragged):
        padded = as_array(op, "input", input)
        check_shape(op, "input", padded, "batch", "steps", "width")
        sequences = unpadded(op, "lengths", padded, None)
        rows: Any = row_conv(sequences, future_context_size, param_attr, act)
        return rows.values.reshape(padded.shape)
    check_shape(op, "input", input.values, "rows", "width")
    size = as_int(op, "future_context_size", future_context_size, least=0) + 1
    activation = activation_named(op, "act", act)
    weight = as_parameter(op, "param_attr", param_attr, size, input.values.shape[1])
    x, weight = as_floats(op, input=input.values, param_attr=weight)
    out = x
    if width := x.shape[1]:
        taps, widened = weight.T[:, None], input.with_values(x)
        out = nopad.sequence_conv(widened, taps, padding=(0, size - 1), groups=width).values
    return input.with_values(in_dtype_of(activation(out), input.values))


def sequence_enumerate(
    input: Ragged, win_size: int, pad_value: int = 0, name: str | None = None
) -> Ragged:
    """`(rows, win_size)`: each id and those after it, then `pad_value` past its sequence's end."""
    op = "sequence_enumerate"
    check_ragged(op, "input", input)
    as_integers(op, "input", input.values)
    ids = without_column(input.values)
    check_shape(op, "input", ids, "rows")
    size, offsets = as_int(op, "win_size", win_size, least=1), to_host(input.offsets)
    ends = np.repeat(offsets[1:], np.diff(offsets))[:, None]
    rows = np.arange(len(ends))[:, None] + np.arange(size)
    then_pad = namespace(ids).concatenate(
        [ids, full((1,), as_int(op, "pad_value", pad_value), ids)]
    )
    return input.with_values(nopad.take(then_pad, np.where(rows < ends, rows, -1)))
