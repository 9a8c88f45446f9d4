"""Straight-line SIMD code, written as Python expressions and emitted as LLVM IR.

A `@traced` function runs at compile time, on symbolic `Value` and `Buffer` arguments. Its Python
loops unroll, its `if` chooses by type, and what it computes lands inline in the calling kernel.
That is how register tiles and polynomials are written once for every dtype and vector width.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.registry import cpu_target
from numba.extending import models, register_model

from nopad.cpu import target
from nopad.cpu.jit import Function, expose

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


def ir_type(kind: Any) -> Any:
    return cpu_target.target_context.get_value_type(kind)


def call_llvm(name: str, result: Any, *args: Any) -> Any:
    """Call a function by name, declaring it if need be. All arguments are raw IR."""
    declared = ir.FunctionType(result, [arg.type for arg in args])
    return builder().call(cgutils.get_or_insert_function(builder().module, declared, name), args)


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
    """A C-contiguous array of any rank, addressed by flat position."""

    def __init__(self, kind: Any, code: Any) -> None:
        if kind.layout != "C":
            raise TypingError(f"Vector code needs a contiguous array, not {kind}.")
        context = cpu_target.target_context
        self._array = context.make_array(kind)(context, builder(), code)
        self.dtype = kind.dtype
        self.lanes: int = target.VECTOR_BITS // kind.dtype.bitwidth

    def pointer(self, at: Any, count: Any = 1) -> Any:
        """The address of element `at`, from which `count` elements are about to be accessed."""
        at = coerce(at, types.intp)
        if target.CHECK_BOUNDS:
            count, size = coerce(count, types.intp), Value(types.intp, self._array.nitems)
            with when((count > 0) & ((at < 0) | (at + count > size))):
                cpu_target.target_context.call_conv.return_user_exc(
                    builder(), IndexError, ("vector access is out of bounds",)
                )
        return builder().gep(self._array.data, [at.code])

    def __getitem__(self, at: Any) -> Value:
        return Value(self.dtype, builder().load(self.pointer(at)))

    def __setitem__(self, at: Any, value: Any) -> None:
        builder().store(coerce(value, self.dtype).code, self.pointer(at))


class Variable:
    """A value that changes inside `loop` or `when`. It ends up in a register."""

    def __init__(self, initial: Value) -> None:
        self._kind, self._slot = initial.kind, cgutils.alloca_once(builder(), initial.code.type)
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
    with cgutils.for_range(builder(), coerce(count, types.intp).code) as emitted:
        yield Value(types.intp, emitted.index)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """Emit a run-time branch on a scalar condition."""
    with builder().if_then(condition.code):
        yield


def _wrap(kind: Any, code: Any) -> Any:
    if isinstance(kind, types.Array):
        return Buffer(kind, code)
    if isinstance(kind, types.BaseTuple):
        members = [_wrap(k, builder().extract_value(code, i)) for i, k in enumerate(kind)]
        return kind.instance_class(*members) if hasattr(kind, "instance_class") else tuple(members)
    if isinstance(kind, types.NumberClass):
        return kind.instance_type
    return None if kind == types.none else Value(kind, code)


def _unwrap(result: Any) -> Value:
    context = cpu_target.target_context
    if result is None:
        return Value(types.none, context.get_dummy_value())
    if isinstance(result, tuple):
        members = [_unwrap(member) for member in result]
        kind = types.BaseTuple.from_types([member.kind for member in members])
        return Value(kind, context.make_tuple(builder(), kind, [m.code for m in members]))
    return result if isinstance(result, Value) else coerce(result, types.intp)


def _trace(function: Callable[..., Any], into: Any, kinds: Any, codes: Any) -> Value:
    token = _builder.set(into)
    try:
        return _unwrap(function(*map(_wrap, kinds, codes)))
    finally:
        _builder.reset(token)


def _tracer(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    @functools.cache
    def result_type(kinds: tuple[Any, ...]) -> Any:
        """Learn the type by tracing into a function that is thrown away."""
        context = cpu_target.target_context
        signature = context.call_conv.get_function_type(types.none, ())
        scratch = ir.Function(context.create_module("scratch"), signature, "scratch")
        codes = [ir.Constant(ir_type(kind), ir.Undefined) for kind in kinds]
        return _trace(function, ir.IRBuilder(scratch.append_basic_block()), kinds, codes).kind

    def emit(_context: Any, into: Any, signature: Any, codes: Any) -> Any:
        return _trace(function, into, signature.args, codes).code

    return result_type, emit


def traced(function: Function) -> Function:
    """Make `function` callable from kernel code, as well as from other traced functions."""
    expose(function, *_tracer(function))
    return function


def _expose_operator(function: Callable[..., Any], *patterns: tuple[Any, ...]) -> None:
    result_type, emit = _tracer(function)

    def for_vectors(kinds: tuple[Any, ...]) -> Any:
        return result_type(kinds) if any(isinstance(k, VectorType) for k in kinds) else None

    expose(function, for_vectors, emit, patterns)


for _name in ("add", "sub", "mul", "truediv", "and_", "or_", "xor", "lshift", "rshift"):
    for _function in (getattr(operator, _name), getattr(operator, f"i{_name.rstrip('_')}")):
        _expose_operator(_function, (VectorType, types.Any), (types.Number, VectorType))
for _name in ("lt", "le", "eq", "ne", "gt", "ge"):
    _expose_operator(getattr(operator, _name), (VectorType, types.Any), (types.Number, VectorType))
for _function in (operator.neg, operator.invert, abs):
    _expose_operator(_function, (VectorType,))
