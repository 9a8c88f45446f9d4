"""Python's operators, NumPy's and torch's protocols, and the methods. All consult the table."""

import numbers
import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from nopad.tensors.array import rules
from nopad.tensors.array.operands import is_dense, is_ragged, unwrap
from nopad.tensors.array.table import METHODS, apply
from nopad.tensors.arrays import is_torch

# `array + r` arrives as a ufunc, which must not touch a tensor: the gradient would be lost.
_OPERATOR_OF = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "power": operator.pow,
    "matmul": operator.matmul,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


def _binary(function: Any, *, reflected: bool = False) -> Callable[[Any, Any], Any]:
    name = function.__name__.rstrip("_")

    def method(self: Any, other: Any) -> Any:
        is_array = is_ragged(other) or is_dense(other) or isinstance(other, (list, tuple))
        if not is_array and not isinstance(other, (int, float, numbers.Number, np.bool_)):
            return NotImplemented  # so `r == None` is False
        return apply(name, function, (other, self) if reflected else (self, other), {})

    return method


def _both_ways(function: Any) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    return _binary(function), _binary(function, reflected=True)


def _unary(function: Any) -> Callable[[Any], Any]:
    name = function.__name__
    return lambda self: apply(name, function, (self,), {}, rules.elementwise)


def _method(name: str) -> Callable[..., Any]:
    def on_values(values: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(values, name)(*args, **kwargs)

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return apply(name, on_values, (self, *args), kwargs)

    method.__name__ = method.__qualname__ = name
    return method


def _refuse_tensors(name: str, args: Any) -> None:
    for arg in args:
        if any(is_torch(x) for x in unwrap(arg if isinstance(arg, (list, tuple)) else [arg])):
            raise TypeError(f"{name}: NumPy's function was given torch values. Use torch's.")


class ArrayProtocols:
    """The array behaviour of `Ragged`. With no in-place operators, `r += s` makes a new one."""

    __slots__ = ()
    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __matmul__, __rmatmul__ = _both_ways(operator.matmul)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    __eq__: Any = _binary(operator.eq)
    __ne__: Any = _binary(operator.ne)
    __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
    __abs__, __invert__ = _unary(operator.abs), _unary(operator.invert)
    __hash__ = object.__hash__

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            "A Ragged is not a dense array. Use r.values for its rows, r.to_padded() for a "
            "rectangle, or nopad.take(table, r) to look rows up."
        )

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        name, function = ufunc.__name__, ufunc
        if method != "__call__":
            return apply(f"{name}.{method}", ufunc, args, kwargs)
        if "where" in kwargs:
            raise TypeError(f"{name}: where= is not supported with a Ragged. Use np.where.")
        if name in _OPERATOR_OF and not kwargs and any(is_torch(x) for x in unwrap(args)):
            function = _OPERATOR_OF[name]
        elif "out" not in kwargs:
            _refuse_tensors(name, args)
        return apply(name, function, args, kwargs, None if ufunc.signature else rules.elementwise)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if (name := function.__name__) in ("shape", "ndim"):
            return getattr(self, name)
        _refuse_tensors(name, args)
        return apply(name, function, args, kwargs)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = f"{function.__name__}".removeprefix("special_")  # Dynamo traces only this spelling
        if "matmul" in name and sys.modules["torch"].compiler.is_dynamo_compiling():
            import nopad.torch_bridge.internals as internals

            internals.keep_order_of_matmul()
        if name == "__rmatmul__":
            name, function, args = "matmul", operator.matmul, args[::-1]
        return apply(name[2:-2] if name.startswith("__") else name, function, args, kwargs or {})

    if TYPE_CHECKING:  # a real `__getattr__` would slow every attribute down

        def __getattr__(self, name: str) -> Callable[..., Any]: ...


for _name in METHODS:
    setattr(ArrayProtocols, _name, _method(_name))
