"""Traced code, written as Python expressions and emitted as LLVM IR.

A `@traced` function runs at compile time, on symbolic `Value` and `Buffer` arguments. Its Python
loops unroll, its `if` chooses by type, and what it computes lands inline in the calling kernel.
That is how register tiles and polynomials are written once for every dtype and vector width.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from llvmlite import ir
from numba import TypingError, types
from numba.extending import models, register_model

from nopad.cpu.compiler import numba_internals, target
from nopad.cpu.compiler.numba_internals import (
    OUT_OF_BOUNDS,
    STATUS,
    Kind,
    Resolver,
    alloca,
    ir_type,
)

Function = TypeVar("Function", bound=Callable[..., Any])

_builder: ContextVar[Any] = ContextVar("builder")
builder = _builder.get
"""Returns the IR builder of the trace in progress."""


class VectorType(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(name=f"{dtype}x{lanes}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.lanes))


class ArrayType(types.Type):
    """A C-contiguous array as an address and a shape. Numba's own costs 30 instructions a read."""

    def __init__(self, dtype: Any, ndim: int) -> None:
        self.dtype, self.ndim = dtype, ndim
        super().__init__(name=f"{dtype}[{ndim}]")


@register_model(ArrayType)
class _ArrayModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: ArrayType) -> None:
        data = manager.lookup(kind.dtype).get_data_type().as_pointer()
        super().__init__(manager, kind, ir.LiteralStructType([data, *[ir.IntType(64)] * kind.ndim]))


def call_llvm(name: str, result: Any, *args: Any) -> Any:
    """Call a function by name, declaring it if need be. All arguments are raw IR."""
    declared = ir.FunctionType(result, [arg.type for arg in args])
    return builder().call(numba_internals.declare(builder().module, declared, name), args)


