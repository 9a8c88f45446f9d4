"""The one way in which a Triton kernel is started, and in which host data reaches the device."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from nopad.tensors.arrays import Array, to_host
from nopad.tensors.shape import Shape
from nopad.torch_bridge.transfers import current_stream, to_device

_T = TypeVar("_T")


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Start `kernel` on the device of its first argument. An empty grid does nothing."""
    if 0 not in grid:
        with torch.cuda.device_of(args[0]):
            kernel[grid](*args, **constants)


def kept_on(shape: Shape, function: Callable[..., _T], device: torch.device, *args: Any) -> _T:
    """`function(shape, device, *args)`, which makes tensors on `device`, once for each stream.

    Torch reuses a dead tensor's memory in the order of the stream that made it, and does not wait
    for kernels on other streams that have yet to read it. So streams share nothing.
    """
    return shape.derived(_make, function, current_stream(device), device, *args)


def _make(shape: Shape, function: Callable[..., Any], _stream: Any, *args: Any) -> Any:
    # A tensor made under inference_mode could not be saved for a later backward pass.
    with torch.inference_mode(False):
        return function(shape, *args)


def device_offsets(shape: Shape, device: torch.device) -> Tensor:
    """The offsets on `device`. Every operator shares them, so they must not be modified."""
    return kept_on(shape, _upload_offsets, device)


def _upload_offsets(shape: Shape, device: torch.device) -> Tensor:
    return device_copy(shape.offsets, device)


def device_copy(indices: Array, device: torch.device) -> Tensor:
    """A host vector of indices, as int64 on `device`. The host does not wait for it."""
    return to_device(torch.tensor(to_host(indices).reshape(-1), device="cpu"), device).long()
