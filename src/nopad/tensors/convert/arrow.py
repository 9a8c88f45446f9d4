"""Between `Ragged` and Arrow's list arrays, which have the same layout: values and offsets."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nopad.extras import require
from nopad.tensors import offsets as plans
from nopad.tensors.arrays import Array, HostArray, dtype_name, lasting_view

_FROM, _TO = "Ragged.from_arrow", "Ragged.to_arrow"


def from_arrow(array: Any) -> tuple[HostArray, list[HostArray]]:
    require("pyarrow", extra="arrow", purpose=_FROM)
    import pyarrow as pa

    if hasattr(array, "__arrow_c_array__"):
        chunks = [array if isinstance(array, pa.Array) else pa.array(array)]
    elif hasattr(array, "__arrow_c_stream__"):
        column = pa.chunked_array(array)
        chunks = [chunk for chunk in column.chunks if len(chunk)] or [pa.nulls(0, column.type)]
    else:
        raise TypeError(
            f"{_FROM}: array must be an Arrow list array, not {type(array).__name__}. "
            "For Python lists, use Ragged.from_list."
        )
    starts = np.cumsum([0, *map(len, chunks[:-1])]).tolist()
    values, lengths = zip(*map(_read_chunk, chunks, starts), strict=True)
    # Joined here and not by Arrow, whose 32-bit offsets may not reach the total.
    lod = [plans.from_lengths(np.concatenate(level)) for level in zip(*lengths, strict=True)]
    return values[0] if len(values) == 1 else np.concatenate(values), lod


def to_arrow(rows: Array, lod: Sequence[Array]) -> Any:
    require("pyarrow", extra="arrow", purpose=_TO)
    import pyarrow as pa

    if (dtype := dtype_name(rows)).startswith(("bfloat", "complex")):
        raise TypeError(f"{_TO}: values are {dtype}, which Arrow lacks. Convert them first.")
    values = lasting_view(rows)
    array = pa.array(values.reshape(-1).astype(values.dtype.newbyteorder("="), copy=False))
    for axis in reversed(range(1, values.ndim)):
        # Not `FixedSizeListArray.from_arrays`, which divides by the width, and that may be 0.
        row, count = pa.list_(array.type, values.shape[axis]), int(np.prod(values.shape[:axis]))
        array = pa.Array.from_buffers(row, count, [None], children=[array])
    for offsets in reversed(lod):
        array = pa.LargeListArray.from_arrays(lasting_view(offsets), array)
    return array


def _read_chunk(array: Any, start: int) -> tuple[HostArray, list[HostArray]]:
    """Return the values and each level's lengths. `start` is the chunk's place, for errors."""
    import pyarrow as pa

    whole_type = array.type
    lengths: list[HostArray] = []
    widths: list[int] = []  # of the fixed-size lists met since the last variable one
    while True:
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        if array.null_count:
            raise _null_error(array, lengths, start)
        if not hasattr(array, "value_lengths") or pa.types.is_map(array.type):
            break
        # The outermost level is always one of sequences, even if they have a fixed size.
        is_row_axis = lengths and pa.types.is_fixed_size_list(array.type)
        widths = [*widths, array.type.list_size] if is_row_axis else []
        lengths.append(array.value_lengths().to_numpy().astype(np.int64, copy=False))
        array = array.flatten()  # unlike `values`, this heeds a slice
    is_numeric = [pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_null]
    if not lengths or not any(test(array.type) for test in is_numeric):
        raise TypeError(
            f"{_FROM}: array must hold lists of numbers, but has type {whole_type}. "
            "Pass one such column."
        )
    # Lists that are all empty have no element type; this is the choice that `from_list` makes.
    flat = array.cast(pa.float32()) if pa.types.is_null(array.type) else array
    levels = lengths[: len(lengths) - len(widths)]
    return flat.to_numpy(zero_copy_only=False).reshape(int(levels[-1].sum()), *widths), levels


def _null_error(array: Any, lengths: list[HostArray], start: int) -> ValueError:
    at, path = array.is_null().index(True).as_py(), ""
    for offsets in map(plans.from_lengths, reversed(lengths)):
        parent = plans.sequence_of(offsets, at)
        at, path = parent, f"[{at - offsets[parent]}]{path}"
    return ValueError(
        f"{_FROM}: sequence {start + at} has a null at array[{start + at}]{path}, and a Ragged "
        "cannot hold one. Drop or fill the nulls first."
    )
