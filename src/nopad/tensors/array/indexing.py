"""Indexing within sequences. It is spelled alike in NumPy and torch, so that it can be traced."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nopad.tensors.array.operands import check_same_offsets, is_dense, require
from nopad.tensors.arrays import astype, dtype_name, is_torch, like, namespace
from nopad.tensors.checks import as_int
from nopad.torch_bridge.forms import NO_SUCH_ROW, as_size
from nopad.torch_bridge.modes import is_exporting

_OP = "Ragged"


def sequence_ids(offsets: Any, rows: int | None = None) -> Any:
    """The sequence of each row. Given `rows`, traced code knows the size of the result."""
    lengths = offsets[1:] - offsets[:-1]
    if is_torch(offsets) and is_exporting():  # the exporters get `repeat_interleave` wrong
        import nopad  # the operators are built on `Ragged`, so they are found when called

        blank = offsets.new_zeros(as_size(offsets[-1]) if rows is None else rows)
        ids = namespace(offsets).arange(lengths.shape[0], device="cpu")
        return nopad.sequence_expand(ids, nopad.Ragged(blank, offsets))
    if is_torch(offsets):
        return namespace(offsets).repeat_interleave(lengths, output_size=rows)
    return np.arange(len(lengths)).repeat(lengths)


def positions(offsets: Any, ids: Any) -> Any:
    """The step of each row, given its sequence."""
    return namespace(ids).arange(ids.shape[0], device="cpu") - offsets[ids]


def keep_rows(x: Any, mask: Any) -> tuple[Any, list[Any]]:
    """The values and levels of `x[mask]`."""
    if dtype_name(mask.values) != "bool" or mask.values.ndim != 1:
        raise IndexError(
            f"{_OP}: a Ragged index must hold one boolean per row, but is "
            f"{dtype_name(mask.values)} with shape {mask.shape}. Reduce a mask with .any(-1)."
        )
    check_same_offsets(_OP, x, mask)
    kept = astype(like(mask.values, x.offsets), "int64")
    return x.values[like(mask.values, x.values)], [*x.lod[:-1], _running_sum(kept)[x.offsets]]


def by_axis(x: Any, key: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
    """Split an index into a part for the batch and each level, and the parts for the features."""
    parts = [part for part in key if part is not Ellipsis]
    missing = x.ndim - len([part for part in parts if part is not None])
    if missing < 0 or len(key) > len(parts) + 1:
        raise IndexError(f"{_OP}: the index has too many parts for shape {x.shape}.")
    at = next((i for i, part in enumerate(key) if part is Ellipsis), len(key))
    parts = [*parts[:at], *[slice(None)] * missing, *parts[at:]]
    outer, features = parts[: len(x.lod) + 1], parts[len(x.lod) + 1 :]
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


def within(x: Any, levels: Sequence[Any], features: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The values and levels of `x[:, *levels, *features]`."""
    values, lod, items = x.values[(slice(None), *features)], [], None
    for offsets, part in zip(x.lod, levels, strict=True):
        if items is None and is_whole(part):
            lod.append(offsets)
            continue
        starts, lengths = offsets[:-1], offsets[1:] - offsets[:-1]
        if items is not None:
            starts, lengths = starts[items], lengths[items]
        if isinstance(part, slice):
            first, counts, step = _clipped(part, lengths)
            lod.append(_running_sum(counts))
            ids = sequence_ids(lod[-1])
            items = (starts + first)[ids] + step * positions(lod[-1], ids)
        else:
            at = as_int(_OP, "the index", part)
            message = f"{_OP}: a sequence is too short for the index. Slice it, or pool it."
            require(fits := lengths > (at if at >= 0 else -at - 1), IndexError, message)
            items = starts + at if at >= 0 else starts + lengths + at
            if is_exporting():
                items = namespace(items).where(fits, items, NO_SUCH_ROW)
    return values if items is None else values[like(items, values)], lod


def is_whole(part: Any) -> bool:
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


def _running_sum(counts: Any) -> Any:
    xp = namespace(counts)
    return xp.concatenate([xp.zeros(1, dtype=xp.int64, device="cpu"), counts.cumsum(0)])


def _is_basic(part: Any) -> bool:
    return isinstance(part, (slice, int, np.integer)) and not isinstance(part, bool)


def _is_vector(part: Any) -> bool:
    if isinstance(part, list):
        return all(isinstance(item, (int, np.integer)) for item in part)
    return is_dense(part) and part.ndim == 1
