"""What each instruction set spells in its own way: waiting, float modes and dot products."""

from typing import Any

from llvmlite import ir
from numba import types

from nopad.cpu.compiler import target
from nopad.cpu.compiler.numba_internals import alloca
from nopad.cpu.compiler.tracing import Value, VectorType, builder, call_llvm, coerce, traced
from nopad.cpu.simd import shuffle

# Both round to nearest and trap nothing. The second takes denormal numbers for zeros.
EXACT_MODE, FLUSHING_MODE = (0x1F80, 0x9FC0) if target.IS_X86 else (0, 1 << 24)


@traced
def pause() -> None:
    """Tell the core that this thread only waits."""
    if target.IS_X86:
        call_llvm("llvm.x86.sse2.pause", ir.VoidType())
    elif target.IS_ARM:
        call_llvm("llvm.aarch64.isb", ir.VoidType(), ir.IntType(32)(15))


@traced
def float_mode() -> Any:
    """This thread's floating-point mode."""
    if target.IS_X86:
        register = alloca(builder(), ir.IntType(32))
        call_llvm("llvm.x86.sse.stmxcsr", ir.VoidType(), register)
        return Value(types.uint32, builder().load(register)).astype(types.int64)
    if target.IS_ARM:
        return Value(types.int64, call_llvm("llvm.aarch64.get.fpcr", ir.IntType(64)))
    return coerce(0, types.int64)


@traced
def set_float_mode(mode: Any) -> None:
    if target.IS_X86:
        register = alloca(builder(), ir.IntType(32))
        builder().store(coerce(mode, types.uint32).code, register)
        call_llvm("llvm.x86.sse.ldmxcsr", ir.VoidType(), register)
    elif target.IS_ARM:
        call_llvm("llvm.aarch64.set.fpcr", ir.VoidType(), coerce(mode, types.int64).code)


class _BFloat(ir.Type):
    """llvmlite lacks it."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()  # one instance, as types are compared by identity


def has_bfloat16_dot() -> bool:
    if target.IS_ARM:
        return target.VECTOR_BITS == 128 and target.has("bf16")
    return target.VECTOR_BITS == 512 and target.has("avx512bf16")


def dot_bfloat16_pairs(a: Value, b: Value, sums: Value) -> Value:
    """To each lane of `sums`, add both products of the pairs in that lane of `a` and `b`.

    Arm rounds these sums to odd, so their last bits are not those of other processors.
    """
    operands = (builder().bitcast(x.code, ir.VectorType(_BFLOAT, 2 * x.lanes)) for x in (a, b))
    on_arm, on_x86 = "llvm.aarch64.neon.bfdot.v4f32.v8bf16", "llvm.x86.avx512bf16.dpbf16ps.512"
    name = on_arm if target.IS_ARM else on_x86
    return Value(sums.kind, call_llvm(name, sums.code.type, sums.code, *operands))


def has_amx() -> bool:
    return target.VECTOR_BITS == 512 and target.has("amx-int8") and target.has("amx-bf16")


HAS_SIGNED_BYTES = target.IS_ARM
"""Whether both operands of a product of bytes are signed. On x86 the left one is unsigned."""


def has_byte_dot() -> bool:
    """Whether one instruction sums four products of bytes, at the width in use."""
    if target.IS_ARM:  # i8mm's usdot would add no speed, and its smmla needs another layout
        return target.has("dotprod") and target.VECTOR_BITS == 128
    return target.has("avx512vnni") or (target.has("avxvnni") and target.VECTOR_BITS < 512)


# By vector width: the feature, what adds pairs of products of bytes, and what adds pairs of those.
_X86_PAIR_SUMS = {
    128: ("ssse3", "llvm.x86.ssse3.pmadd.ub.sw.128", "llvm.x86.sse2.pmadd.wd"),
    256: ("avx2", "llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    512: ("avx512bw", "llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
}


def dot_byte_quads(a: Value, b: Value, sums: Value) -> Value:
    """To each lane of `sums`, add the four products of the bytes in that lane of `a` and `b`.

    Those of `b` are signed, and within `largest_pair_sum()`.
    """
    count, words = 4 * sums.lanes, sums.code.type
    x, y = (builder().bitcast(v.code, ir.VectorType(ir.IntType(8), count)) for v in (a, b))
    if has_byte_dot():
        if not target.IS_ARM:  # LLVM 20 takes words here, and later ones convert such a call
            x, y = (builder().bitcast(v, words) for v in (x, y))
        on_x86 = f"llvm.x86.avx512.vpdpbusd.{target.VECTOR_BITS}"
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8" if target.IS_ARM else on_x86
        return Value(sums.kind, call_llvm(name, words, sums.code, x, y))
    feature, add_bytes, add_halves = _X86_PAIR_SUMS[target.VECTOR_BITS]
    if target.IS_X86 and target.has(feature):
        halves = ir.VectorType(ir.IntType(16), count // 2)
        pairs = call_llvm(add_bytes, halves, x, y)
        return sums + Value(sums.kind, call_llvm(add_halves, words, pairs, halves(1)))
    left = Value(VectorType(types.int8 if HAS_SIGNED_BYTES else types.uint8, count), x)
    right = Value(VectorType(types.int8, count), y)
    products = (left.astype(types.int16) * right.astype(types.int16)).astype(types.int32)
    return sum((shuffle(products, products, range(i, count, 4)) for i in range(4)), start=sums)


def largest_pair_sum() -> int:
    """Without VNNI, x86 adds two neighbouring products in 16 bits, which hold 255 * 128."""
    return 128 if target.IS_X86 and not has_byte_dot() else 256
