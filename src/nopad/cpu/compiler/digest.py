"""A hash of all that shapes a kernel's code, and of little else.

It starts from a function, and follows the names in its bytecode to the functions, classes and
constants of the package. So an edit to a check, a comment or a docstring recompiles nothing. And it
reads the code in memory, which an upgrade of the files does not change under a running process.
"""

import functools
import hashlib
from collections.abc import Iterator
from types import (
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from nopad.cpu.compiler import target

_NUMBERS = (int, float, complex, np.generic)
_PLAIN = (str, *_NUMBERS, type(None), bytes, range, slice, type(...), np.dtype, types.Type)
_WITHOUT_IDENTITY = (tuple, frozenset, CodeType, ir.Type)  # Python may share equal ones, or not


def digest(*roots: Any, package: str) -> str:
    """`package` is followed as well as nopad itself."""
    total, pending, seen = hashlib.sha256(), list(roots), dict[int, Any]()
    while pending:
        item = pending.pop()
        if isinstance(item, _PLAIN):
            total.update(repr(item).encode())
        elif id(item) in seen:
            total.update(seen[id(item)][0])
        else:
            if not isinstance(item, _WITHOUT_IDENTITY):
                seen[id(item)] = b"#%d" % len(seen), item
            pending += _parts(item, ("nopad", package))
        total.update(b",")
    return total.hexdigest()


def _parts(item: Any, packages: tuple[str, ...]) -> list[Any]:
    if isinstance(item, tuple | list):
        return [*item, len(item), type(item)] if hasattr(item, "_fields") else [*item, len(item)]
    if isinstance(item, dict | MappingProxyType):
        return [*item.items(), len(item)]
    if isinstance(item, set | frozenset):
        return [*sorted(map(repr, item)), len(item)]
    if isinstance(item, np.ndarray):
        return [item.dtype, item.shape, item.tobytes()]
    if isinstance(item, ir.Type):
        return [str(item)]
    if isinstance(item, CodeType):
        return [item.co_code, item.co_consts, " ".join(item.co_names)]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, MethodType):
        return [item.__func__, item.__self__]
    if isinstance(item, property):
        return [item.fget, item.fset]
    if isinstance(item, functools.cached_property):
        return [item.func]
    if isinstance(item, ModuleType):
        return [item.__name__]
    if hasattr(item, "__wrapped__"):
        return [type(item).__name__, item.__wrapped__]
    name = getattr(item, "__qualname__", type(item).__name__)
    is_own = _is_own(getattr(item, "__module__", None), packages)
    if not (is_own or isinstance(item, SimpleNamespace)):
        return [name, getattr(item, "__name__", None)]
    if isinstance(item, FunctionType):
        return [name, *_function_parts(item, packages)]
    if isinstance(item, type):
        # Python's own notes on a class, which it adds to while it runs, end in "_".
        members = [pair for pair in vars(item).items() if callable(pair[1]) or pair[0][-1] != "_"]
        return [name, item.__bases__, *members]
    return [type(item), *_attributes(item)]


def _function_parts(function: FunctionType, packages: tuple[str, ...]) -> list[Any]:
    code = function.__code__
    has_docstring = function.__doc__ is not None and code.co_consts[:1] == (function.__doc__,)
    return [
        code.co_code,
        " ".join(code.co_names),
        code.co_consts[has_docstring:],
        function.__defaults__,
        function.__kwdefaults__,
        function.__annotations__.get("return", ...) is None,
        *(cell.cell_contents for cell in function.__closure__ or ()),
        *_named(function.__globals__, _names_in(code), packages),
    ]


def _attributes(instance: object) -> Iterator[tuple[str, Any]]:
    """Those in its dict and its slots, but for cached results, which come with use."""
    for name in [*getattr(instance, "__dict__", ()), *_slots_of(type(instance))]:
        if not isinstance(getattr(type(instance), name, None), functools.cached_property):
            yield name, getattr(instance, name, None)


def _slots_of(kind: type) -> list[str]:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return [member.__name__ for member in members if isinstance(member, MemberDescriptorType)]


def _is_own(module: str | None, packages: tuple[str, ...]) -> bool:
    return (module or "").partition(".")[0] in packages


def _names_in(code: CodeType) -> list[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*code.co_names, *(name for nested in inner for name in _names_in(nested))]


def _named(scope: dict[str, Any], names: list[str], packages: tuple[str, ...]) -> Iterator[Any]:
    """What the names stand for, but for the compiler's own records, which grow as it works."""
    is_compiler = scope.get("__package__") == __package__
    for name in filter(scope.__contains__, dict.fromkeys(names)):
        value = scope[name]
        if value is target:
            continue  # the cache keeps processors apart itself, and lets one use another's code
        if isinstance(value, ModuleType) and _is_own(value.__name__, packages):
            yield from _named(vars(value), [n for n in names if n != name], packages)
        elif isinstance(value, ModuleType):
            constants = (vars(value).get(other) for other in names)
            yield value.__name__, *(each for each in constants if isinstance(each, _NUMBERS))
        elif callable(value) or name.isupper() or not (is_compiler or name.startswith("__")):
            yield value
