"""A hash of all that shapes a kernel's code, and of nothing else.

It starts from a function, and follows the names in its bytecode to the functions, classes and
constants of the package. So an edit to a check, a message or a comment recompiles nothing. And it
reads the code in memory, which an upgrade of the files does not change under a running process.
"""

import functools
import hashlib
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba import types

from nopad.cpu.compiler import target

_PLAIN = (int, float, complex, bytes, range, slice, type(None), type(...), types.Type)


def digest(*roots: Any, package: str) -> str:
    """`package` is followed as well as nopad itself."""
    total, pending, seen = hashlib.sha256(), list(roots), dict[int, Any]()
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            total.update(b"" if " " in item else item.encode())  # prose shapes no code
        elif isinstance(item, _PLAIN):
            total.update(repr(item).encode())
        elif id(item) in seen and not isinstance(item, tuple):
            total.update(seen[id(item)][0])
        else:
            seen[id(item)] = str(len(seen)).encode() if callable(item) else b"", item
            pending += _parts(item, ("nopad", package))
        total.update(b",")
    return total.hexdigest()


def _parts(item: Any, packages: tuple[str, ...]) -> list[Any]:
    if isinstance(item, tuple | list):
        return [*item, len(item)]
    if isinstance(item, dict):
        return [*item.items()]
    if isinstance(item, set | frozenset):
        return sorted(map(repr, item))
    if isinstance(item, np.ndarray):
        return [item.tobytes()]
    if isinstance(item, CodeType):
        return [item.co_code, item.co_consts, item.co_names]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, property):
        return [item.fget, item.fset]
    if hasattr(item, "__wrapped__"):
        return [type(item).__name__, item.__wrapped__]
    name = getattr(item, "__qualname__", type(item).__name__)
    if not _is_own(getattr(item, "__module__", None), packages):
        return [name]
    if isinstance(item, FunctionType):
        cells = [cell.cell_contents for cell in item.__closure__ or ()]
        result = item.__annotations__.get("return", ...)
        named = _named(item.__globals__, _names_in(item.__code__), packages)
        return [
            name,
            item.__code__,
            item.__defaults__,
            item.__kwdefaults__,
            result is None,
            *cells,
            *named,
        ]
    if isinstance(item, type):
        members = [m for key, m in vars(item).items() if callable(m) or not key.startswith("_")]
        return [name, getattr(item, "_fields", ()), item.__bases__, *members]
    return [type(item)]


def _is_own(module: str | None, packages: tuple[str, ...]) -> bool:
    return (module or "").partition(".")[0] in packages


def _names_in(code: CodeType) -> list[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*code.co_names, *(name for nested in inner for name in _names_in(nested))]


def _named(scope: dict[str, Any], names: list[str], packages: tuple[str, ...]) -> Iterator[Any]:
    """What the names stand for. A variable is state, unless its name is in capitals."""
    for name in filter(scope.__contains__, dict.fromkeys(names)):
        value = scope[name]
        if isinstance(value, ModuleType):
            # The cache keeps processors apart itself, and lets one use another's code.
            if _is_own(value.__name__, packages) and value is not target:
                yield from _named(vars(value), [n for n in names if n != name], packages)
        elif callable(value) or name.isupper():
            yield value
