"""Python's objects in kernel code that holds the GIL. An object is its address, and 0 is none.

The functions are CPython's own, with their rules for references.
"""

import ctypes
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from nopad.cpu.compiler.tracing import (
    Buffer,
    Value,
    builder,
    call_address,
    call_llvm,
    traced,
    unwrap,
)

_WORD = ir.IntType(64)
_HEAD = object.__basicsize__  # which ends with the type
_READABLE = 0x101  # NumPy's flags for C-contiguous and aligned


def _words(args: tuple[Any, ...]) -> list[Any]:
    return [unwrap(arg).astype(types.int64).code for arg in args]


def _function(name: str) -> Callable[..., Any]:
    return traced(lambda *args: Value(types.int64, call_llvm(name, _WORD, *_words(args))))


hold, drop, clear_error = map(_function, ("Py_NewRef", "Py_DecRef", "PyErr_Clear"))
new_bytes, as_int = map(_function, ("PyBytes_FromStringAndSize", "PyLong_AsLongLong"))
new_list, list_of = map(_function, ("PyList_New", "PySequence_List"))
list_size, list_item = map(_function, ("PyList_Size", "PyList_GetItem"))
tuple_size, tuple_item = map(_function, ("PyTuple_Size", "PyTuple_GetItem"))
append, set_item = map(_function, ("PyList_Append", "PyList_SetItem"))
call, call_with = map(_function, ("PyObject_CallNoArgs", "PyObject_CallOneArg"))
tuple_of, _get_attribute = map(_function, ("PyList_AsTuple", "PyObject_GetAttr"))


@traced
def call_c(function: Any, *args: Any) -> Any:
    """Call a function of words by its address."""
    return Value(types.int64, call_address(function, _WORD, *_words(args)))


@traced
def borrowed(reference: Any) -> Any:
    """Give up a new reference to an object that something else keeps alive."""
    drop(reference)
    return reference


@traced
def attribute(owner: Any, name: Any) -> Any:
    """One that `owner` stores, borrowed."""
    return borrowed(_get_attribute(owner, name))


@traced
def append_new(items: Any, reference: Any) -> None:
    append(items, reference)
    drop(reference)


def _field(address: Any, offset: int, dtype: Any = types.int64) -> Any:
    pointer = Buffer.at_address(address + offset, dtype, []).data
    return Value(dtype, builder().load(pointer)).astype(types.int64)


@traced
def type_of(item: Any) -> Any:
    return _field(item, _HEAD - 8)


# The rest reads an `ndarray` where NumPy's own macros do.
@traced
def data_of(array: Any) -> Any:
    return _field(array, _HEAD)


@traced
def rank_of(array: Any) -> Any:
    return _field(array, _HEAD + 8, types.int32)


@traced
def size_of(array: Any, axis: Any) -> Any:
    return _field(_field(array, _HEAD + 16), 8 * axis)


@traced
def dtype_code(array: Any) -> Any:
    """The dtype's kind, byte order and number, which tell any two numeric ones apart."""
    return _field(_field(array, _HEAD + 40), _HEAD + 8)


@traced
def holds_integers(array: Any) -> Any:
    return _field(_field(array, _HEAD + 40), _HEAD + 8, types.uint8) == ord("i")


@traced
def is_readable(array: Any) -> Any:
    return _field(array, _HEAD + 48, types.int32) & _READABLE == _READABLE


def addresses_of(objects: Iterable[object]) -> Any:
    """An int64 vector, which keeps them alive."""
    return np.frombuffer(np.fromiter(objects, object), np.int64)


def table_in(capsule: object, name: bytes | None = None) -> Any:
    """The words of the table of C functions that a library exports, or else a `ValueError`."""
    words = ctypes.POINTER(ctypes.c_ssize_t)
    prototype = ctypes.PYFUNCTYPE(words, ctypes.py_object, ctypes.c_char_p)
    return prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