def call_address(address: "Value", result: Any, *args: Any) -> Any:
    """The same by address."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder().call(builder().inttoptr(address.code, kind.as_pointer()), args)


class Value:
    """A scalar or a vector. In arithmetic, a scalar takes the dtype and width of a vector."""

    def __init__(self, kind: Any, code: Any) -> None:
        self.kind, self.code = kind, code
        self.is_vector = isinstance(kind, VectorType)
        self.dtype = kind.dtype if self.is_vector else kind
        self.lanes: int = kind.lanes if self.is_vector else 1
        self.is_float = isinstance(self.dtype, types.Float)

    def kind_with(self, dtype: Any) -> Any:
        """The type of this value's width, with another dtype."""
        return VectorType(dtype, self.lanes) if self.is_vector else dtype

    @property
    def suffix(self) -> str:
        """The type as LLVM spells it in the names of intrinsics."""
        element = f"{'f' if self.is_float else 'i'}{getattr(self.dtype, 'bitwidth', 1)}"
        return f"v{self.lanes}{element}" if self.is_vector else element

    def apply(self, intrinsic: str, *others: "Value") -> "Value":
        codes = [value.code for value in (self, *others)]
        return Value(self.kind, call_llvm(f"llvm.{intrinsic}.{self.suffix}", codes[0].type, *codes))

    def astype(self, dtype: Any) -> "Value":
        """Convert each lane as C does, but with floats out of an integer's range undefined."""
        if dtype == self.dtype:
            return self
        if dtype == types.boolean:
            return self != 0
        signed = getattr(self.dtype, "signed", False)
        widens = getattr(self.dtype, "bitwidth", 1) < dtype.bitwidth
        if isinstance(dtype, types.Float):
            from_integer = "sitofp" if signed else "uitofp"
            instruction = ("fpext" if widens else "fptrunc") if self.is_float else from_integer
        elif self.is_float:
            instruction = "fptosi"
        else:
            instruction = ("sext" if signed else "zext") if widens else "trunc"
        kind = self.kind_with(dtype)
        return Value(kind, getattr(builder(), instruction)(self.code, ir_type(kind)))

    def __bool__(self) -> bool:
        raise TypingError("A traced value is unknown at compile time: use `where` or `when`.")

    def __neg__(self) -> "Value":
        return Value(self.kind, (builder().fneg if self.is_float else builder().neg)(self.code))

    def __abs__(self) -> "Value":
        return self.apply("fabs") if self.is_float else self.apply("smax", -self)

    def __invert__(self) -> "Value":
        return self ^ (True if self.dtype == types.boolean else -1)

    def __floordiv__(self, divisor: Any) -> "Value":
        """For a positive divisor."""
        below = (self < 0).astype(self.dtype)
        return (self + below)._arithmetic(divisor, "", "sdiv", False) - below

    def _arithmetic(self, other: Any, on_floats: str, on_integers: str, swap: bool) -> "Value":
        left, right = unify(other, self) if swap else unify(self, other)
        instruction = on_floats if left.is_float else on_integers
        if not instruction:
            raise TypingError(f"{on_floats or on_integers} is not defined for {left.kind}.")
        return Value(left.kind, getattr(builder(), instruction)(left.code, right.code))

    def _compare(self, other: Any, relation: str) -> "Value":
        left, right = unify(self, other)
        if left.is_float:  # as in IEEE 754, NaN satisfies != and nothing else
            compare = builder().fcmp_unordered if relation == "!=" else builder().fcmp_ordered
        else:
            signed = getattr(left.dtype, "signed", False)
            compare = builder().icmp_signed if signed else builder().icmp_unsigned
        return Value(left.kind_with(types.boolean), compare(relation, left.code, right.code))

    @staticmethod
    def _binary(on_floats: str, on_integers: str, swap: bool = False) -> Callable[..., "Value"]:
        return lambda self, other: self._arithmetic(other, on_floats, on_integers, swap)

    @staticmethod
    def _relation(relation: str) -> Callable[..., Any]:
        return lambda self, other: self._compare(other, relation)

    __add__, __radd__ = _binary("fadd", "add"), _binary("fadd", "add", True)
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", True)
    __mul__, __rmul__ = _binary("fmul", "mul"), _binary("fmul", "mul", True)
    __truediv__, __rtruediv__ = _binary("fdiv", ""), _binary("fdiv", "", True)
    __and__, __rand__ = _binary("", "and_"), _binary("", "and_", True)
    __or__, __ror__ = _binary("", "or_"), _binary("", "or_", True)
    __xor__, __rxor__ = _binary("", "xor"), _binary("", "xor", True)
    __lshift__, __rshift__ = _binary("", "shl"), _binary("", "lshr")  # >> shifts in zeros
    __lt__, __le__, __eq__ = _relation("<"), _relation("<="), _relation("==")
    __gt__, __ge__, __ne__ = _relation(">"), _relation(">="), _relation("!=")


def coerce(value: Any, kind: Any) -> Value:
    """Convert a Python number or a scalar to `kind`, repeating it across a vector's lanes."""
    if not isinstance(value, Value):
        is_vector = isinstance(kind, VectorType)
        number = float(value) if isinstance(getattr(kind, "dtype", kind), types.Float) else value
        return Value(
            kind, ir.Constant(ir_type(kind), [number] * kind.lanes if is_vector else number)
        )
    if value.kind == kind:
        return value
    if value.is_vector:
        raise TypingError(f"Cannot mix {value.kind} with {kind}: use `convert`.")
    if not isinstance(kind, VectorType):
        return value.astype(kind)
    lane, vector = ir.IntType(32), ir.Constant(ir_type(kind), ir.Undefined)
    vector = builder().insert_element(vector, value.astype(kind.dtype).code, lane(0))
    zeros = ir.Constant(ir.VectorType(lane, kind.lanes), None)
    return Value(kind, builder().shuffle_vector(vector, vector, zeros))


