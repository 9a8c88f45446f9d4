"""What a type checker sees of the methods that the table provides. No running code loads this."""

from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeVar, overload

from nopad.array.reductions import Extreme
from nopad.tensors.arrays import Array, ArrayT, HostArray
from nopad.tensors.ragged import Ragged

_T = TypeVar("_T", bound=Array)


class Keeps(Protocol):
    def __get__(self, r: Ragged[ArrayT], _: type) -> Callable[..., Ragged[ArrayT]]: ...


class Parts(Protocol):
    def __get__(self, r: Ragged[ArrayT], _: type) -> Callable[..., tuple[Ragged[ArrayT], ...]]: ...


class Dense(Protocol):
    def __get__(self, r: Ragged[ArrayT], _: type) -> Callable[..., ArrayT]: ...


class _Reduction(Protocol[_T]):  # type: ignore[misc]  # a `Ragged` is invariant
    """Other axes than 1 leave a `Ragged`, unless they take its last level."""

    @overload
    def __call__(self, dim: Literal[1], /, *options: bool, **named: Any) -> _T: ...
    @overload
    def __call__(self, *, dim: Literal[1], **named: Any) -> _T: ...
    @overload
    def __call__(self, *, axis: Literal[1], **named: Any) -> _T: ...
    @overload
    def __call__(self) -> _T: ...
    @overload
    def __call__(self, *args: Any, **named: Any) -> Ragged[_T] | Any: ...


class Reduces(Protocol):
    def __get__(self, r: Ragged[ArrayT], _: type) -> _Reduction[ArrayT]: ...


class _Extremes(Protocol[_T]):
    @overload
    def __call__(self) -> _T: ...
    @overload
    def __call__(self, dim: Literal[1], keepdim: bool = False) -> Extreme[_T]: ...
    @overload
    def __call__(self, dim: int, keepdim: bool = False) -> Extreme[Ragged[_T] | Any]: ...
    @overload
    def __call__(self, other: Ragged[_T] | _T, /) -> Ragged[_T]: ...


class Picks(Protocol):
    """Beside the extremes, torch gives their indices."""

    @overload
    def __get__(self, r: Ragged[HostArray], _: type) -> _Reduction[HostArray]: ...
    @overload
    def __get__(self, r: Ragged[ArrayT], _: type) -> _Extremes[ArrayT]: ...


class _Gather(Protocol[_T]):
    @overload
    def __call__(self, dim: int, index: Ragged[Any]) -> Ragged[_T]: ...
    @overload
    def __call__(self, dim: int, index: Array) -> _T: ...


class Gathers(Protocol):
    def __get__(self, r: Ragged[ArrayT], _: type) -> _Gather[ArrayT]: ...
