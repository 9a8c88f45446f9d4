"""Argument checks. Every error names the operator, the argument, what arrived and the remedy.

Checks of shape and dtype can be traced. Those that read contents take host arrays, and run inside
the registered operator.
"""

import operator
from collections.abc import Collection
from typing import Any

import numpy as np

from nopad import torch_bridge as bridge
from nopad.tensors.arrays import Array, ArrayT, HostArray, astype, dtype_name, is_torch, like

WORKING_DTYPES = {
    "float16": "float32",
    "bfloat16": "float32",
    "float32": "float32",
    "float64": "float64",
}
SWALLOWS = 2.0**36  # beside a score of this size, float64 rounds the others by more than 1e-5
_NUMERIC_KINDS = "biufc"
_INT64, _FLOAT32, _FLOAT64 = map(np.dtype, ("int64", "float32", "float64"))


def as_array(op: str, name: str, value: Any) -> Any:
    """Return a dense tensor as it is, and anything else as a numeric NumPy array."""
    if type(value) is not np.ndarray:
        torch = bridge.modules.get("torch")
        if torch is not None and isinstance(value, torch.Tensor):
            if value.layout != torch.strided or value.is_nested:
                raise TypeError(
                    f"{op}: {name} must be a dense tensor, but has layout {value.layout}. "
                    "Convert it first."
                )
            return value
        value = _convert(op, name, value)
    if value.dtype.kind not in _NUMERIC_KINDS and value.dtype.name != "bfloat16":
        raise TypeError(f"{op}: {name} must hold numbers, but has dtype {value.dtype}.")
    return value


def _convert(op: str, name: str, value: Any) -> HostArray:
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise TypeError(f"{op}: {name} is a masked array, whose mask would be lost. Fill it first.")
    if (fx := bridge.modules.get("torch.fx")) is not None and isinstance(value, fx.Proxy):
        raise TypeError(
            f"{op}: torch.fx cannot trace into this call. Put it in a function under "
            "torch.fx.wrap, or use torch.export."
        )
    if hasattr(value, "lod"):
        raise TypeError(f"{op}: {name} must be a plain array, not a Ragged. Pass its .values.")
    try:
        array = np.asarray(value)
    except (ValueError, RuntimeError) as error:
        raise ValueError(
            f"{op}: {name} does not form an array ({error}). "
            "For sequences of different lengths, use Ragged.from_list."
        ) from None
    if array.dtype.kind == "O":
        raise TypeError(f"{op}: {name} must be an array of numbers, not {type(value).__name__}.")
    return array


def as_integers(op: str, name: str, value: Any) -> Any:
    """Return `value` as int64, keeping its kind and device."""
    array = as_array(op, name, value)
    if array.dtype is (_INT64 if type(array) is np.ndarray else bridge.modules["torch"].int64):
        return array
    dtype = dtype_name(array)
    # An empty list has no dtype of its own, and NumPy calls it float64.
    if not dtype.startswith(("int", "uint")) and 0 not in array.shape:
        raise TypeError(f"{op}: {name} must hold integers, but has dtype {dtype}. Convert it.")
    integers = astype(array, "int64")
    if dtype == "uint64" and (integers < 0).any():
        raise ValueError(f"{op}: {name} holds a value above 2**63 - 1, which fits no index.")
    return integers


def as_floats(op: str, **operands: Any) -> list[Any]:
    """Bring the operands to one kind, one device and the working dtype of the first.

    The working dtype is float64 for float64, and float32 for the rest. Operands after the first
    may be None, which is kept. If any is a tensor, all become tensors.
    """
    arrays: list[Any] = []
    dtype = place = None
    must_move = False
    for name, array in operands.items():
        if array is not None or not arrays:
            given, device = array, None
            if type(array) is not np.ndarray:
                array = as_array(op, name, array)
                device = None if type(array) is np.ndarray else array.device
            if not arrays:
                if device is not None or not (array.dtype is _FLOAT32 or array.dtype is _FLOAT64):
                    array = _in_working_dtype(op, name, array, None, hasattr(given, "dtype"))
                dtype, place = array.dtype, device
            elif array.dtype is not dtype:
                array = _in_working_dtype(op, name, array, dtype_name(arrays[0]), False)
            must_move = must_move or device != place
        arrays.append(array)
    if must_move:
        return list(on_one_device(op, **dict(zip(operands, arrays, strict=True))).values())
    return arrays


def _in_working_dtype(op: str, name: str, array: Any, working: str | None, is_typed: bool) -> Any:
    """Integers count as floats, unless their own dtype would have to set the working one."""
    dtype = dtype_name(as_array(op, name, array) if type(array) is np.ndarray else array)
    if dtype not in WORKING_DTYPES and (is_typed or not dtype.startswith(("int", "uint"))):
        raise TypeError(
            f"{op}: {name} must be float16, bfloat16, float32 or float64, but is {dtype}. "
            "Convert it."
        )
    return astype(array, working or WORKING_DTYPES.get(dtype, "float64"))


def on_one_device(op: str, **arrays: Any) -> dict[str, Any]:
    """Check that the tensors share a device, and move the NumPy arrays to it."""
    tensors = [(name, array) for name, array in arrays.items() if is_torch(array)]
    if not tensors:
        return arrays
    lead_name, lead = tensors[0]
    for name, tensor in tensors[1:]:
        if tensor.device != lead.device:
            raise ValueError(
                f"{op}: {lead_name} is on {lead.device}, but {name} is on {tensor.device}. "
                "Move them to one device."
            )
    if len(tensors) < len(arrays):
        arrays = arrays | {
            name: like(a, lead) for name, a in arrays.items() if isinstance(a, np.ndarray)
        }
    return arrays


def in_dtype_of(result: ArrayT, lead: Array) -> ArrayT:
    """Round a result back to the half precision of the operand `lead`, if it had that.

    Under autocast the result stays float32, as torch's own losses do.
    """
    if lead.dtype.itemsize != 2:
        return result
    dtype = dtype_name(lead)
    if dtype not in ("float16", "bfloat16"):
        return result
    if is_torch(result) and bridge.modules["torch"].is_autocast_enabled(result.device.type):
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


def check_pickle_version(op: str, stored: int, newest: int) -> None:
    if stored > newest:
        raise ValueError(
            f"{op}: this pickle has format {stored}, and this release reads up to {newest}. "
            "Upgrade nopad."
        )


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


def refuse_finite_masks(op: str, scores: HostArray) -> None:
    """`scores` has the log of each sequence's sum over its paths."""
    if (swallowed := (scores < -SWALLOWS) & (scores > -np.inf)).any():
        at = int(swallowed.argmax())
        raise ValueError(
            f"{op}: every path of sequence {at} meets a score near {scores[at]:.0e}, in whose "
            "rounding all others are lost. Mask with -inf, and drop rows that are only padding."
        )
