"""Join samples into a batch. A field's type follows from its type in a sample, never its sizes."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from itertools import chain
from numbers import Number
from typing import Any

import numpy as np

from nopad.tensors import offsets as plans
from nopad.tensors.arrays import Array, is_torch, to_torch
from nopad.tensors.ragged import Ragged, trusted


def collate(samples: Iterable[Any], *, stack: Collection[Hashable] = ()) -> Any:
    """A `collate_fn` for `DataLoader` that makes a torch `Ragged` of each sequence field.

    Dicts and tuples are collated field by field. Arrays, tensors and lists are sequences, and a
    list of sequences or a `Ragged` gives further levels. Scalars become one tensor, and anything
    else, such as text, stays a list.

    Args:
        samples: What the data set returned, one item per sample.
        stack: The fields of fixed size, to be stacked into a dense tensor: dict keys, names in a
            named tuple, or positions in a plain one, at any depth. Bind it with
            `functools.partial`.

    Example:
        >>> collate([([4, 5], 1), ([6], 0)])
        (Ragged(int64[3], torch, cpu, lengths=[2, 1]), tensor([1, 0]))
    """
    samples = list(samples)
    if not samples:
        raise ValueError("collate: samples is empty, so the fields of the batch are unknown.")
    if isinstance(stack, str):
        raise TypeError(f"collate: stack must be a list of fields, such as [{stack!r}].")
    fields = _fields(samples[0])
    if unknown := [key for key in stack if key not in fields]:
        raise ValueError(f"collate: stack names {unknown}, but a sample has the fields {fields}.")
    return _collate("sample", samples, stack)


def _collate(field: str, items: list[Any], stack: Collection[Hashable]) -> Any:
    first = items[0]
    if (keys := _keys(first)) is None:
        return _join(field, items)
    for i, item in enumerate(items):
        if (found := _keys(item)) is None or set(found) != set(keys):
            raise ValueError(
                f"collate: {field} has the fields {keys} in sample 0, but {found} in sample {i}. "
                "A tuple is read as fields; make a sequence a list or an array."
            )
    batch = {}
    for position, key in enumerate(keys):
        column = [item[key if isinstance(item, Mapping) else position] for item in items]
        name = f"{field}[{key!r}]"
        batch[key] = _stack(name, column) if key in stack else _collate(name, column, stack)
    if isinstance(first, Mapping):
        return batch
    return first._make(batch.values()) if hasattr(first, "_fields") else tuple(batch.values())


def _keys(item: Any) -> list[Any] | None:
    if isinstance(item, tuple):
        return list(getattr(item, "_fields", range(len(item))))
    return list(item) if isinstance(item, Mapping) else None


def _fields(item: Any) -> list[Any]:
    """The keys at every depth."""
    keys = _keys(item) or []
    children = item.values() if isinstance(item, Mapping) else item if keys else ()
    return keys + [key for child in children for key in _fields(child)]


def _join(field: str, items: list[Any]) -> Any:
    lod, inner = [], items
    while inner and all(isinstance(item, list) for item in inner):
        lod.append(plans.from_lengths(np.array([len(item) for item in inner], np.int64)))
        inner = list(chain.from_iterable(inner))
    # Tokens are many and their types few, so each type is judged once.
    if all(issubclass(kind, Number | np.bool_) for kind in set(map(type, inner))):
        values = _from_numbers(field, inner)
    elif not any(map(_is_numeric, inner)):
        return items
    elif all(getattr(item, "ndim", None) == 0 for item in inner):
        values = _stack(field, inner)
    else:
        try:
            joined = Ragged.from_list(inner)
        except (TypeError, ValueError) as error:
            raise type(error)(f"collate: {field} does not form a batch. {error}") from None
        values, lod = to_torch(joined.values), [*lod, *joined.lod]
    return trusted(values, lod) if lod else values


def _is_numeric(item: Any) -> bool:
    if isinstance(item, list):
        return any(map(_is_numeric, item))
    if isinstance(item, np.ndarray):
        return item.dtype.kind in "biufc"
    return isinstance(item, Number | Ragged) or is_torch(item)


def _from_numbers(field: str, numbers: list[Any]) -> Array:
    import torch

    if not numbers:  # lists that are all empty have no dtype, and most often stand for token ids
        return torch.empty(0, dtype=torch.int64)
    array = np.array(numbers)  # several times faster than torch.tensor
    # Given an int beyond int64, NumPy picks another dtype, and may round all the others.
    if array.dtype == object or (
        array.dtype != np.int64 and all(type(number) is int for number in numbers)
    ):
        raise ValueError(
            f"collate: {field} holds numbers that fit neither int64 nor a float, such as "
            f"{max(numbers, key=abs)!r}. Pass NumPy values of the dtype that you want."
        )
    values = torch.from_numpy(array)
    is_python_float = values.dtype == torch.float64 and not isinstance(numbers[0], np.generic)
    return values.to(torch.get_default_dtype()) if is_python_float else values


def _stack(field: str, items: list[Any]) -> Array:
    import torch

    for i, item in enumerate(items):
        if not isinstance(item, list | tuple) and not _is_numeric(item):
            raise TypeError(
                f"collate: {field} is {type(item).__name__} in sample {i}, but only numbers can "
                "be stacked. Leave it out of stack."
            )
    tensors = [to_torch(x) if isinstance(x, np.ndarray) else torch.as_tensor(x) for x in items]
    for i, tensor in enumerate(tensors):
        if tensor.shape != tensors[0].shape:
            are_sequences = all(it.ndim and it.shape[1:] == tensor.shape[1:] for it in tensors)
            remedy = "Leave it out of stack." if are_sequences else "Give all samples one shape."
            raise ValueError(
                f"collate: {field} has shape {tuple(tensors[0].shape)} in sample 0, but "
                f"{tuple(tensor.shape)} in sample {i}. {remedy}"
            )
    return torch.stack(tensors)
