"""MXNet's operators on padded sequences. `axis` is time, and the batch is axis 1 - `axis`."""

from typing import Any

import numpy as np

import nopad
from nopad.compat.arguments import as_lengths, check_flags, check_in_use
from nopad.tensors.arrays import Array, HostArray, full, like, namespace
from nopad.tensors.checks import as_array, as_int, check_shape


def SequenceMask(
    data: Array,
    sequence_length: Any = None,
    use_sequence_length: bool = False,
    value: float = 0.0,
    axis: int = 0,
    *,
    name: str | None = None,
) -> Array:
    """Put `value` in every step past a sequence's length."""
    data, lengths = _time_first("SequenceMask", data, sequence_length, use_sequence_length, axis)
    valid = np.arange(len(data))[:, None] < lengths
    valid = like(valid.reshape(valid.shape + (1,) * (data.ndim - 2)), data)
    return namespace(data).where(valid, data, full((), value, data)).swapaxes(0, axis)


def SequenceLast(
    data: Array,
    sequence_length: Any = None,
    use_sequence_length: bool = False,
    axis: int = 0,
    *,
    name: str | None = None,
) -> Array:
    """The last step of each sequence."""
    op = "SequenceLast"
    data, lengths = _time_first(op, data, sequence_length, use_sequence_length, axis)
    if not lengths.all():
        raise ValueError(f"{op}: sequence {lengths.argmin()} is empty, so it has no last step.")
    return _pick_steps(data, lengths - 1)


def SequenceReverse(
    data: Array,
    sequence_length: Any = None,
    use_sequence_length: bool = False,
    axis: int = 0,
    *,
    name: str | None = None,
) -> Array:
    """Reverse each sequence, and leave the steps past its length where they are."""
    data, lengths = _time_first("SequenceReverse", data, sequence_length, use_sequence_length, axis)
    steps = np.arange(len(data))[:, None]
    mirrored = np.where(steps < lengths, lengths - 1 - steps, steps)
    return _pick_steps(data, mirrored).swapaxes(0, axis)


def _time_first(op: str, data: Any, lengths: Any, used: bool, axis: int) -> tuple[Any, HostArray]:
    check_flags(op, use_sequence_length=used)
    check_in_use(op, "sequence_length", lengths, used)
    if as_int(op, "axis", axis) not in (0, 1):
        raise ValueError(f"{op}: axis must be 0 or 1, but is {axis}.")
    data = as_array(op, "data", data)
    axes = ("batch", "steps") if axis else ("steps", "batch")
    check_shape(op, "data", data, *axes, *data.shape[2:])
    data = data.swapaxes(0, axis)
    steps, count = data.shape[:2]
    if lengths is None:
        return data, np.full(count, steps)
    return data, as_lengths(op, "sequence_length", lengths, count, steps)


def _pick_steps(data: Array, steps: HostArray) -> Any:
    """The last axis of `steps` runs over the batch."""
    length, count = data.shape[:2]
    rows = data.reshape(length * count, *data.shape[2:])
    return nopad.take(rows, steps * count + np.arange(count))
