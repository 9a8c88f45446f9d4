"""What Python's operators and built-ins mean in kernel code, where Numba's meaning does not serve.

Importing this defines them, each by the traced code that does the work.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from numba import types

from nopad.cpu.compiler.numba_internals import Kind, expose, expose_attribute
from nopad.cpu.compiler.tracing import ArrayType, VectorType, resolver_of
from nopad.cpu.simd import maximum, minimum


def _define(
    function: Callable[..., Any], applies: Callable[..., bool], meaning: Callable[..., Any]
) -> None:
    resolve = resolver_of(meaning)
    expose(function, lambda kinds: resolve(kinds) if applies(*kinds) else None)


def _has_vector(*kinds: Kind) -> bool:
    return any(isinstance(kind, VectorType) for kind in kinds)


def _are_numbers(*kinds: Kind) -> bool:
    return all(isinstance(kind, types.Number | types.Boolean) for kind in kinds)


def _is_array(owner: Kind, *_: Kind) -> bool:
    return isinstance(owner, ArrayType)


def _is_member(owner: Kind, index: Kind) -> bool:
    return isinstance(owner, types.BaseTuple) and isinstance(index, types.IntegerLiteral)


def _set_item(array: Any, key: Any, value: Any) -> None:
    array[key] = value


def _extreme(choose: Callable[[Any, Any], Any], *numbers: Any) -> Any:
    """As in Python, the first number stays unless a later one beats it."""
    return functools.reduce(lambda best, number: choose(number, best), numbers)


def define_all() -> None:
    for name in ("add", "sub", "mul", "truediv", "and_", "or_", "xor", "lshift", "rshift"):
        for function in (getattr(operator, name), getattr(operator, f"i{name.rstrip('_')}")):
            _define(function, _has_vector, function)
    for name in ("lt", "le", "eq", "ne", "gt", "ge", "neg", "invert"):
        _define(getattr(operator, name), _has_vector, getattr(operator, name))
    _define(abs, _has_vector, abs)
    _define(min, _are_numbers, functools.partial(_extreme, minimum))
    _define(max, _are_numbers, functools.partial(_extreme, maximum))
    _define(int, _are_numbers, lambda number: number.astype(types.int64))
    _define(float, _are_numbers, lambda number: number.astype(types.float64))
    _define(bool, _are_numbers, lambda number: number.astype(types.boolean))
    _define(len, _is_array, lambda array: array.shape[0])
    _define(operator.getitem, _is_array, operator.getitem)
    _define(operator.getitem, _is_member, operator.getitem)
    _define(operator.setitem, _is_array, _set_item)
    for name in ("shape", "size", "itemsize", "address"):
        expose_attribute(ArrayType, name, resolver_of(operator.attrgetter(name)))


define_all()
