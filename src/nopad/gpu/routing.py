"""Which tensors the GPU back end serves."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nopad.tensors.arrays import is_torch

interpreted: str | None = None


def on_gpu(array: Any) -> bool:
    if interpreted is not None and is_torch(array) and str(array.device) == interpreted:
        return True
    return getattr(array, "is_cuda", False)


@contextmanager
def interpreting(device: str | None = "cpu") -> Iterator[None]:
    """Send the tensors of a host `device` down the GPU path, or with None, those of none.

    It serves Triton's interpreter (`TRITON_INTERPRET=1`).
    """
    global interpreted
    before, interpreted = interpreted, device
    try:
        yield
    finally:
        interpreted = before
