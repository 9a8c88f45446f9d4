"""Convolution along each sequence."""

from typing import Any

from nopad.ops.conv.definitions import CONV
from nopad.ops.conv.geometry import Geometry
from nopad.ops.prepared import prepared
from nopad.tensors.arrays import Array, ArrayLike, ArrayT, check_room, namespace
from nopad.tensors.checks import as_array, as_floats, as_int, check_choice, check_shape
from nopad.tensors.ragged import Ragged, check_ragged, trusted

_OP = "sequence_conv"
_LIMIT = 1 << 31  # keeps every position within int64


def sequence_conv(
    x: Ragged[ArrayT],
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: int = 1,
    padding: int | tuple[int, int] | str = 0,
    dilation: int = 1,
    groups: int = 1,
) -> Ragged[ArrayT]:
    """Slide filters along each innermost sequence, as torch's `conv1d` would along it alone.

    Args:
        x: `(rows, C)` floats.
        weight: `(F, C // groups, K)`: F filters of K taps.
        bias: `(F,)`.
        stride, dilation: The distance between windows, and between a window's taps.
        padding: How many rows of zeros each sequence gets: a number for both ends,
            `(before, after)`, "valid" for none, "same" to keep its length with centred windows, or
            "causal" to keep it with windows that end at their row.
        groups: Into how many parts the channels and the filters are cut. Each part of the filters
            reads only its part of the channels.

    Returns:
        `(rows, F)`, a row per window. An empty sequence, or one too short for a window, has none.

    Example:
        >>> x = Ragged.from_list([[[1.0], [2.0], [3.0]], [[4.0]]])
        >>> sequence_conv(x, [[[10, 1]]], padding="causal").values.ravel()
        array([ 1., 12., 23.,  4.])
    """
    out = _convolve(x, weight, bias, stride, padding, dilation, groups)
    geometry = as_geometry(int(as_array(_OP, "weight", weight).shape[2]), stride, padding, dilation)
    if geometry.keeps_lengths():
        return x.with_values(out)
    return trusted(out, [*x.lod[:-1], geometry.offsets_after(x.offsets)])


@prepared(CONV)
def _convolve(
    x: Ragged,
    weight: ArrayLike,
    bias: ArrayLike | None,
    stride: int,
    padding: Any,
    dilation: int,
    groups: int,
) -> tuple[object, ...]:
    check_ragged(_OP, "x", x)
    values, filters, shifts = as_floats(_OP, x=x.values, weight=weight, bias=bias)
    groups = as_int(_OP, "groups", groups, least=1)
    _check_channels(values, filters, shifts, groups)
    geometry = as_geometry(int(filters.shape[2]), stride, padding, dilation)
    if filters.shape[1] == 1 and 1 < groups < filters.shape[0]:
        # With a copy of its channel for each filter, this is depthwise too.
        stretched = values.shape[0], groups, len(filters) // groups
        check_room(stretched, values)
        values, groups = namespace(values).broadcast_to(values[..., None], stretched), len(filters)
        values = values.reshape(stretched[0], groups)
    return values, filters, shifts, x, groups, *geometry[1:]


def _check_channels(x: Array, weight: Array | None, bias: Array | None, groups: int) -> None:
    if weight is None:
        raise TypeError(f"{_OP}: weight is None, but must be (filters, channels, taps).")
    check_shape(_OP, "x.values", x, "rows", "channels")
    check_shape(_OP, "weight", weight, "filters", "channels", "taps")
    if 0 in weight.shape:
        raise ValueError(
            f"{_OP}: weight has shape {tuple(weight.shape)}, but no axis may be empty."
        )
    if x.shape[1] != groups * weight.shape[1]:
        raise ValueError(
            f"{_OP}: x has {x.shape[1]} channels, but weight of shape {tuple(weight.shape)} with "
            f"groups={groups} reads {groups * weight.shape[1]}. Each row is one step."
        )
    if weight.shape[0] % groups:
        raise ValueError(f"{_OP}: groups={groups} must divide the {weight.shape[0]} filters.")
    if bias is not None:
        check_shape(_OP, "bias", bias, weight.shape[0])


def as_geometry(taps: int, stride: Any, padding: Any, dilation: Any) -> Geometry:
    stride, dilation = _as_step("stride", stride, 1), _as_step("dilation", dilation, 1)
    if isinstance(padding, str):
        check_choice(_OP, "padding", padding, ("valid", "same", "causal"))
        if padding == "same" and stride != 1:
            raise ValueError(f"{_OP}: padding='same' needs stride 1, not {stride}. Give a number.")
        total = 0 if padding == "valid" else (taps - 1) * dilation
        before = total // 2 if padding == "same" else total
        return Geometry(taps, stride, dilation, before, total - before)
    sides = padding if isinstance(padding, (tuple, list)) else [padding]
    if len(sides) not in (1, 2):
        raise ValueError(f"{_OP}: padding must be a number or (before, after), but is {padding!r}.")
    before, after = _as_step("padding", sides[0], 0), _as_step("padding", sides[-1], 0)
    return Geometry(taps, stride, dilation, before, after)


def _as_step(name: str, value: Any, least: int) -> int:
    if isinstance(value, (tuple, list)) and len(value) == 1:  # as torch's modules keep it
        value = value[0]
    value = as_int(_OP, name, value, least=least)
    if value >= _LIMIT:
        raise ValueError(f"{_OP}: {name} must be below 2**31, but is {value}.")
    return value
