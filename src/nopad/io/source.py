"""Reading from a file that may lie: no size is believed until the bytes are known to be there."""

import io
import math
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from nopad.tensors.arrays import HostArray
from nopad.tensors.errors import FormatError

MAX_RANK = 32
BFLOAT16 = "bfloat16"  # NumPy has no such dtype, so `Source.array` gives float32 for it

_Value = TypeVar("_Value")


class Source:
    """A cursor over little-endian data. Each `what` names the thing being read, for errors."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._size, self.position = file, size, 0

    @property
    def remaining(self) -> int:
        return self._size - self.position

    def require(self, size: int, what: str) -> None:
        if size < 0:
            raise FormatError(f"{what} has the negative size {size}.")
        if size > self.remaining:
            raise FormatError(
                f"it is truncated or damaged: {what} needs {size} bytes from byte "
                f"{self.position} on, but only {self.remaining} are left."
            )

    def read(self, size: int, what: str) -> bytearray:
        self.require(size, what)
        data = bytearray(size)
        # In pieces, because a zip member's `readinto` goes through a copy.
        for start in range(0, size, 1 << 24):
            piece = memoryview(data)[start : start + (1 << 24)]
            if self._file.readinto(piece) != len(piece):  # type: ignore[attr-defined]
                raise FormatError(f"it is truncated: it ended in the middle of {what}.")
        self.position += size
        return data

    def number(self, code: str, what: str) -> Any:
        """Read one number of a `struct` code, such as "<Q"."""
        return struct.unpack(code, self.read(struct.calcsize(code), what))[0]

    def array(self, dtype: DTypeLike, shape: Sequence[int], what: str) -> HostArray:
        if isinstance(dtype, str) and dtype == BFLOAT16:
            return from_bfloat16(self.array("<u2", shape, what))
        return view(self.read(byte_size(dtype, shape, what), what), dtype, shape, what)

    def expect_end(self) -> None:
        if self.remaining:
            raise FormatError(
                f"its contents end at byte {self.position}, but {self.remaining} more bytes follow."
            )


@contextmanager
def opened(path: Path) -> Iterator[Source]:
    if path.is_fifo():  # its size is known only at its end
        data = path.read_bytes()
        yield Source(io.BytesIO(data), len(data))
        return
    with path.open("rb") as file:
        yield Source(file, os.fstat(file.fileno()).st_size)


@contextmanager
def as_damage(
    *kinds: type[Exception], lead: str = "it is truncated or damaged: "
) -> Iterator[None]:
    """What a library raises of these kinds, or as a `ValueError`, is here the file's fault."""
    caught: tuple[type[Exception], ...] = (ValueError, *kinds)
    try:
        yield
    except FormatError:
        raise
    except caught as error:
        raise FormatError(f"{lead}{error}") from None


def byte_size(dtype: DTypeLike, shape: Sequence[int], what: str) -> int:
    """The bytes in an array, if NumPy can express its shape."""
    itemsize = np.dtype(dtype).itemsize
    if len(shape) > MAX_RANK:
        raise FormatError(f"{what} has {len(shape)} axes, but the limit is {MAX_RANK}.")
    if min(shape, default=0) < 0 or itemsize * math.prod(size or 1 for size in shape) >= 2**63:
        raise FormatError(f"{what} has the impossible shape {tuple(shape)}.")
    return itemsize * math.prod(shape)


def view(data: bytearray, dtype: DTypeLike, shape: Sequence[int], what: str) -> HostArray:
    """Wrap `data` as a writable array, with no copy."""
    if (size := byte_size(dtype, shape, what)) != len(data):
        raise FormatError(
            f"{what} of shape {tuple(shape)} needs {size} bytes, but holds {len(data)}."
        )
    array = np.frombuffer(data, dtype).reshape(shape)
    if array.dtype == bool and array.view(np.uint8).max(initial=0) > 1:
        raise FormatError(f"{what} is boolean, but holds bytes other than 0 and 1.")
    return array


def from_bfloat16(bits: HostArray) -> HostArray:
    """They are the upper half of a float32's."""
    wide = bits.astype(np.uint32)
    wide <<= 16
    return wide.view(np.float32)


def add_once(arrays: dict[str, _Value], name: str, value: _Value) -> None:
    if name in arrays:
        raise FormatError(f"two arrays are named {name!r}, so one would hide the other.")
    arrays[name] = value
