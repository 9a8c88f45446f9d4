"""Lets released pickles open, which name modules that have since moved."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_NOW_AT = {
    f"nopad.ops.ctc.cpu.{name}": f"nopad.ops.beam.cpu.{name}"
    for name in ("beam", "prefixes", "slots", "steps", "stream", "trie", "words")
}
_NOW_AT["nopad.ops.ctc.cpu.ngrams"] = "nopad.ngram.tables"
_NOW_AT["nopad.ops.ctc.search"] = "nopad.ops.beam.api"


class _Finder:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _NOW_AT else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: getattr(
            import_module(_NOW_AT[module.__name__]), name
        )


sys.meta_path.append(_Finder())
