"""Crossing between Python and compiled code, in both directions, through CPython's C API."""

import ctypes
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import types

from nopad.cpu.compiler.numba_internals import OUT_OF_BOUNDS, STATUS, Kind, alloca, function_type
from nopad.cpu.compiler.objects import data_of, size_of
from nopad.cpu.compiler.tracing import (
    ArrayType,
    Buffer,
    Value,
    Variable,
    builder,
    call_llvm,
    coerce,
    traced,
    unwrap,
    when,
    writing,
)
from nopad.cpu.instructions import float_mode, set_float_mode

_OBJECT = ir.IntType(8).as_pointer()
_WORD = ir.IntType(64)
_ONE_ARGUMENT = 8  # METH_O

llvm.add_symbol("nopad_none", id(None))
llvm.add_symbol("nopad_index_error", id(IndexError))


class _Definition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def kind_of(value: Any) -> Kind:
    """The type of an argument in kernel code."""
    if isinstance(value, np.ndarray):
        if not (value.flags.c_contiguous and value.flags.aligned and value.dtype.isnative):
            raise TypeError("Kernels take aligned, C-contiguous arrays. Use to_host.")
        return ArrayType(numba.from_dtype(value.dtype), value.ndim)
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([kind_of(member) for member in value], type(value))
    if isinstance(value, bool | np.bool_):
        return types.boolean
    if isinstance(value, int | np.integer):
        return types.int64
    if isinstance(value, float | np.floating):
        return types.float64
    if value is None:
        return types.none
    raise TypeError(f"Kernels take arrays, numbers, None and tuples, not {type(value).__name__}.")


def write_entry(symbol: str, callee: str, result: Kind, kinds: tuple[Kind, ...]) -> ir.Module:
    """Define `symbol`, which takes a Python tuple, and calls `callee` on it without the GIL.

    However that ends, the thread gets its floating-point mode back.
    """
    module, entry, function = _declare(symbol, callee, result, kinds)
    with writing(entry):
        args = [unwrap(arg).code for arg in _read(types.Tuple(kinds), entry.args[1])]
        _leave_on_python_error()  # an integer did not fit
        returned = alloca(builder(), function.args[0].type.pointee)
        thread = call_llvm("PyEval_SaveThread", _OBJECT)
        mode = float_mode()
        status = Value(types.int32, builder().call(function, [returned, *args]))
        set_float_mode(mode)
        call_llvm("PyEval_RestoreThread", ir.VoidType(), thread)
        with when(status == OUT_OF_BOUNDS):
            error = ir.GlobalVariable(module, _OBJECT.pointee, "nopad_index_error")
            call_llvm("PyErr_SetString", ir.VoidType(), error, _text("index is out of bounds"))
        _leave_on_python_error()
        builder().ret(_box(result, builder().load(returned)))
    return module


def write_method(symbol: str, callee: str, result: Kind, kinds: tuple[Kind, ...]) -> ir.Module:
    """The same with the GIL: `callee(bound, address)` returns the address of a new object."""
    module, entry, function = _declare(symbol, callee, result, kinds)
    with writing(entry):
        bound, returned = _read(kinds[0], entry.args[0]), alloca(builder(), _WORD)
        builder().call(function, [returned, unwrap(bound).code, _address(entry.args[1]).code])
        made = builder().inttoptr(builder().load(returned), _OBJECT)
        _leave_on_python_error(made)
        builder().ret(made)
    return module


def _declare(symbol: str, callee: str, result: Kind, kinds: tuple[Kind, ...]) -> tuple[Any, ...]:
    module = ir.Module(symbol)
    entry = ir.Function(module, ir.FunctionType(_OBJECT, [_OBJECT, _OBJECT]), symbol)
    return module, entry, ir.Function(module, function_type(result, kinds), callee)


def as_builtin(address: int, bound: object = None) -> Callable[[Any], Any]:
    """What either of those wrote, as a function. A call through ctypes takes thrice as long."""
    definition = _Definition(b"kernel", address, _ONE_ARGUMENT)
    # Never freed: the function points to it, and may outlive every module as Python shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return new(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.byref(definition), bound, None)


def _leave_on_python_error(*references: Any) -> None:
    error = call_llvm("PyErr_Occurred", _OBJECT)
    with builder().if_then(builder().icmp_unsigned("!=", error, _OBJECT(None)), likely=False):
        for reference in references:
            call_llvm("Py_DecRef", ir.VoidType(), reference)
        builder().ret(_OBJECT(None))


def _read(kind: Kind, given: Any) -> Any:
    if isinstance(kind, ArrayType):
        array = _address(given)
        shape = [size_of(array, axis) for axis in range(kind.ndim)]
        return Buffer.at_address(data_of(array), kind.dtype, shape)
    if isinstance(kind, types.BaseTuple):
        members = [
            _read(member, call_llvm("PyTuple_GetItem", _OBJECT, given, _WORD(i)))
            for i, member in enumerate(kind)
        ]
        return kind.instance_class(*members) if hasattr(kind, "instance_class") else tuple(members)
    if kind == types.boolean:
        return Value(types.int32, call_llvm("PyObject_IsTrue", STATUS, given)) != 0
    if kind == types.int64:
        return Value(kind, call_llvm("PyLong_AsLongLong", _WORD, given))
    if kind == types.float64:
        return Value(kind, call_llvm("PyFloat_AsDouble", ir.DoubleType(), given))
    return None


def _address(given: Any) -> Value:
    return Value(types.int64, builder().ptrtoint(given, _WORD))


def _box(kind: Kind, code: Any) -> Any:
    """A new reference to None, a number or a tuple of numbers."""
    if isinstance(kind, types.BaseTuple):
        boxed = call_llvm("PyTuple_New", _OBJECT, _WORD(len(kind)))
        for i, member in enumerate(kind):
            item = _box(member, builder().extract_value(code, i))
            call_llvm("PyTuple_SetItem", STATUS, boxed, _WORD(i), item)
        return boxed
    if kind == types.none:
        none = ir.GlobalVariable(builder().module, _OBJECT.pointee, "nopad_none")
        return call_llvm("Py_NewRef", _OBJECT, none)
    number = Value(types.unliteral(kind), code)
    if number.is_float:
        return call_llvm("PyFloat_FromDouble", _OBJECT, number.astype(types.float64).code)
    return call_llvm("PyLong_FromLongLong", _OBJECT, number.astype(types.int64).code)


def _text(text: str) -> Any:
    kind = ir.ArrayType(ir.IntType(8), len(text) + 1)
    variable = ir.GlobalVariable(builder().module, kind, builder().module.get_unique_name("text"))
    variable.initializer, variable.linkage = kind(bytearray(f"{text}\0", "ascii")), "private"
    return variable


@traced
def call_python(function: Any, argument: Any) -> Any:
    """Call `function(argument)`, and return its natural number, or -1 if it raised.

    Only the thread that entered from Python may do so, since the exception waits in its state.
    """
    lock = call_llvm("PyGILState_Ensure", STATUS)
    boxed = _box(types.float64, coerce(argument, types.float64).code)
    callee = builder().inttoptr(function.code, _OBJECT)
    returned = call_llvm("PyObject_CallOneArg", _OBJECT, callee, boxed)
    answer = Variable(coerce(-1, types.int64))
    with builder().if_then(builder().icmp_unsigned("!=", returned, _OBJECT(None))):
        answer.value = _read(types.int64, returned)
    for reference in (boxed, returned):
        call_llvm("Py_DecRef", ir.VoidType(), reference)
    call_llvm("PyGILState_Release", ir.VoidType(), lock)
    return answer.value
