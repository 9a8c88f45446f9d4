"""Operators that compute on plain arrays. Parameters have the names of Paddle's attributes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from nopad.compat.paddle.activations import activation_named
from nopad.compat.paddle.inference import room
from nopad.compat.paddle.inference.rules import Value, plain, under
from nopad.io.paddle.fluid import DTYPES
from nopad.tensors.arrays import HostArray
from nopad.tensors.checks import check_shape

DType = Literal[0, 1, 2, 3, 4, 5, 6, 20, 21]


def elementwise(function: Callable[..., HostArray]) -> Callable[..., HostArray]:
    def call(x: HostArray, y: HostArray, *, axis: int = -1) -> HostArray:
        """`axis` is where the axes of the operand with fewer begin, among those of the other."""
        if axis != -1 or x.ndim != y.ndim:
            x, y = (x, _aligned(y, x, axis)) if x.ndim >= y.ndim else (_aligned(x, y, axis), y)
        room.check_broadcast(x, y)
        return function(x, y)

    return call


def _aligned(small: HostArray, large: HostArray, axis: int) -> HostArray:
    axis = large.ndim - small.ndim if axis == -1 else axis
    # Paddle drops trailing axes of size 1.
    if not 0 <= axis <= large.ndim or math.prod(small.shape[large.ndim - axis :]) != 1:
        raise ValueError(f"shape {small.shape} does not fit {large.shape} from axis {axis}.")
    return small.reshape(((1,) * axis + small.shape + (1,) * large.ndim)[: large.ndim])


def divide(x: HostArray, y: HostArray) -> HostArray:
    return x / y if x.dtype.kind == "f" else truncating_divide(x, y)


def truncating_divide(x: HostArray, y: HostArray) -> HostArray:
    """Toward zero, as C++ divides integers."""
    if not y.all():
        raise ValueError("an integer is divided by 0.")
    return (x - np.fmod(x, y)) // y


def remainder(x: HostArray, y: HostArray) -> HostArray:
    return np.mod(x, y) if x.dtype.kind == "f" else x - y * truncating_divide(x, y)


def add_all(terms: list[HostArray]) -> HostArray:
    for term in terms:
        check_shape("sum", "a term", term, *terms[0].shape)
    return sum(terms[1:], terms[0])


def scale(
    x: HostArray, *, scale: float = 1.0, bias: float = 0.0, bias_after_scale: bool = True
) -> HostArray:
    if scale == 1 and bias == 0:
        return x
    factor, shift = np.array([scale, bias]).astype(x.dtype)  # for integers, Paddle cuts both
    return x * factor + shift if bias_after_scale else (x + shift) * factor


def dropout(
    x: HostArray,
    *,
    dropout_prob: float = 0.5,
    dropout_implementation: Literal[
        "downgrade_in_infer", "upscale_in_train"
    ] = "downgrade_in_infer",
) -> HostArray:
    return x if dropout_implementation == "upscale_in_train" else x * (1 - dropout_prob)


def power(x: HostArray, *, factor: float = 1.0) -> HostArray:
    return x ** x.dtype.type(factor)


def clip(x: HostArray, *, min: float, max: float) -> HostArray:
    return x.clip(min, max).astype(x.dtype, copy=False)


def cast(x: HostArray, *, out_dtype: DType) -> HostArray:
    return x.astype(DTYPES[out_dtype], copy=False)


def prelu(
    x: HostArray, alpha: HostArray, *, mode: Literal["all", "channel", "element"] = "all"
) -> HostArray:
    shape = {"all": (), "channel": (-1,) + (1,) * (x.ndim - 2), "element": x.shape[1:]}[mode]
    room.check_broadcast(x, alpha.reshape(shape))
    return np.where(x > 0, x, x * alpha.reshape(shape))


def as_matrix(x: HostArray, axis: int) -> HostArray:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def mul(
    x: HostArray, y: HostArray, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1
) -> HostArray:
    left, right = as_matrix(x, x_num_col_dims), as_matrix(y, y_num_col_dims)
    check_shape("mul", "X, as a matrix,", left, "rows", len(right))
    room.check(len(left), right.shape[1])
    return (left @ right).reshape(x.shape[:x_num_col_dims] + y.shape[y_num_col_dims:])


def fc(
    x: HostArray,
    weight: HostArray,
    bias: HostArray | None,
    *,
    in_num_col_dims: int = 1,
    activation_type: Literal["", "relu"] = "",
) -> HostArray:
    out = mul(x, weight, x_num_col_dims=in_num_col_dims)
    activation = activation_named("fc", "activation_type", activation_type or None)
    room.check_broadcast(out, None if bias is None else bias.ravel())
    return activation(out if bias is None else out + bias.ravel())


def matmul(
    x: HostArray,
    y: HostArray,
    *,
    transpose_X: bool = False,
    transpose_Y: bool = False,
    alpha: float = 1.0,
    head_number: Literal[1] = 1,
) -> HostArray:
    out = np.atleast_1d(matmul_v2(x, y, trans_x=transpose_X, trans_y=transpose_Y))
    return out if alpha == 1 else out * alpha


def matmul_v2(
    x: HostArray, y: HostArray, *, trans_x: bool = False, trans_y: bool = False
) -> HostArray:
    x, y = x.mT if trans_x and x.ndim > 1 else x, y.mT if trans_y and y.ndim > 1 else y
    batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    room.check(*batch, *x.shape[-2:-1], *y.shape[1:][-1:])
    return np.asarray(x @ y)


def cos_sim(x: HostArray, y: HostArray) -> HostArray:
    x, y = as_matrix(x, 1), as_matrix(y, 1)
    check_shape("cos_sim", "Y", y, 1 if len(y) == 1 else len(x), x.shape[1])
    # Paddle bounds each square from below, so the zeros of an empty sequence give 0 and not NaN.
    x_norm, y_norm = (np.sqrt(np.maximum(np.vecdot(it, it), 1e-8)) for it in (x, y))
    return (np.vecdot(x, y) / (x_norm * y_norm))[:, None]


def norm(x: HostArray, *, axis: int, epsilon: float = 1e-10) -> HostArray:
    return x / np.sqrt((x * x).sum(axis, keepdims=True) + epsilon)


def layer_norm(
    x: HostArray,
    gain: HostArray | None,
    bias: HostArray | None,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
) -> HostArray:
    rows = as_matrix(x, begin_norm_axis)
    room.check_broadcast(rows, *(it.ravel() for it in (gain, bias) if it is not None))
    rows = (rows - rows.mean(1, keepdims=True)) / np.sqrt(rows.var(1, keepdims=True) + epsilon)
    rows = rows if gain is None else rows * gain.ravel()
    return (rows if bias is None else rows + bias.ravel()).reshape(x.shape)


def batch_norm(
    x: HostArray,
    gain: HostArray,
    bias: HostArray,
    mean: HostArray,
    variance: HostArray,
    *,
    epsilon: float = 1e-5,
    data_layout: Literal["NCHW", "NHWC"] = "NCHW",
) -> HostArray:
    shape = (-1,) + (1,) * (x.ndim - 2 if data_layout == "NCHW" else 0)
    room.check_broadcast(gain, variance)
    room.check_broadcast(x, *(it.reshape(shape) for it in (gain, bias, mean, variance)))
    factor = gain / np.sqrt(variance + epsilon)
    return (x - mean.reshape(shape)) * factor.reshape(shape) + bias.reshape(shape)


def reduction(function: Callable[..., Any]) -> Callable[..., Value]:
    def call(
        x: Value,
        *,
        dim: Sequence[int] = (0,),
        keep_dim: bool = False,
        reduce_all: bool = False,
        out_dtype: Literal[-1] = -1,
    ) -> Value:
        values = plain(x)
        axes = tuple(range(values.ndim) if reduce_all or not dim else dim)
        out = np.atleast_1d(function(values, axes, keepdims=bool(keep_dim))).astype(values.dtype)
        return out if {0, -values.ndim} & {*axes} else under(x, out)

    return call


def average(x: HostArray, axes: tuple[int, ...], keepdims: bool) -> HostArray:
    """Unlike `np.mean`, it gives the NaN of no rows without a warning."""
    return np.asarray(x.sum(axes, keepdims=keepdims) / math.prod(x.shape[axis] for axis in axes))


def mean(x: HostArray) -> HostArray:
    return np.atleast_1d(x.sum() / x.size)


def arg_extreme(function: Callable[..., Any]) -> Callable[..., HostArray]:
    def call(
        x: HostArray,
        *,
        axis: int,
        keepdims: bool = False,
        flatten: bool = False,
        dtype: Literal[-1, 2, 3] = -1,
    ) -> HostArray:
        found = np.atleast_1d(function(x, None if flatten else axis, keepdims=bool(keepdims)))
        return found.astype(np.int32 if dtype == 2 else np.int64)

    return call


def top_k(x: HostArray, *, k: int = 1) -> tuple[HostArray, HostArray]:
    if not 1 <= k <= x.shape[-1]:
        raise ValueError(f"k is {k}, but X has shape {x.shape}.")
    best = x.argmax(-1, keepdims=True) if k == 1 else np.argsort(-x, stable=True)[..., :k]
    return np.take_along_axis(x, best, -1), best.astype(np.int64)