def unify(*operands: Any) -> list[Value]:
    """Give all operands one type: a vector's, else a float's, else the widest."""
    lead = max(
        (operand for operand in operands if isinstance(operand, Value)),
        key=lambda value: (value.is_vector, value.is_float, getattr(value.dtype, "bitwidth", 1)),
    )
    return [coerce(operand, lead.kind) for operand in operands]


class Buffer:
    """A C-contiguous array. It is indexed as in NumPy, but never from the end, nor in steps."""

    def __init__(self, dtype: Kind, data: Any, shape: Sequence[Any]) -> None:
        self.dtype, self.data = dtype, data
        self.shape = tuple(coerce(size, types.intp) for size in shape)
        self.itemsize: int = getattr(dtype, "bitwidth", 8) // 8
        self.lanes: int = target.VECTOR_BYTES // self.itemsize

    @staticmethod
    def at_address(address: Value, dtype: Kind, shape: Sequence[Any]) -> "Buffer":
        pointer = ir_type(ArrayType(dtype, 1)).elements[0]
        return Buffer(dtype, builder().inttoptr(address.code, pointer), shape)

    @property
    def address(self) -> Value:
        return Value(types.intp, builder().ptrtoint(self.data, ir.IntType(64)))

    @property
    def size(self) -> Value:
        return math.prod(self.shape[1:], start=self.shape[0])

    def pointer(self, at: Any, count: Any = 1) -> Any:
        """The address of flat position `at`, from which `count` elements are about to be used."""
        at = coerce(at, types.intp)
        if target.CHECK_BOUNDS:
            count = coerce(count, types.intp)
            _check_bounds((count > 0) & ((at < 0) | (at + count > self.size)))
        return builder().gep(self.data, [at.code])

    def _locate(self, key: Any) -> tuple[Any, tuple[Value, ...]]:
        """The address and the shape of a part."""
        keys = key if isinstance(key, tuple) else (key,)
        at: Any = None
        kept: tuple[Value, ...] = ()
        for index, size in zip(keys, self.shape[: len(keys)], strict=True):
            if kept:
                raise TypingError("Only the last index may be a slice.")
            if isinstance(index, slice):
                end = (
                    size
                    if index.stop is None
                    else size.apply("smin", coerce(index.stop, size.kind))
                )
                index = coerce(0 if index.start is None else index.start, types.intp)
                kept = ((end - index).apply("smax", coerce(0, types.intp)),)
            if getattr(index, "is_float", False):
                raise TypingError("An index is a float. Is its name also used for one?")
            index = coerce(index, types.intp)
            if target.CHECK_BOUNDS:
                _check_bounds((index < 0) | (end < 0 if kept else index >= size))
            at = index if at is None else at * size + index
        rest = self.shape[len(keys) :]
        return self.pointer(math.prod(rest, start=at), 0), (*kept, *rest)

    def __getitem__(self, key: Any) -> Any:
        pointer, shape = self._locate(key)
        if shape:
            return Buffer(self.dtype, pointer, shape)
        stored = types.uint8 if self.dtype == types.boolean else self.dtype
        return Value(stored, builder().load(pointer)).astype(self.dtype)

    def __setitem__(self, key: Any, value: Any) -> None:
        """Set an element, or fill a part with one number."""
        pointer, shape = self._locate(key)
        value = coerce(value, self.dtype)
        stored = value.astype(types.uint8) if self.dtype == types.boolean else value
        if not shape:
            builder().store(stored.code, pointer)
            return
        with loop(math.prod(shape)) as at:
            builder().store(stored.code, builder().gep(pointer, [at.code]))


def _check_bounds(is_outside: Value) -> None:
    stop_if(is_outside, coerce(OUT_OF_BOUNDS, types.int32))


def stop_if(condition: Value, status: Value) -> None:
    """Return `status` from the function being written, and so from each of its callers."""
    with builder().if_then(condition.code, likely=False):
        builder().ret(status.astype(types.int32).code)


