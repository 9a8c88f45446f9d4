"""The vector operations of kernel code. Vectors also have Python's operators.

A vector fills one register: `lanes(array)` elements. Positions are flat, so for a matrix either
pass a row, `load(matrix[row], column)`, or `load(matrix, row * width + column)`. A trailing `count`
limits an access to that many lanes, so one loop serves the tail too:

    for at in range(0, size, lanes(x)):
        store(y, at, 2 * load(x, at, size - at), size - at)

`like` is an array, a vector or a NumPy scalar type, and stands for its dtype and width.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types

from nopad.cpu.compiler import target
from nopad.cpu.compiler.numba_internals import ir_type
from nopad.cpu.compiler.tracing import (
    Buffer,
    Value,
    Variable,
    VectorType,
    builder,
    call_llvm,
    coerce,
    traced,
    unify,
)

Vector: TypeAlias = Any
_I32 = ir.IntType(32)


def _kind(like: Any) -> VectorType:
    if isinstance(like, Value) and like.is_vector:
        return like.kind
    dtype = like if isinstance(like, types.Type) else like.dtype
    return VectorType(dtype, target.VECTOR_BITS // dtype.bitwidth)


@traced
def lanes(like: Any) -> int:
    return _kind(like).lanes


@traced
def flat(array: Any, size: Any = None) -> Any:
    """An array as a vector, whose size must be given if the array is only an address."""
    return Buffer(array.dtype, array.data, [array.size if size is None else size])


@traced
def splat(value: Any, like: Any) -> Vector:
    return coerce(value, _kind(like))


@traced
def iota(like: Any) -> Vector:
    """0, 1, 2 and so on."""
    kind = _kind(like)
    return Value(kind, ir.Constant(ir_type(kind), list(range(kind.lanes))))


@traced
def lanes_below(count: Any, like: Any) -> Vector:
    """The mask of the first `count` lanes."""
    kind = _kind(like)
    count = minimum(maximum(coerce(count, types.intp), 0), kind.lanes)
    return iota(coerce(0, VectorType(types.int32, kind.lanes))) < count


def _masked(count: Any, width: int, whole: Callable[[], None], part: Callable[[], None]) -> None:
    # Masked accesses are slow on several processors, so only a real tail pays for one.
    is_whole = coerce(count, types.intp) >= width
    with builder().if_else(is_whole.code, likely=True) as (then, otherwise):
        with then:
            whole()
        with otherwise:
            part()


def _load(array: Any, at: Any, width: int, count: Any, fill: Any) -> Value:
    kind, size = VectorType(array.dtype, width), array.dtype.bitwidth // 8
    if count is None:
        return Value(kind, builder().load(_address(array, at, width, kind), align=size))
    result = Variable(fill := coerce(fill, kind))

    def whole() -> None:
        result.value = _load(array, at, width, None, None)

    def part() -> None:
        mask = lanes_below(count, fill)
        args = _address(array, at, count, kind), _I32(size), mask.code, fill.code
        result.value = Value(
            kind, call_llvm(f"llvm.masked.load.{fill.suffix}", fill.code.type, *args)
        )

    _masked(count, width, whole, part)
    return result.value


def _address(array: Any, at: Any, count: Any, kind: VectorType) -> Any:
    return builder().bitcast(array.pointer(at, count), ir_type(kind).as_pointer())


@traced
def load(array: Any, at: Any, count: Any = None, fill: Any = 0) -> Vector:
    """Read a vector. Lanes from `count` on are not read, and hold `fill`."""
    return _load(array, at, array.lanes, count, fill)


@traced
def load_two(array: Any, at: Any, count: Any = None, fill: Any = 0) -> Vector:
    """Read two vectors as one. LLVM interleaves their work, so that neither waits on itself."""
    return _load(array, at, 2 * array.lanes, count, fill)


@traced
def load_four(array: Any, at: Any) -> Vector:
    return _load(array, at, 4 * array.lanes, None, None)


@traced
def add_quarters(vector: Vector) -> Vector:
    """Fold a result of `load_four` to the usual width."""
    size = vector.lanes // 4
    a, b, c, d = (shuffle(vector, vector, range(at, at + size)) for at in range(0, 4 * size, size))
    return (a + b) + (c + d)


@traced
def load_as(like: Any, array: Any, at: Any, count: Any = None, fill: Any = 0) -> Vector:
    """Read as many elements as `like` has lanes, and convert them to its dtype."""
    kind = _kind(like)
    return _load(array, at, kind.lanes, count, fill).astype(kind.dtype)


@traced
def store(array: Any, at: Any, vector: Vector, count: Any = None) -> None:
    """Write a vector, or its first `count` lanes, converted to the dtype of `array`."""
    vector, size = vector.astype(array.dtype), array.dtype.bitwidth // 8

    def whole() -> None:
        builder().store(vector.code, _address(array, at, vector.lanes, vector.kind), align=size)

    def part() -> None:
        mask = lanes_below(count, vector)
        args = vector.code, _address(array, at, count, vector.kind), _I32(size), mask.code
        call_llvm(f"llvm.masked.store.{vector.suffix}", ir.VoidType(), *args)

    if count is None:
        whole()
    else:
        _masked(count, vector.lanes, whole, part)


@traced
def gather(array: Any, base: Any, indices: Any, at: Any, like: Any) -> Vector:
    """Lane i is `array[base + indices[at + i]]`, converted to the dtype of `like`.

    It uses scalar loads, which beat the gather instruction on AMD and on patched Intel chips.
    """
    width = _kind(like).lanes
    kind = VectorType(array.dtype, width)
    code = ir.Constant(ir_type(kind), ir.Undefined)
    for i in range(width):
        element = flat(array)[indices[at + i].astype(types.intp) + base]
        code = builder().insert_element(code, element.code, _I32(i))
    return Value(kind, code).astype(_kind(like).dtype)


@traced
def prefetch(array: Any, at: Any, level: int = 1) -> None:
    """Start loading a line into that level of the cache. `at` may be out of bounds."""
    address = builder().bitcast(array.pointer(at, 0), ir.IntType(8).as_pointer())
    call_llvm("llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(4 - level), _I32(1))


@traced
def convert(vector: Vector, dtype: Any) -> Vector:
    """Convert each lane to `dtype`, a NumPy scalar type or an array, keeping the lane count."""
    return vector.astype(_kind(dtype).dtype)


def _reinterpret(vector: Value, family: str) -> Value:
    kind = vector.kind_with(getattr(types, f"{family}{vector.dtype.bitwidth}"))
    return Value(kind, builder().bitcast(vector.code, ir_type(kind)))


@traced
def to_bits(vector: Vector) -> Vector:
    """Reinterpret floats as signed integers of the same size."""
    return _reinterpret(vector, "int")


@traced
def from_bits(vector: Vector) -> Vector:
    return _reinterpret(vector, "float")


@traced
def where(mask: Any, if_true: Any, if_false: Any) -> Vector:
    """Choose lane by lane, or whole vectors if `mask` is a scalar."""
    if_true, if_false = unify(if_true, if_false)
    return Value(if_true.kind, builder().select(mask.code, if_true.code, if_false.code))


@traced
def fma(a: Any, b: Any, c: Any) -> Vector:
    """`a * b + c`, rounded once where the processor can. Plain `*` and `+` are never fused."""
    a, b, c = unify(a, b, c)
    return a.apply("fmuladd", b, c)


@traced
def maximum(a: Any, b: Any) -> Vector:
    """`a if a > b else b`, in one instruction: a NaN in `b` is kept, and one in `a` is dropped."""
    a, b = unify(a, b)
    return where(a > b, a, b)


@traced
def minimum(a: Any, b: Any) -> Vector:
    """`a if a < b else b`, with NaN as in `maximum`."""
    a, b = unify(a, b)
    return where(a < b, a, b)


@traced
def copysign(magnitude: Vector, sign: Vector) -> Vector:
    return magnitude.apply("copysign", sign)


def shuffle(a: Value, b: Value, order: Sequence[int]) -> Value:
    """Pick lanes of `a` followed by `b`. For traced code only, as `order` must be constant."""
    mask = ir.Constant(ir.VectorType(_I32, len(order)), list(order))
    return Value(VectorType(a.dtype, len(order)), builder().shuffle_vector(a.code, b.code, mask))


@traced
def shift_in(before: Vector, vector: Vector) -> Vector:
    """Move `vector` up a lane, with the last lane of `before` as its first."""
    return shuffle(before, vector, range(vector.lanes - 1, 2 * vector.lanes - 1))


@traced
def lane(vector: Vector, index: Any) -> Any:
    return Value(
        vector.dtype, builder().extract_element(vector.code, coerce(index, types.intp).code)
    )


def each_lane(name: str, vector: Value) -> Value:
    """Call a function of the C library on every lane. For traced code that may be slow."""
    code = vector.code
    for i in range(vector.lanes):
        argument = lane(vector, i).code
        code = builder().insert_element(code, call_llvm(name, argument.type, argument), _I32(i))
    return Value(vector.kind, code)


def _fold(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while vector.lanes > 1:
        half = vector.lanes // 2
        low, high = (shuffle(vector, vector, range(at, at + half)) for at in (0, half))
        vector = combine(low, high)
    return lane(vector, 0)


@traced
def sum_lanes(vector: Vector) -> Any:
    """Add the lanes, in a fixed order."""
    return _fold(vector, lambda a, b: a + b)


@traced
def max_lanes(vector: Vector) -> Any:
    """The largest lane. It may miss a NaN: test `any_lane(vector != vector)` for that."""
    return _fold(vector, maximum)


@traced
def min_lanes(vector: Vector) -> Any:
    return _fold(vector, minimum)


@traced
def mask_bits(mask: Vector) -> Any:
    """The mask as an integer, with lane i as bit i."""
    packed = builder().bitcast(mask.code, ir.IntType(mask.lanes))
    return Value(types.int64, builder().zext(packed, ir.IntType(64)))


@traced
def any_lane(mask: Vector) -> Any:
    return mask_bits(mask) != 0


@traced
def lowest_bit(bits: Any) -> Any:
    """The position of the lowest set bit of a 64-bit integer, or 64."""
    return Value(types.int64, builder().cttz(bits.code, ir.IntType(1)(0)))


@traced
def count_bits(bits: Any) -> Any:
    return bits.apply("ctpop").astype(types.int64)


@traced
def first_lane(mask: Vector) -> Any:
    """The lowest true lane, or 64 if there is none."""
    return lowest_bit(mask_bits(mask))
