"""Which tensors the GPU back end serves."""

from collections.abc import Iterator
from contextlib import contextmanager

from nopad.tensors.arrays import Array, is_torch

_interpreted: str | None = None


def on_gpu(array: Array) -> bool:
    if not is_torch(array):
        return False
    return array.is_cuda or (_interpreted is not None and str(array.device) == _interpreted)


@contextmanager
def interpreting(device: str | None = "cpu") -> Iterator[None]:
    """Send the tensors of a host `device` down the GPU path, or with None, those of none.

    It serves Triton's interpreter (`TRITON_INTERPRET=1`).
    """
    global _interpreted
    before, _interpreted = _interpreted, device
    try:
        yield
    finally:
        _interpreted = before
