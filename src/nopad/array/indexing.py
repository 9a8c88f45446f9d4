"""Reading and writing by an index. It is spelled alike in NumPy and torch, so it can be traced."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nopad.array.items import picked
from nopad.array.operands import beside_tensors, is_dense, is_number, rows_of, values_of
from nopad.array.rows import count_to, places, running_sum
from nopad.array.rules import Function
from nopad.tensors.alignment import aligned
from nopad.tensors.arrays import astype, dtype_name, is_torch, like
from nopad.tensors.checks import as_array, as_int, as_integers
from nopad.tensors.ragged import Ragged, count_levels, trusted, with_rows
from nopad.torch_bridge.forms import provided

_OP = "Ragged"
_TOO_SHORT = f"{_OP}: a sequence is too short for the index. A slice takes the steps that exist."


def get(x: Ragged, key: Any) -> Any:
    if isinstance(key, Ragged):
        return _rows_where(x, key)
    if key is not Ellipsis and not isinstance(key, tuple):
        return picked(x, key)
    (batch, *levels), features = _by_axis(x, key)
    x = x if _is_whole(batch) else picked(x, batch)
    x = with_rows(x, x.values[(slice(None), *features)])
    return x if all(_is_whole(part) for part in levels) else _within(x, levels)


def assign(x: Ragged, key: Any, value: Any) -> None:
    """Write to the values what `value` holds for `x[key]`."""
    if beside_tensors(x, [value]) is not x:
        raise TypeError(f"{_OP}: NumPy values cannot take a tensor. Convert them with r.to('cpu').")
    values = x.values
    if isinstance(key, Ragged) and not isinstance(value, Ragged):
        # As in the padded batch, an array holds one item for all that a mask picks, or for each.
        value = _as_source(value, values)
        if is_number(value) or value.ndim <= values.ndim - key.values.ndim + 1:
            values[like(_as_mask(x, key), values)] = value
            return
    if isinstance(key, Ragged) and key.values.ndim > 1:
        raise ValueError(
            f"{_OP}: a mask of shape {key.shape} picks elements, which are not cut into rows. "
            "Choose between two arrays with torch.where(mask, value, r), or NumPy's."
        )
    features: list[Any] = []
    if key is Ellipsis or isinstance(key, tuple):
        outer, features = _by_axis(x, key)
        key = tuple(outer)
        if not all(part is None or _is_basic(part) for part in features):
            raise TypeError(f"{_OP}: in an assignment, features take integers, slices and None.")
    # A view of those features, and the numbers of the rows, cut as the selection is.
    view = values[(slice(None), *features)]
    chosen = get(with_rows(x, count_to(values.shape[0], values)), key)
    rows = like(values_of(chosen), values)
    if isinstance(chosen, Ragged):
        value = rows_of(_OP, with_rows(chosen, view[rows]), value)
    elif isinstance(value, Ragged):
        raise TypeError(f"{_OP}: the index picks a dense array, which cannot take a Ragged.")
    view[rows] = _as_source(value, values)


def _as_source(value: Any, values: Any) -> Any:
    if is_number(value):
        return value
    source = astype(like(as_array(_OP, "the value", value), values), dtype_name(values))
    return source.clone() if is_torch(source) else source  # torch refuses a view, as in r[0] = r[1]


def look_up(op: str, _: Function, table: Any, key: Any, /, *value: Any) -> Any:
    """`tensor[ids]`, and `tensor[ids] = value`."""
    ids, *features = key if isinstance(key, tuple) else (key,)
    is_plain = all(part is None or part is Ellipsis or isinstance(part, slice) for part in features)
    if not isinstance(ids, Ragged) or not is_plain or dtype_name(ids.values) == "bool":
        raise TypeError(
            f"{op}: a tensor takes a Ragged only as integers that index its first axis, with "
            "nothing but slices after them."
        )
    ids = beside_tensors(ids, [table])
    key = (as_integers(op, "the index", ids.values), *features)
    if not value:
        return with_rows(ids, table[key])
    rows = value[0] if is_number(value[0]) else rows_of(op, with_rows(ids, table[key]), value[0])
    table[key] = rows
    return None


def _as_mask(x: Ragged, mask: Ragged) -> Any:
    if dtype_name(mask.values) != "bool":
        raise IndexError(
            f"{_OP}: a Ragged index must hold booleans, but is {dtype_name(mask.values)}. "
            "If it is a mask, pass mask != 0."
        )
    return aligned(_OP, x, mask).values


def _rows_where(x: Ragged, mask: Ragged) -> Ragged:
    keeps = _as_mask(x, mask)
    if keeps.ndim != 1:
        axes = tuple(range(count_levels(mask) + 1, mask.ndim))
        raise IndexError(
            f"{_OP}: a mask must hold one boolean per row, but has shape {mask.shape}. "
            f"Reduce it, as in mask.any({axes})."
        )
    offsets = running_sum(astype(like(keeps, x.offsets), "int64"))[x.offsets]
    return trusted(x.values[like(keeps, x.values)], [*x.lod[:-1], offsets])


def _by_axis(x: Ragged, key: Any) -> tuple[list[Any], list[Any]]:
    """Split an index into a part for the batch and each level, and the parts for the features."""
    key = (key,) if key is Ellipsis else key
    parts = [part for part in key if part is not Ellipsis]
    missing = x.ndim - len([part for part in parts if part is not None])
    if missing < 0 or len(key) > len(parts) + 1:
        raise IndexError(f"{_OP}: the index has too many parts for shape {x.shape}.")
    at = next((i for i, part in enumerate(key) if part is Ellipsis), len(key))
    parts = [*parts[:at], *[slice(None)] * missing, *parts[at:]]
    outer, features = parts[: count_levels(x) + 1], parts[count_levels(x) + 1 :]
    if not all(isinstance(part, slice) for part in outer[:-1]) or not _is_basic(outer[-1]):
        raise TypeError(
            f"{_OP}: only the outermost level can be indexed freely, as r[i][j]. In a tuple, the "
            "batch and the levels take slices, and the innermost also an integer."
        )
    # Beside another array or an integer, an array would move its axis to the front.
    picks = [part for part in parts if part is not None and not isinstance(part, slice)]
    if not all(_is_basic(part) for part in picks) and (len(picks) > 1 or not _is_vector(picks[0])):
        raise TypeError(f"{_OP}: features take integers, slices and None, or else one vector.")
    return outer, features


def _within(x: Ragged, levels: Sequence[Any]) -> Any:
    """`x[:, *levels]`, where some part is not the whole."""
    lod, items = [], None
    for offsets, part in zip(x.lod, levels, strict=True):
        if items is None and _is_whole(part):
            lod.append(offsets)
            continue
        starts, lengths = offsets[:-1], offsets[1:] - offsets[:-1]
        if items is not None:
            starts, lengths = starts[items], lengths[items]
        if isinstance(part, slice):
            first, counts, step = _clipped(part, lengths)
            lod.append(running_sum(counts))
            ids, steps = places(lod[-1])
            items = (starts + first)[ids] + step * steps
        else:
            at = as_int(_OP, "the index", part)
            items = starts + at if at >= 0 else starts + lengths + at
            items = provided(lengths > (at if at >= 0 else -at - 1), items, IndexError, _TOO_SHORT)
    values = x.values[like(items, x.values)]
    return trusted(values, lod) if lod else values


def _is_whole(part: Any) -> bool:
    return (
        isinstance(part, slice) and part.start is None and part.stop is None and part.step is None
    )


def _clipped(part: slice, lengths: Any) -> tuple[Any, Any, int]:
    """`slice.indices` for many lengths: the first steps, how many follow, and the stride."""
    step = 1 if part.step is None else as_int(_OP, "a slice's step", part.step)
    if step == 0:
        raise ValueError(f"{_OP}: a slice's step must not be 0.")
    low, high = (0 * lengths, lengths) if step > 0 else (0 * lengths - 1, lengths - 1)

    def bound(given: Any, default: Any) -> Any:
        if given is None:
            return default
        at = as_int(_OP, "a slice's bound", given)
        return (lengths + at if at < 0 else 0 * lengths + at).clip(low, high)

    first = bound(part.start, low if step > 0 else high)
    last = bound(part.stop, high if step > 0 else low)
    span = (last - first if step > 0 else first - last).clip(0)  # ONNX's division truncates
    return first, (span + (abs(step) - 1)) // abs(step), step


def _is_basic(part: Any) -> bool:
    return isinstance(part, (slice, int, np.integer)) and not isinstance(part, bool)


def _is_vector(part: Any) -> bool:
    if isinstance(part, list):
        return all(isinstance(item, (int, np.integer)) for item in part)
    return is_dense(part) and part.ndim == 1
