"""The one way in which a Triton kernel is started, and in which host data reaches the device."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nopad.tensors.arrays import Array, to_host

_CACHED_BYTES = 1 << 20


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Start `kernel` on the device of its first argument. An empty grid does nothing."""
    if 0 not in grid:
        with torch.cuda.device_of(args[0]):
            kernel[grid](*args, **constants)


def device_copy(offsets: Array, device: torch.device) -> Tensor:
    """Host offsets, or any index vector, as int64 on `device`. The result must not be modified.

    The cache is keyed on contents, so it serves every operator of a step and is never stale.
    """
    host = to_host(offsets)
    if host.nbytes > _CACHED_BYTES:
        return torch.tensor(host.reshape(-1), device=device).long()
    return _upload(host.astype(np.int64, copy=False).tobytes(), device)


@functools.lru_cache(maxsize=32)
def _upload(contents: bytes, device: torch.device) -> Tensor:
    # A tensor made under inference_mode could not be saved for a later call's backward pass.
    with torch.inference_mode(False):
        return torch.from_numpy(np.frombuffer(contents, np.int64).copy()).to(device)
