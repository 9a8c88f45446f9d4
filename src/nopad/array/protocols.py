"""Python's operators, and NumPy's and torch's protocols. Loading this adds them to `Ragged`."""

import ctypes
import operator
from collections.abc import Callable
from typing import Any, TypeVar

from nopad.array.members import ArrayMembers, members_of
from nopad.array.operands import is_dense, is_number, values_of
from nopad.array.rules import Function, elementwise, matmul
from nopad.array.table import NUMPY_RULES, RULES, apply
from nopad.tensors.arrays import ArrayT, is_torch
from nopad.tensors.ragged import Ragged

_RaggedT = TypeVar("_RaggedT")
_SEQUENCE_ITEM_SLOT = 44  # Py_sq_item, in CPython's stable interface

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


def _binary(function: Function, *, reflected: bool = False) -> Callable[[_RaggedT, Any], _RaggedT]:
    op = function.__name__.rstrip("_")
    rule: Function = matmul if op == "matmul" else elementwise

    def method(self: Any, other: Any) -> Any:
        if isinstance(other, (Ragged, list, tuple)) or is_number(other) or is_dense(other):
            return rule(op, function, other, self) if reflected else rule(op, function, self, other)
        return NotImplemented  # so `r == None` is False

    return method


def _reflected(function: Function) -> Callable[[_RaggedT, Any], _RaggedT]:
    return _binary(function, reflected=True)


def _unary(function: Function) -> Callable[[_RaggedT], _RaggedT]:
    op = function.__name__
    return lambda self: elementwise(op, function, self)


def _refuse_tensors(op: str, args: Any) -> None:
    for arg in args:
        if any(is_torch(values_of(it)) for it in (arg if isinstance(arg, list | tuple) else [arg])):
            raise TypeError(f"{op}: NumPy's function was given torch values. Use torch's.")


class ArrayProtocols(ArrayMembers[ArrayT]):
    """With no in-place operators, `r += s` makes a new `Ragged`."""

    __add__, __radd__ = _binary(operator.add), _reflected(operator.add)
    __sub__, __rsub__ = _binary(operator.sub), _reflected(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul), _reflected(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _reflected(operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv), _reflected(operator.floordiv)
    __mod__, __rmod__ = _binary(operator.mod), _reflected(operator.mod)
    __pow__, __rpow__ = _binary(operator.pow), _reflected(operator.pow)
    __matmul__, __rmatmul__ = _binary(operator.matmul), _reflected(operator.matmul)
    __and__, __rand__ = _binary(operator.and_), _reflected(operator.and_)
    __or__, __ror__ = _binary(operator.or_), _reflected(operator.or_)
    __xor__, __rxor__ = _binary(operator.xor), _reflected(operator.xor)
    __lshift__, __rlshift__ = _binary(operator.lshift), _reflected(operator.lshift)
    __rshift__, __rrshift__ = _binary(operator.rshift), _reflected(operator.rshift)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)  # type: ignore[assignment]
    __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
    __abs__, __invert__ = _unary(operator.abs), _unary(operator.invert)
    __hash__ = object.__hash__

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            "A Ragged is not a dense array. Use r.values for its rows, r.to_padded() for a "
            "rectangle, or nopad.take(table, r) to look rows up."
        )

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        op, function = ufunc.__name__, ufunc
        if method != "__call__":
            return apply(None, f"{op}.{method}", ufunc, (*args, self), kwargs)
        if "where" in kwargs:
            raise TypeError(f"{op}: where= is not supported with a Ragged. Use np.where.")
        if op in _OPERATOR_OF and not kwargs and any(is_torch(values_of(it)) for it in args):
            function = _OPERATOR_OF[op]
        elif "out" not in kwargs:
            _refuse_tensors(op, args)
        return apply(RULES.get(op) if ufunc.signature else elementwise, op, function, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if (op := function.__name__) in ("shape", "ndim"):
            return getattr(self, op)
        if op.endswith("_like") and kwargs.get("shape") is not None:
            raise TypeError(f"{op}: with a Ragged, the result has its shape. Leave shape= out.")
        if op == "size" and len(args) + len(kwargs) > 1:
            raise TypeError(f"{op}: a Ragged has its sizes in r.shape and r.lengths.")
        _refuse_tensors(op, args)
        return apply(NUMPY_RULES.get(op), op, function, args, kwargs)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        op = f"{function.__name__}"  # Dynamo traces only this spelling
        if op not in RULES:
            op = op[2:-2] if op.startswith("__") else op.removeprefix("special_")
        return apply(RULES.get(op), op, function, args, kwargs or {})


def _be_no_sequence(kind: type) -> None:
    """Have C code see a class as it sees a tensor: it can be indexed, yet is no sequence.

    Before torch looks for `__torch_function__`, it unpacks a short sequence in `tensor[ids]` into
    an index for each axis. Python fills the slot that marks a sequence in any class that has
    `__getitem__`, and offers no way to leave it empty, so we find it by its value and clear it.
    """
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    marker = get_slot(("PyType_GetSlot", ctypes.pythonapi))(kind, _SEQUENCE_ITEM_SLOT)
    count = type.__basicsize__ // ctypes.sizeof(ctypes.c_void_p)
    slots = (ctypes.c_void_p * count).from_address(id(kind))
    if marker is not None:
        slots[list(slots).index(marker)] = None


def _on_subclass(kind: Any, **options: Any) -> None:
    super(Ragged, kind).__init_subclass__(**options)
    _be_no_sequence(kind)


for _name, _member in members_of(ArrayProtocols).items():
    setattr(Ragged, _name, _member)
Ragged.__init_subclass__ = classmethod(_on_subclass)  # type: ignore[assignment, method-assign]
_be_no_sequence(Ragged)
