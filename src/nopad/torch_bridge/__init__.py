"""All that makes torch's tools see nopad. Only this package asks which of them is at work.

It imports nothing else of nopad. `modes` and `forms` load without torch; the modules below load
when they are first named, which even `torch.compile` does for real.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    from nopad.ops.operator import Operator
    from nopad.torch_bridge import (
        eager as eager,
        internals as internals,
        portable as portable,
        registry as registry,
        transfers as transfers,
    )

_T = TypeVar("_T")


class Queue(Generic[_T]):
    """Items wait here for a module that needs torch, and go straight to it once it has loaded."""

    def __init__(self) -> None:
        self._waiting: list[_T] = []
        self._take: Callable[[_T], object] | None = None

    def put(self, item: _T) -> None:
        self._waiting.append(item)
        self._hand_over()

    def serve(self, take: Callable[[_T], object]) -> None:
        self._take = take
        self._hand_over()

    def _hand_over(self) -> None:
        while self._take is not None and self._waiting:
            try:
                item = self._waiting.pop()
            except IndexError:  # another thread has it
                return
            self._take(item)


modules: dict[str, Any] = sys.modules
"""Where traced code looks for torch. Dynamo wraps every entry, so `compiling` leaves only a few."""

OPERATORS: "Queue[Operator]" = Queue()
BEFORE_COMPILING: Queue[Callable[[], None]] = Queue()


def __getattr__(name: str) -> ModuleType:
    if name not in ("eager", "internals", "portable", "registry", "transfers"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
