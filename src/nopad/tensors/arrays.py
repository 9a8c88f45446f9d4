"""The few array operations that are spelled differently in NumPy and torch.

Torch is never imported here: a tensor can only arrive once the caller has loaded it.
"""

import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any
"""A NumPy array or a torch tensor. Results have the kind of the arguments."""

HostArray: TypeAlias = NDArray[Any]

# NumPy takes microseconds to spell a dtype's name.
_COMMON_DTYPES = {np.dtype(name): name for name in ("float32", "float64", "int32", "int64")}


def is_torch(value: object) -> bool:
    if type(value) is np.ndarray:
        return False
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_traced(value: object) -> bool:
    """Whether `value` is a tensor with a shape but no contents, as under `torch.compile`."""
    if not is_torch(value):
        return False
    torch = sys.modules["torch"]
    return torch.compiler.is_compiling() or isinstance(value, torch._subclasses.FakeTensor)


def namespace(array: Array) -> Any:
    """The `torch` or `numpy` module, for the functions that both spell alike."""
    return sys.modules["torch"] if is_torch(array) else np


def dtype_name(array: Array) -> str:
    if is_torch(array):
        return str(array.dtype).removeprefix("torch.")
    return _COMMON_DTYPES.get(array.dtype) or array.dtype.name


def astype(array: Array, dtype: str) -> Array:
    """Convert by dtype name; free when nothing changes, and differentiable."""
    if is_torch(array):
        wanted = getattr(sys.modules["torch"], dtype)
        return array if array.dtype == wanted else array.to(wanted)
    return array.astype(dtype, copy=False)


def to_host(array: Array) -> HostArray:
    """Return the C-contiguous, aligned NumPy array that kernels need, copying only if it must."""
    if not isinstance(array, np.ndarray):
        array = array.numpy(force=True)
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else np.array(array, order="C")


def to_torch(array: Array) -> Array:
    """Wrap a NumPy array as a CPU tensor, copying only the layouts that torch cannot share."""
    if is_torch(array):
        return array
    import torch

    if torch.compiler.is_compiling():
        return torch.as_tensor(array)
    if not array.flags.behaved or not array.dtype.isnative or _has_odd_strides(array):
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def _has_odd_strides(array: HostArray) -> bool:
    for step in array.strides:  # noqa: SIM110  (a generator would outlast the conversion)
        if step < 0 or step % array.itemsize:
            return True
    return False


def like(array: Array, model: Array) -> Array:
    """Return `array` as the same kind as `model`, and on its device."""
    if is_torch(model):
        array, device = to_torch(array), model.device
        return array if array.device == device else array.to(device)
    return array.numpy(force=True) if is_torch(array) else array


def full(shape: Sequence[int], value: float, model: Array) -> Array:
    """A new array of `value`, with the kind, dtype and device of `model`."""
    if is_torch(model):
        return model.new_full(tuple(shape), value)
    return np.full(shape, value, model.dtype)
