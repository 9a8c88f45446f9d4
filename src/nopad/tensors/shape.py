"""`Shape`: how rows are cut into sequences, checked once, with all that is derived from it."""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Final, Generic, TypeVar

import numpy as np

from nopad import torch_bridge as bridge
from nopad.tensors.arrays import Array, HostArray, to_host
from nopad.tensors.offsets import check_offsets, positions, sequence_ids, to_lengths

if TYPE_CHECKING:
    from torch import Tensor

_FEW = 64  # up to here, Python compares lists sooner than NumPy gets started
_T = TypeVar("_T")


class _Once(Generic[_T]):
    """A cached property. That of Python 3.11 takes a lock, which a forked child may find held."""

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, owner: Any, _: type) -> _T:
        if owner is None:
            return self  # type: ignore[return-value]
        return owner.__dict__.setdefault(self._compute.__name__, self._compute(owner))


class Shape:
    """The innermost sequences of a batch. It never changes, so back ends check nothing again.

    It takes `offsets` over and makes them read-only, so nothing else may hold their memory. `op`
    and `name` are for the error if they do not rise from 0 to `rows`.

    Example:
        >>> shape = Shape("example", "offsets", np.array([0, 1, 1, 3]), 3)
        >>> shape.lengths, shape.order, shape.positions
        (array([1, 0, 2]), array([2, 0, 1]), array([0, 0, 1]))
    """

    tensor: "Tensor | None" = None  # the offsets, once they have been asked for beside a tensor

    def __init__(self, op: str, name: str, offsets: HostArray, rows: int) -> None:
        check_offsets(op, name, offsets, rows)
        self.offsets: Final = read_only(offsets)  # int64, C-contiguous, on the host
        self.rows: Final = rows
        self.sequences: Final = len(offsets) - 1

    @_Once
    def lengths(self) -> HostArray:
        return read_only(to_lengths(self.offsets))

    @_Once
    def longest(self) -> int:
        return int(self.lengths.max(initial=0))

    @_Once
    def order(self) -> HostArray:
        """The sequences, longest first, with ties in their old order."""
        return read_only((-self.lengths).argsort(kind="stable"))

    @_Once
    def batch_sizes(self) -> HostArray:
        """How many sequences have each step."""
        return read_only(self.sequences - np.bincount(self.lengths).cumsum()[:-1])

    @_Once
    def sequence_ids(self) -> HostArray:
        """The sequence of each row."""
        return read_only(sequence_ids(self.offsets))

    @_Once
    def positions(self) -> HostArray:
        """The step of each row within its sequence."""
        return read_only(positions(self.offsets))

    def derived(self, function: Callable[..., _T], *args: Hashable) -> _T:
        """`function(self, *args)`, computed once. All callers share it, so none may modify it."""
        kept = self.__dict__.setdefault("_derived", {})
        if (key := (function, args)) not in kept:
            kept[key] = function(self, *args)
        return kept[key]

    def as_tensor(self) -> "Tensor":
        """The offsets as a CPU tensor, which all callers share."""
        if self.tensor is not None:
            return self.tensor
        made, lasts = bridge.transfers.lasting_copy(self.offsets)
        return self.__dict__.setdefault("tensor", made) if lasts else made

    def has_offsets(self, offsets: Array) -> bool:
        """Whether an array or a tensor holds these offsets. Nothing makes a tensor read-only."""
        if self.sequences <= _FEW:
            return offsets.tolist() == self.offsets.tolist()
        return np.array_equal(to_host(offsets), self.offsets)


def read_only(array: Any) -> HostArray:
    array.setflags(False)  # the keyword would cost more than the call
    return array
