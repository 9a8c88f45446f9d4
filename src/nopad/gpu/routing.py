"""Which tensors the GPU back end serves."""

from collections.abc import Iterator
from contextlib import contextmanager

from nopad.tensors.arrays import Array, is_torch

_interpreted: str | None = None


def on_gpu(array: Array) -> bool:
    return is_torch(array) and any_on_gpu([array])


def any_on_gpu(tensors: list[Array]) -> bool:
    if _interpreted is not None and _interpreted in [str(tensor.device) for tensor in tensors]:
        return True
    return True in [tensor.is_cuda for tensor in tensors]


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
