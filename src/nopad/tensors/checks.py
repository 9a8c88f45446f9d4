"""Argument checks. Every error names the operator, the argument, what arrived and the remedy.

Checks of shape and dtype can be traced. Those that read contents take host arrays, and run inside
the registered operator.
"""

import operator
import sys
from collections.abc import Collection
from typing import Any

import numpy as np

from nopad.tensors.arrays import Array, HostArray, astype, dtype_name, is_torch, like

WORKING_DTYPES = {
    "float16": "float32",
    "bfloat16": "float32",
    "float32": "float32",
    "float64": "float64",
}
_DEVICES = ("cpu", "cuda", "meta")
_NUMERIC_KINDS = "biufc"
_NUMPY_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))


def as_array(op: str, name: str, value: Any) -> Array:
    """Return a dense tensor as it is, and anything else as a numeric NumPy array."""
    if type(value) is np.ndarray and value.dtype.kind in _NUMERIC_KINDS:
        return value
    if is_torch(value):
        if value.layout != sys.modules["torch"].strided or value.is_nested:
            raise TypeError(
                f"{op}: {name} must be a dense tensor, but has layout {value.layout}. "
                "Convert it first."
            )
        return value
    if type(value) is not np.ndarray:
        value = _convert(op, name, value)
    if value.dtype.kind not in _NUMERIC_KINDS and value.dtype.name != "bfloat16":
        raise TypeError(f"{op}: {name} must hold numbers, but has dtype {value.dtype}.")
    return value


def _convert(op: str, name: str, value: Any) -> HostArray:
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise TypeError(f"{op}: {name} is a masked array, whose mask would be lost. Fill it first.")
    if hasattr(value, "lod"):
        raise TypeError(f"{op}: {name} must be a plain array, not a Ragged. Pass its .values.")
    try:
        array = np.asarray(value)
    except (ValueError, RuntimeError) as error:
        raise ValueError(
            f"{op}: {name} does not form an array ({error}). "
            "For sequences of different lengths, use Ragged.from_list."
        ) from None
    if array.dtype == object:
        raise TypeError(f"{op}: {name} must be an array of numbers, not {type(value).__name__}.")
    return array


def as_integers(op: str, name: str, value: Any) -> Array:
    """Return `value` as int64, keeping its kind and device."""
    array = as_array(op, name, value)
    dtype = dtype_name(array)
    if dtype == "int64" and (type(array) is not np.ndarray or array.dtype.isnative):
        return array
    # An empty list has no dtype of its own, and NumPy calls it float64.
    if not dtype.startswith(("int", "uint")) and 0 not in array.shape:
        raise TypeError(f"{op}: {name} must hold integers, but has dtype {dtype}. Convert it.")
    integers = astype(array, "int64")
    if dtype == "uint64" and (integers < 0).any():
        raise ValueError(f"{op}: {name} holds a value above 2**63 - 1, which fits no index.")
    return integers


def as_floats(op: str, **operands: Any) -> list[Array]:
    """Bring the operands to one kind, one device and the working dtype of the first.

    The working dtype is float64 for float64, and float32 for the rest. Operands after the first
    may be None, which is kept. If any is a tensor, all become tensors.
    """
    given = list(operands.values())
    if _are_alike(given):
        return given
    lead_name = next(iter(operands))
    arrays = {
        name: as_array(op, name, value)
        for name, value in operands.items()
        if value is not None or name == lead_name
    }
    for name, array in arrays.items():
        dtype = dtype_name(array)
        sets_dtype = name == lead_name and hasattr(operands[name], "dtype")
        if dtype not in WORKING_DTYPES and (sets_dtype or not dtype.startswith(("int", "uint"))):
            raise TypeError(
                f"{op}: {name} must be float16, bfloat16, float32 or float64, but is {dtype}. "
                "Convert it."
            )
    working = WORKING_DTYPES.get(dtype_name(arrays[lead_name]), "float64")
    arrays = on_one_device(op, **{name: astype(a, working) for name, a in arrays.items()})
    return [arrays.get(name) for name in operands]


def _are_alike(operands: list[Any]) -> bool:
    """Whether `as_floats` has nothing to do, as is usual. Its full checks outlast a small batch."""
    lead, *others = [operands[0]] + [value for value in operands[1:] if value is not None]
    if type(lead) is np.ndarray:
        alike = [type(value) is np.ndarray and value.dtype == lead.dtype for value in others]
        return lead.dtype in _NUMPY_FLOATS and all(alike)
    if not is_torch(lead):
        return False
    torch, dtype, device = sys.modules["torch"], lead.dtype, lead.device
    alike = [
        isinstance(value, torch.Tensor)
        and value.dtype == dtype
        and value.device == device
        and value.layout == torch.strided
        and not value.is_nested
        for value in (lead, *others)
    ]
    return dtype in (torch.float32, torch.float64) and (lead.is_cpu or lead.is_cuda) and all(alike)


def on_one_device(op: str, **arrays: Array) -> dict[str, Array]:
    """Check that the tensors share a device with a back end, and move the NumPy arrays to it."""
    tensors = [(name, array) for name, array in arrays.items() if is_torch(array)]
    if not tensors:
        return arrays
    lead_name, lead = tensors[0]
    if lead.device.type not in _DEVICES:
        raise ValueError(
            f"{op}: {lead_name} is on device {lead.device}, for which there is no back end. "
            "Move it with .to('cpu') or .to('cuda')."
        )
    for name, tensor in tensors[1:]:
        if tensor.device != lead.device:
            raise ValueError(
                f"{op}: {lead_name} is on {lead.device}, but {name} is on {tensor.device}. "
                "Move them to one device."
            )
    return {name: array if is_torch(array) else like(array, lead) for name, array in arrays.items()}


def in_dtype_of(result: Array, lead: Array) -> Array:
    """Round a result back to the half precision of the operand `lead`, if it had that.

    Under autocast the result stays float32, as torch's own losses do.
    """
    if lead.dtype.itemsize != 2:
        return result
    dtype = dtype_name(lead)
    if dtype not in ("float16", "bfloat16"):
        return result
    if is_torch(result) and sys.modules["torch"].is_autocast_enabled(result.device.type):
        return result
    return astype(result, dtype)


def as_int(op: str, name: str, value: Any, *, least: int | None = None) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{op}: {name} must be an integer, but is {value!r}.")
        value = operator.index(value)
    if least is not None and value < least:
        raise ValueError(f"{op}: {name} must be at least {least}, but is {value}.")
    return value


def check_choice(op: str, name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{op}: {name} must be one of {listed}, but is {value!r}.")


def check_shape(op: str, name: str, array: Array, *expected: int | str) -> None:
    """Check the rank and the sizes. A string names an axis that may have any size."""
    shape = array.shape
    fits = len(shape) == len(expected)
    for axis, want in enumerate(expected):
        fits = fits and (type(want) is str or shape[axis] == want)
    if not fits:
        wanted = ", ".join(map(str, expected)) + "," * (len(expected) == 1)
        raise ValueError(f"{op}: {name} has shape {tuple(shape)}, but must be ({wanted}).")


def first_outside(indices: HostArray, low: int, high: int) -> int | None:
    """The flat position of the first entry outside `[low, high)`, if there is one."""
    if not indices.size or (low <= indices.min() and indices.max() < high):
        return None
    return int(np.argmax((indices < low) | (indices >= high)))
