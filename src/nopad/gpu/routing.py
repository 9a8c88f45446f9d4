"""Which tensors the GPU back end serves."""

from collections.abc import Iterator
from contextlib import contextmanager

from nopad.tensors.arrays import Array, is_torch

_interpreting = False


def on_gpu(array: Array) -> bool:
    return is_torch(array) and (array.is_cuda or _interpreting)


@contextmanager
def interpreting() -> Iterator[None]:
    """Send CPU tensors down the GPU path, for Triton's interpreter (`TRITON_INTERPRET=1`)."""
    global _interpreting
    before, _interpreting = _interpreting, True
    try:
        yield
    finally:
        _interpreting = before
