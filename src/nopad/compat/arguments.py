"""Conventions that both frameworks have, and nopad's own operators do not."""

from typing import Any

from nopad.tensors.arrays import Array, HostArray, astype, dtype_name, to_host
from nopad.tensors.checks import WORKING_DTYPES, as_array, as_integers, check_shape, first_outside
from nopad.tensors.ragged import Ragged
from nopad.torch_bridge.forms import on_contents


def truncated(op: str, name: str, value: Any) -> Array:
    """Return int64 indices. MXNet usually holds them as floats, which it rounds toward zero."""
    array = as_array(op, name, value)
    if dtype_name(array) not in WORKING_DTYPES:
        return as_integers(op, name, array)
    _check_finite(array, op, name)
    return astype(array, "int64")


@on_contents
def _check_finite(array: Array, op: str, name: str) -> None:
    if not (abs(astype(array, "float64")) < 2.0**63).all():
        raise ValueError(f"{op}: {name} holds NaN, infinity or a number that fits no integer.")


def check_flags(op: str, **flags: Any) -> None:
    """MXNet parsed text such as "False", as found in its symbol files. To Python that is true."""
    for name, flag in flags.items():
        if isinstance(flag, str):
            raise TypeError(f"{op}: {name} must be True or False, but is the text {flag!r}.")


def check_in_use(op: str, name: str, value: object, is_used: bool) -> None:
    """MXNet has a flag beside each optional input."""
    if bool(is_used) != (value is not None):
        raise ValueError(f"{op}: pass both {name} and use_{name}=True, or neither.")


def as_lengths(op: str, name: str, value: Any, count: int, longest: int) -> HostArray:
    """Check `count` lengths, given as a vector or a column."""
    lengths = without_column(to_host(truncated(op, name, value)))
    check_shape(op, name, lengths, count)
    if (bad := first_outside(lengths, 0, longest + 1)) is not None:
        raise ValueError(
            f"{op}: {name}[{bad}] is {lengths[bad]}, but the padded length is {longest}, "
            f"so it must be in [0, {longest}]."
        )
    return lengths


def unpadded(op: str, name: str, padded: Array, lengths: Any) -> Ragged:
    """Cut batch-first `padded` to the `lengths` called `name`; None keeps every step."""
    count, steps = padded.shape[:2]
    if lengths is None:
        rows = padded.reshape(count * steps, *padded.shape[2:])
        return Ragged.from_lengths(rows, [steps] * count)
    return Ragged.from_padded(padded, as_lengths(op, name, lengths, count, steps))


def without_column(array: Any) -> Any:
    """Turn `(rows, 1)`, as Paddle shapes its labels, lengths and masks, into `(rows,)`."""
    return array[:, 0] if array.ndim == 2 and array.shape[1] == 1 else array