class Variable:
    """A value that changes inside `loop` or `when`. It ends up in a register."""

    def __init__(self, initial: Value) -> None:
        self._kind, self._slot = initial.kind, alloca(builder(), initial.code.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._kind, builder().load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        builder().store(coerce(value, self._kind).code, self._slot)


@contextmanager
def loop(count: Any) -> Iterator[Value]:
    """Emit a run-time loop over `range(count)`."""
    with numba_internals.for_range(builder(), coerce(count, types.intp).code) as emitted:
        yield Value(types.intp, emitted.index)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """Emit a run-time branch on a scalar condition."""
    with builder().if_then(condition.code):
        yield


def wrap(kind: Kind, code: Any) -> Any:
    """What traced code sees of a value of kernel code."""
    if isinstance(kind, ArrayType):
        data, *shape = (builder().extract_value(code, i) for i in range(1 + kind.ndim))
        return Buffer(kind.dtype, data, [Value(types.intp, size) for size in shape])
    if isinstance(kind, types.BaseTuple):
        members = [wrap(k, builder().extract_value(code, i)) for i, k in enumerate(kind)]
        return kind.instance_class(*members) if hasattr(kind, "instance_class") else tuple(members)
    if isinstance(kind, types.SliceType):
        if kind.has_step:
            raise TypingError("A slice must have no step.")
        return slice(*(Value(types.intp, builder().extract_value(code, i)) for i in range(2)))
    if isinstance(kind, types.NumberClass):
        return kind.instance_type
    if isinstance(kind, types.Function):
        return kind.typing_key
    if isinstance(kind, types.IntegerLiteral):
        return kind.literal_value
    return None if kind == types.none else Value(kind, code)


def unwrap(result: Any) -> Value:
    """The reverse of `wrap`."""
    if isinstance(result, Value):
        return result
    if isinstance(result, Buffer):
        kind = ArrayType(result.dtype, len(result.shape))
        parts = [result.data, *(size.code for size in result.shape)]
    elif isinstance(result, tuple):
        members = [unwrap(member) for member in result]
        kind = types.BaseTuple.from_types([member.kind for member in members], type(result))
        parts = [member.code for member in members]
    elif result is None or callable(result):
        kind = types.none if result is None else numba_internals.kind_of_function(result)
        return Value(kind, ir_type(kind)(None))
    else:
        kinds = {bool: types.boolean, int: types.intp, float: types.float64}
        return coerce(result, kinds[type(result)])
    code = ir_type(kind)(ir.Undefined)
    for i, part in enumerate(parts):
        code = builder().insert_value(code, part, i)
    return Value(kind, code)


@contextmanager
def writing(into: Any) -> Iterator[None]:
    """Trace into the given builder, or into the body of the given function."""
    is_function = isinstance(into, ir.Function)
    token = _builder.set(ir.IRBuilder(into.append_basic_block()) if is_function else into)
    try:
        yield
    finally:
        _builder.reset(token)


def is_tracing() -> bool:
    return _builder.get(None) is not None


def resolver_of(function: Callable[..., Any]) -> Resolver:
    @functools.cache
    def resolve(kinds: tuple[Kind, ...]) -> Any:
        def emit(into: Any, codes: Sequence[Any]) -> Any:
            with writing(into):
                return unwrap(function(*map(wrap, kinds, codes))).code

        if getattr(function, "__annotations__", {}).get("return", ...) is None:
            return types.none, emit
        # The type is learnt by tracing into a function that is thrown away.
        with writing(ir.Function(ir.Module(), ir.FunctionType(STATUS, []), "scratch")):
            args = [wrap(kind, ir_type(kind)(ir.Undefined)) for kind in kinds]
            return unwrap(function(*args)).kind, emit

    return resolve


def traced(function: Function) -> Function:
    """Make `function` callable from kernel code, as well as from other traced functions."""
    numba_internals.expose(function, resolver_of(function))
    return function


@traced
def on_stack(count: Any) -> Any:
    """Words that last until the function being written returns."""
    return Buffer(types.int64, builder().alloca(ir.IntType(64), count.code), [count])
