"""The few array operations that are spelled differently in NumPy and torch.

Torch is never imported here: a tensor can only arrive once the caller has loaded it.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeGuard, TypeVar

import numpy as np
from numpy.typing import NDArray

from nopad import torch_bridge as bridge
from nopad.tensors.limits import check_fits
from nopad.torch_bridge.forms import on_contents

if TYPE_CHECKING:
    from torch import Tensor


class Array(Protocol):
    """A NumPy array or a torch tensor, as far as they are spelled alike."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def dtype(self) -> Any: ...
    @property
    def itemsize(self) -> int: ...
    @property
    def T(self) -> Any: ...
    def __array__(self) -> Any: ...
    def __matmul__(self, other: Any, /) -> Any: ...
    def __setitem__(self, key: Any, value: Any, /) -> None: ...
    def __len__(self) -> int: ...
    def __getitem__(self, key: Any, /) -> Any: ...
    def reshape(self, *args: Any, **kwargs: Any) -> Any: ...
    def tolist(self) -> Any: ...


ArrayT = TypeVar("ArrayT", bound=Array)
"""Ties the kind of a result to that of an argument."""

ArrayLike: TypeAlias = Array | Sequence[Any]
HostArray: TypeAlias = NDArray[Any]
Host: TypeAlias = HostArray | Sequence[Any]

# NumPy takes microseconds to spell a dtype's name.
_COMMON_DTYPES = {np.dtype(name): name for name in ("float32", "float64", "int32", "int64")}


def is_torch(value: object) -> "TypeGuard[Any]":
    if type(value) is np.ndarray:
        return False
    torch = bridge.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def namespace(array: Array) -> Any:
    """The `torch` or `numpy` module, for the functions that both spell alike."""
    return bridge.modules["torch"] if is_torch(array) else np


def dtype_name(array: Array) -> str:
    if isinstance(array, np.ndarray):
        return _COMMON_DTYPES.get(array.dtype) or array.dtype.name
    return str(array.dtype).removeprefix("torch.")


def astype(array: Any, dtype: str) -> Any:
    """Convert by dtype name; free when nothing changes, and differentiable."""
    if is_torch(array):
        wanted = getattr(bridge.modules["torch"], dtype)
        if array.dtype != wanted:
            check_room(array.shape, array, wanted.itemsize)
            array = array.to(wanted)
        return array
    return array.astype(dtype, copy=False)


def to_host(array: Any) -> HostArray:
    """Return the C-contiguous, aligned NumPy array that kernels need, copying only if it must.

    A tensor's storage stays resizable, so the result must not outlive the call: see `lasting_view`.
    """
    host = array if isinstance(array, np.ndarray) else bridge.transfers.contents(array)
    flags = host.flags
    if flags.c_contiguous and flags.aligned:
        return host
    check_fits(host.nbytes)
    return np.array(host, order="C")


def lasting_view(array: Any) -> HostArray:
    """`to_host` for a result that may be kept. Torch then refuses to resize the storage."""
    return to_host(array if isinstance(array, np.ndarray) else array.numpy(force=True))


def to_torch(array: Any) -> "Tensor":
    """Wrap a NumPy array as a CPU tensor, copying only the layouts that torch cannot share."""
    return bridge.transfers.from_numpy(array) if isinstance(array, np.ndarray) else array


def like(array: Any, model: Array) -> Any:
    """Return `array` as the same kind as `model`, and on its device."""
    if is_torch(model):
        return bridge.transfers.to_device(to_torch(array), model.device)
    return array if isinstance(array, np.ndarray) else to_host(array).copy()


def like_or_on_host(labels: Any, model: Array) -> Any:
    """`like`, but what is on the host stays there, where checking it needs no wait."""
    if not is_torch(model):
        return like(labels, model)
    labels = to_torch(labels)
    return labels if bridge.transfers.is_on_host(labels) else like(labels, model)


def full(shape: Sequence[int], value: float, model: Array) -> Any:
    """A new array of `value`, with the kind, dtype and device of `model`."""
    check_room(shape, model)
    if is_torch(model):
        return model.new_full(tuple(shape), value)
    return np.full(shape, value, model.dtype)


def empty(shape: Sequence[int], model: Any, dtype: str) -> Any:
    """For shape rules: a tensor beside `model`, with another dtype."""
    return model.new_empty(shape, dtype=getattr(bridge.modules["torch"], dtype))


def unknown_size() -> Any:
    """For shape rules: a size that depends on contents."""
    return bridge.modules["torch"].library.get_ctx().new_dynamic_size()


def concatenate(parts: Sequence[Any]) -> Any:
    """Join arrays of one kind along their first axis."""
    check_room((sum([part.shape[0] for part in parts]), *parts[0].shape[1:]), parts[0])
    return namespace(parts[0]).concatenate(parts)


def check_room(shape: Sequence[int], model: Any, itemsize: int = 0) -> None:
    """Raise `MemoryError` if the host cannot hold such an array. A GPU refuses by itself."""
    _check_room_beside(model, shape, itemsize)


@on_contents
def _check_room_beside(model: Any, shape: Sequence[int], itemsize: int) -> None:
    if getattr(model, "is_cpu", True):
        check_fits(math.prod(shape) * (itemsize or model.itemsize))


def common_kind(first: Any, second: Any) -> Any:
    """The one whose kind and device a result takes: a tensor, if either is one."""
    return second if isinstance(first, np.ndarray) and is_torch(second) else first
