"""Operators that make, cut, join or reshape arrays. Parameters are named as Paddle's attributes."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from nopad.compat.paddle.inference import room
from nopad.compat.paddle.inference.arithmetic import DType, as_matrix
from nopad.compat.paddle.inference.rules import Value, plain, under
from nopad.io.paddle.fluid import DTYPES
from nopad.io.source import MAX_RANK
from nopad.tensors.arrays import HostArray
from nopad.tensors.checks import first_outside
from nopad.tensors.ragged import Ragged

_MOST_PARTS = 2**14


def fill_constant(
    vector: HostArray | None = None,
    sizes: Sequence[HostArray] = (),
    *,
    shape: Sequence[int] = (),
    dtype: DType = 5,
    value: float = 0.0,
    str_value: str = "",
) -> HostArray:
    # The text is exact where the float32 is not.
    number = int(str_value) if str_value.lstrip("-").isdigit() else float(str_value or value)
    return np.broadcast_to(np.array(number).astype(DTYPES[dtype]), _shape(vector, sizes, shape))


def fill_like_batch(
    x: Value,
    *,
    shape: Sequence[int],
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    dtype: DType = 5,
    value: float = 0.0,
    str_value: str = "",
) -> HostArray:
    sizes = [*shape]
    sizes[output_dim_idx] = plain(x).shape[input_dim_idx]
    if isinstance(x, Ragged) and input_dim_idx == 0:
        sizes[output_dim_idx] = len(x.offsets) - 1
    return fill_constant(shape=sizes, dtype=dtype, value=value, str_value=str_value)


def fill_like(x: HostArray, *, value: float = 0.0, dtype: Literal[-1, DType] = -1) -> HostArray:
    return np.full(x.shape, value, x.dtype if dtype == -1 else DTYPES[dtype])


def assign_value(
    *,
    shape: Sequence[int],
    dtype: DType,
    fp32_values: Sequence[float] = (),
    int32_values: Sequence[int] = (),
    int64_values: Sequence[int] = (),
    bool_values: Sequence[int] = (),
) -> HostArray:
    values = fp32_values or int32_values or int64_values or bool_values
    return np.array(values, DTYPES[dtype]).reshape(shape)


def shape_of(x: HostArray) -> HostArray:
    return np.array(x.shape, np.int32)


def reshape(
    x: Value, vector: HostArray | None, given: list[HostArray], *, shape: Sequence[int] = ()
) -> Value:
    """A size of 0 is that of `x` on the same axis."""
    values = plain(x)
    sizes = [size or values.shape[k] for k, size in enumerate(_shape(vector, given, shape))]
    if not len(values) and sizes[:1] == [0]:  # where NumPy cannot work out a size of -1
        sizes[1:] = np.empty(values.shape[1:], bool).reshape(sizes[1:]).shape
    return values.reshape(sizes) if given else under(x, values.reshape(sizes))


def flatten(x: HostArray, *, axis: int = 1) -> HostArray:
    return as_matrix(x, axis)


def squeeze(x: HostArray, *, axes: Sequence[int] = ()) -> HostArray:
    return x.squeeze(tuple(axis for axis in axes if x.shape[axis] == 1) if axes else None)


def unsqueeze(x: HostArray, *, axes: Sequence[int]) -> HostArray:
    for axis in axes:
        x = np.expand_dims(x, axis)
    return x


def transpose(x: HostArray, *, axis: Sequence[int]) -> HostArray:
    return x.transpose(axis)


def expand(x: HostArray, *, expand_times: Sequence[int]) -> HostArray:
    room.check(*x.shape, *expand_times)
    return np.tile(x, expand_times)


def stack(parts: list[HostArray], *, axis: int = 0) -> HostArray:
    room.check(len(parts), *parts[0].shape)
    return np.stack(parts, axis)


def concat(parts: list[Value], *, axis: int = 0) -> Value:
    room.check(sum(plain(part).size for part in parts))
    joined = np.concatenate([plain(part) for part in parts], axis)
    if axis % joined.ndim:
        return under(parts[0], joined)
    batches = [part for part in parts if isinstance(part, Ragged)]
    if len(batches) < len(parts):
        return joined
    levels = zip(*[batch.lod for batch in batches], strict=True)
    lengths = [np.concatenate([[0], *map(np.diff, level)]) for level in levels]
    return Ragged(joined, *[level.cumsum() for level in lengths])


def split(x: Value, *, axis: int = 0, num: int = 0, sections: Sequence[int] = ()) -> list[Value]:
    values = plain(x)
    rest = values.shape[axis] - sum(size for size in sections if size != -1)
    ends = np.cumsum([rest if size == -1 else size for size in sections], dtype=np.int64)
    if num < 1 and (not sections or ends[-1] != values.shape[axis]):
        raise ValueError(f"sections {sections} do not make up axis {axis} of {values.shape}.")
    if num > _MOST_PARTS:
        raise ValueError(f"num is {num}, but the limit is {_MOST_PARTS}.")
    parts = np.split(values, num if num > 0 else ends[:-1], axis)
    return [under(x, part) if axis % values.ndim else part for part in parts]


def slice_axes(
    x: Value,
    *,
    axes: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    decrease_axis: Sequence[int] = (),
) -> Value:
    values = plain(x)
    index = [slice(None)] * values.ndim
    for axis, start, end in zip(axes, starts, ends, strict=True):
        # The index -1 is saved as the range from -1 to 0.
        index[axis] = slice(
            start, None if (start, end) == (-1, 0) and axis in decrease_axis else end
        )
    out = np.atleast_1d(values[tuple(index)].squeeze(tuple(decrease_axis)))
    return out if {0, -values.ndim} & {*axes} else under(x, out)


def gather(x: HostArray, index: HostArray) -> HostArray:
    _check_range("Index", index, len(x))
    room.check(index.size, *x.shape[1:])
    return x[index.ravel()]


def one_hot_v2(
    x: HostArray, *, depth: int, dtype: DType = 5, allow_out_of_range: bool = False
) -> HostArray:
    if not allow_out_of_range:
        _check_range("X", x, depth)
    room.check(*x.shape, depth)
    return (x[..., None] == np.arange(depth)).astype(DTYPES[dtype])


def one_hot(
    x: HostArray, *, depth: int, dtype: DType = 5, allow_out_of_range: bool = False
) -> HostArray:
    return one_hot_v2(
        x.squeeze(-1), depth=depth, dtype=dtype, allow_out_of_range=allow_out_of_range
    )


def _shape(vector: HostArray | None, sizes: Sequence[HostArray], fixed: Sequence[int]) -> list[int]:
    """A shape may be computed, as one vector or size by size, in place of the attribute."""
    if sizes:
        return [plain(size).item() for size in sizes]
    if vector is not None and plain(vector).size > MAX_RANK:
        raise ValueError(f"a shape has {plain(vector).size} axes, but the limit is {MAX_RANK}.")
    return [*fixed] if vector is None else plain(vector).tolist()


def _check_range(name: str, indices: HostArray, size: int) -> None:
    if (bad := first_outside(indices, 0, size)) is not None:
        raise IndexError(f"{name} holds {indices.flat[bad]}, but must be in [0, {size}).")
