"""How many values a program may hold at once. A damaged attribute can ask for any number."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from nopad.tensors.arrays import Array

_FREE, _PER_PARAMETER, _PER_FEED, _PER_WIDEST = 2**22, 16, 1024, 8


@dataclass
class Room:
    limit: int
    used: int = 0

    @property
    def left(self) -> int:
        return self.limit - self.used

    def check(self, count: int) -> None:
        if count > self.left:
            raise ValueError(
                f"it would hold {self.used + count:,} values, but the limit for these parameters "
                f"and feeds is {self.limit:,}. If the program is not damaged, load it with a "
                "larger max_values."
            )

    def take(self, count: int) -> None:
        self.check(count)
        self.used += count


current: ContextVar[Room] = ContextVar("room")


def allowance(parameters: Iterable[Array]) -> tuple[int, int]:
    """The limit with no feeds, and what each value of a feed adds, as it may become a row."""
    shapes = [parameter.shape for parameter in parameters]
    widest = max((size for shape in shapes if all(shape) for size in shape), default=0)
    return _FREE + _PER_PARAMETER * sum(map(math.prod, shapes)), _PER_FEED + _PER_WIDEST * widest


@contextmanager
def limited_to(limit: int) -> Iterator[Room]:
    token = current.set(room := Room(limit))
    try:
        yield room
    finally:
        current.reset(token)


def extent(shape: Sequence[int]) -> int:
    """An empty axis counts as 1, since a sum along it gives one value."""
    return math.prod(shape) or math.prod(size or 1 for size in shape)


def check(*shape: int) -> None:
    """Call this before making an array that may be much larger than the inputs."""
    current.get().check(extent([abs(int(size)) for size in shape]))


def check_broadcast(x: Array, *others: Array | None) -> None:
    if shapes := [it.shape for it in others if it is not None and it.shape != x.shape]:
        check(*np.broadcast_shapes(x.shape, *shapes))
