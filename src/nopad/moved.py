"""The paths of classes in pickles: public ones in new pickles, and what those of releases mean.

Python asks here only for a module that it cannot find, so a file may move without a stub.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Self, TypeVar

Class = TypeVar("Class", bound=type)

# Modules that released pickles name, and the public one that has their classes now.
_NOW_IN = {
    "nopad.decoding.error_rates": "nopad.decoding",
    "nopad.decoding.results": "nopad.decoding",
    "nopad.io.onnx_arrays": "nopad.io",
    "nopad.ops.crf.api": "nopad",
    "nopad.ops.crf.constraints": "nopad",
    "nopad.ops.ctc.alignment": "nopad",
    "nopad.ops.ctc.search": "nopad",
    "nopad.ops.sequence.steps": "nopad",
}
# The insides of released objects, which migrate them: streams in the modules named `released`.
_RETIRED = {"nopad.io.onnx_graph"} | {
    f"nopad.ops.ctc.cpu.{name}"
    for name in ("beam", "ngrams", "prefixes", "slots", "steps", "stream", "trie", "words")
}


def public(module: str) -> Callable[[Class], Class]:
    """Make pickles name a class by a module that exports it, and that never moves."""

    def place(kind: Class) -> Class:
        kind.__module__ = module
        return kind

    return place


class StandIn:
    """What a pickle held for a class that is gone: a named tuple's fields, or an object's state."""

    fields: tuple[Any, ...]

    def __new__(cls, *fields: Any) -> Self:
        self = super().__new__(cls)
        self.fields = fields
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Finder:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        is_known = name in _NOW_IN or name in _RETIRED
        return ModuleSpec(name, self) if is_known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def find_class(name: str) -> Any:
            if not name[0].isupper():  # tools probe every module for names of their own
                raise AttributeError(name)
            home = _NOW_IN.get(module.__name__)
            return getattr(import_module(home), name) if home else StandIn

        vars(module)["__getattr__"] = find_class


sys.meta_path.append(_Finder())
