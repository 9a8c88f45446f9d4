"""The one way in which a Triton kernel is started, and in which host data reaches the device."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from nopad.tensors.arrays import Array, to_host

_CACHED_BYTES = 1 << 20
_T = TypeVar("_T")


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Start `kernel` on the device of its first argument. An empty grid does nothing."""
    if 0 not in grid:
        with torch.cuda.device_of(args[0]):
            kernel[grid](*args, **constants)


def cached_per_stream(size: int) -> Callable[[Callable[..., _T]], Callable[..., _T]]:
    """`lru_cache` for a function that makes tensors on the device that is its last argument.

    Torch reuses an evicted tensor's memory in the order of the stream that made it, and does not
    wait for kernels on other streams that have yet to read it. So streams share no entries.
    """

    def decorate(function: Callable[..., _T]) -> Callable[..., _T]:
        @functools.lru_cache(size)
        def cached(_stream: Any, *args: Any) -> _T:
            # A tensor made under inference_mode could not be saved for a later backward pass.
            with torch.inference_mode(False):
                return function(*args)

        return functools.wraps(function)(lambda *args: cached(_current_stream(args[-1]), *args))

    return decorate


def _current_stream(device: torch.device) -> Any:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def device_copy(offsets: Array, device: torch.device) -> Tensor:
    """Host offsets, or any index vector, as int64 on `device`. The result must not be modified.

    The cache is keyed on contents, so it serves every operator of a step and is never stale.
    """
    host = to_host(offsets)
    if host.nbytes > _CACHED_BYTES:
        return torch.tensor(host.reshape(-1), device=device).long()
    return _upload(host.astype(np.int64, copy=False).tobytes(), device)


@cached_per_stream(32)
def _upload(contents: bytes, device: torch.device) -> Tensor:
    return torch.from_numpy(np.frombuffer(contents, np.int64).copy()).to(device)
