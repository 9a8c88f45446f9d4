"""Moving contents between NumPy, the host's tensors and a device."""

import math
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nopad.torch_bridge import eager, internals
from nopad.torch_bridge.modes import is_exporting, is_jit_tracing, is_traced


def from_numpy(array: NDArray[Any]) -> Tensor:
    """Only the layouts that torch cannot share are copied."""
    if torch.compiler.is_compiling():
        return torch.as_tensor(array)
    if not array.flags.behaved or not array.dtype.isnative or _has_odd_strides(array):
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def _has_odd_strides(array: NDArray[Any]) -> bool:
    for step in array.strides:  # noqa: SIM110  (a generator would outlast the conversion)
        if step < 0 or step % array.itemsize:
            return True
    return False


def lasting_copy(array: NDArray[Any]) -> tuple[Tensor, bool]:
    """A tensor, and whether later calls may use it too: a tool may put its own in its place."""
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
        tensor = torch.from_numpy(array.copy())
    return tensor, type(tensor) is Tensor and not internals.is_transforming()


def contents(tensor: Tensor) -> NDArray[Any]:
    """What a tensor holds, with no copy if it is an ordinary one on the host."""
    if tensor.is_cpu and not eager.is_watched() and internals.is_plain(tensor):
        try:
            return internals.view(tensor)
        except (BufferError, RuntimeError):  # NumPy lacks the dtype, as torch will now say
            pass
    if is_jit_tracing():
        raise RuntimeError(
            "This call reads lengths or other contents on the host, so torch.jit.trace would keep "
            "those of the example. Call it outside the traced function."
        )
    if is_exporting() and is_traced(tensor):
        raise NotImplementedError(
            "This call reads lengths or other contents on the host, so it cannot be exported to "
            "ONNX. Export the model up to that call, and make it outside."
        )
    if not tensor.is_cpu and not internals.is_transforming():
        return tensor.numpy(force=True)
    host = internals.unwrapped(tensor)
    if host.ndim != tensor.ndim:
        raise RuntimeError(
            "vmap cannot map over lengths, offsets or other contents that nopad reads on the host. "
            "Give every sample the same, or loop over the samples."
        )
    return host


def check_unmapped(tensor: Tensor) -> None:
    """Say clearly that the samples of a `vmap` must share it."""
    if internals.is_transforming() and not is_traced(tensor):
        contents(tensor)


def each_sample(tensor: Tensor) -> NDArray[Any]:
    """For checks of contents: the tensor's, for each sample of `vmap`, or else just once."""
    host = internals.unwrapped(tensor)
    return host.reshape(math.prod(host.shape[: host.ndim - tensor.ndim]), *tensor.shape)


def is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu and not tensor.device.index  # the tests' pretend device is "cpu:1"


def current_stream(device: torch.device) -> Any:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`. An upload of integers does not wait for the work that is queued."""
    if tensor.device == device:
        return tensor
    is_upload = is_on_host(tensor) and device.type in ("cuda", "cpu")
    if not is_upload or tensor.is_floating_point() or is_traced(tensor):
        return tensor.to(device)
    # A copy of its own, since the caller may edit the original before the device has read it.
    staged = tensor.clone()
    return (staged.pin_memory() if device.type == "cuda" else staged).to(device, non_blocking=True)


def fetched_together(*arrays: Any) -> list[Any]:
    """Bring those that are integers or booleans on a device to the host, with a single wait."""
    found = list(arrays)
    away = [at for at, it in enumerate(arrays) if isinstance(it, Tensor) and not is_on_host(it)]
    away = [at for at in away if str(arrays[at].dtype)[6:].startswith(("int", "uint8", "bool"))]
    parts = [arrays[at] for at in away]
    if len({part.device for part in parts}) != 1 or parts[0].is_meta or is_traced(parts[0]):
        return found
    joined = torch.cat([part.reshape(-1).long() for part in parts]).cpu()
    for at, piece in zip(away, joined.split([part.numel() for part in parts]), strict=True):
        found[at] = piece.view(arrays[at].shape).to(arrays[at].dtype)
    return found
