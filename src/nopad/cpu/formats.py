"""The operand formats of the matrix product: floats, bfloat16 in pairs, and int8 in quads.

An operand is an array of words, each of which holds one or more neighbours along the product's
depth. Every format thus has the layout of a float32 operand of less depth, and shares its packing
and its tile. The dtype of the words tells the format.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types

from nopad.cpu import instructions
from nopad.cpu.compiler import target
from nopad.cpu.compiler.numba_internals import ir_type
from nopad.cpu.compiler.tracing import (
    Buffer,
    Value,
    Variable,
    VectorType,
    builder,
    coerce,
    loop,
    traced,
)
from nopad.cpu.jit import routine, serial
from nopad.cpu.simd import (
    Vector,
    any_lane,
    fma,
    from_bits,
    load,
    load_two,
    max_lanes,
    maximum,
    min_lanes,
    minimum,
    shuffle,
    splat,
    store,
    sum_lanes,
    to_bits,
    where,
)
from nopad.tensors.arrays import HostArray

_QUIET_NAN = 0x7FC0

Trailer = Callable[[int], Vector]
"""Reads one of the words that follow a row's or a column's values, in the tile's lanes."""


class Format:
    """Plain floats. The methods that take no NumPy array are traced code."""

    word: Any = None  # the dtype, where it is not that of the values
    per_word = 1
    trailer = 0

    def words(self, depth: Any) -> Any:
        """The length of a row or a column of `depth` values."""
        return (depth + (self.per_word - 1)) // self.per_word + self.trailer

    def is_fused(self) -> bool:
        """Whether `accumulate` is one instruction."""
        return not target.IS_X86 or target.VECTOR_BITS > 128

    def encode_weights(self, matrix: HostArray) -> HostArray:
        """Turn each row, which is to be a column of the right operand, into words."""
        return matrix

    def adopt(self, words: HostArray) -> HostArray:
        """What another processor's `encode_weights` gave, made fit for this one."""
        return words

    def encode_row(self, values: Buffer, out: Buffer) -> Any:
        """The same for the left operand. It may write a vector beyond the last word."""

    def begin(self, start: Callable[[], Vector], row: Trailer, column: Trailer) -> Vector:
        return start()

    def accumulate(self, word: Value, words: Vector, sums: Vector) -> Vector:
        return fma(word, words, sums)

    def finish(
        self, sums: Vector, start: Callable[[], Vector], row: Trailer, column: Trailer
    ) -> Any:
        return sums


class _Pairs(Format):
    """Values are rounded to nearest, ties to even, and summed in float32."""

    word, per_word = np.int32, 2

    def is_fused(self) -> bool:
        return instructions.has_bfloat16_dot()

    def encode_weights(self, matrix: HostArray) -> HostArray:
        bits = matrix.view(np.uint32)
        halves = np.zeros((len(matrix), 2 * self.words(matrix.shape[1])), np.uint16)
        halves[:, : matrix.shape[1]] = np.where(np.isnan(matrix), _QUIET_NAN, _to_bfloat16(bits))
        return halves.view(self.word)

    def encode_row(self, values: Buffer, out: Buffer) -> None:
        count, step = values.size, 2 * values.lanes
        with loop((count + (step - 1)) // step) as number:
            x = load_two(values, number * step, count - number * step)
            store(out, number * values.lanes, _as_words(_halves_of(x).astype(types.int16), out))

    def pair(self, even: Vector, odd: Vector) -> Vector:
        """Words of the right operand, from two rows of its floats."""
        return (_halves_of(even) & 0xFFFF) | (_halves_of(odd) << 16)

    def accumulate(self, word: Value, words: Vector, sums: Vector) -> Vector:
        repeated = coerce(word, words.kind)
        if instructions.has_bfloat16_dot():
            return instructions.dot_bfloat16_pairs(repeated, words, sums)
        # The order of x86's instruction, so that the sums are the same without it.
        sums = fma(from_bits(repeated & -0x10000), from_bits(words & -0x10000), sums)
        return fma(from_bits(repeated << 16), from_bits(words << 16), sums)


def _halves_of(x: Vector) -> Vector:
    return where(x != x, _QUIET_NAN, _to_bfloat16(to_bits(x)))


def _to_bfloat16(bits: Any) -> Any:
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


class _Quads(Format):
    """A value is `scale * (byte - zero)`, with a scale for each row and for each column.

    A row ends with its zero and its scale. A column's zero is 0, so it ends with minus the sum of
    its bytes and its scale. Sums are exact integers until the scales are applied.
    """

    word, per_word, trailer = np.uint32, 4, 2
    MOST_DEPTH = 2**31 // (255 * 127)

    def is_fused(self) -> bool:
        return instructions.has_byte_dot()

    def encode_weights(self, matrix: HostArray) -> HostArray:
        out = np.empty((len(matrix), self.words(matrix.shape[1])), self.word)
        _round_columns(np.ascontiguousarray(matrix), instructions.largest_pair_sum(), out)
        return out

    def adopt(self, words: HostArray) -> HostArray:
        whole = words.view(np.int8)[:, : -4 * self.trailer]
        pairs = np.add(whole[:, ::2], whole[:, 1::2], dtype=np.int16)
        if abs(pairs).max() <= instructions.largest_pair_sum():
            return words
        return self.encode_weights(whole * words[:, -1:].view(np.float32))

    def encode_column(self, values: Buffer, pair_sum: Value, out: Buffer) -> None:
        count, step = values.size, values.lanes
        vectors, partners = (count + (step - 1)) // step, [lane ^ 1 for lane in range(step)]
        # Rounding may add 1 to the sum of a pair. Each is scaled first, so that none can overflow.
        per_pair = splat(1, values) / (pair_sum - 1)
        scales = Variable(splat(np.finfo(np.float32).tiny, values))
        with loop(vectors) as number:
            x = load(values, number * step, count - number * step)
            pairs = abs(x * per_pair + shuffle(x, x, partners) * per_pair)
            scales.value = maximum(maximum(pairs, abs(x) * (1 / 127)), scales.value)
        scale, total = max_lanes(scales.value), Variable(to_bits(splat(0, values)))
        with loop(vectors) as number:
            x = load(values, number * step, count - number * step)
            whole = (x / scale).apply("rint").astype(types.int32)
            total.value -= whole
            at = number * (step // 4)
            store(out, at, _as_words(whole.astype(types.int8), out), out.size - at)
        out[out.size - 2], out[out.size - 1] = sum_lanes(total.value), to_bits(scale)

    def encode_row(self, values: Buffer, out: Buffer, sizes: Buffer | None = None) -> Any:
        """Round `values * sizes`, and return the sum of their squares."""
        count, step = values.size, values.lanes
        vectors = (count + (step - 1)) // step

        def read(number: Value) -> Vector:
            place = number * step, count - number * step
            x = load(values, *place)
            return x if sizes is None else x * load(sizes, *place)

        low, high, nans, squares = (Variable(splat(0, values)) for _ in range(4))
        with loop(vectors) as number:
            x = read(number)
            squares.value = fma(x, x, squares.value)
            low.value, high.value = minimum(x, low.value), maximum(x, high.value)
            nans.value = from_bits(to_bits(nans.value) | to_bits(x - x))  # infinity counts too
        # 254 steps, and the zero rounded up: then no value can round to outside a byte.
        lowest = min_lanes(low.value)
        scale = maximum(max_lanes(high.value) * (1 / 254) - lowest * (1 / 254), 1e-30)
        inverse = 1 / scale
        zero = (-lowest * inverse).apply("ceil") - 128 * instructions.HAS_SIGNED_BYTES
        shift = zero + 1.5 * 2**23  # adding this rounds, and leaves the byte in the low bits
        with loop(vectors) as number:
            quads = _as_words(to_bits(fma(read(number), inverse, shift)).astype(types.int8), out)
            store(out, number * (step // 4), quads)
        out[self.words(count) - 2] = to_bits(shift) - to_bits(coerce(1.5 * 2**23, types.float32))
        out[self.words(count) - 1] = to_bits(where(any_lane(nans.value != 0), np.nan, scale))
        return sum_lanes(squares.value)

    def begin(self, start: Callable[[], Vector], row: Trailer, column: Trailer) -> Vector:
        return (row(0) * column(0)).astype(types.int32)

    def accumulate(self, word: Value, words: Vector, sums: Vector) -> Vector:
        return instructions.dot_byte_quads(coerce(word, words.kind), words, sums)

    def finish(
        self, sums: Vector, start: Callable[[], Vector], row: Trailer, column: Trailer
    ) -> Any:
        return fma(sums.astype(types.float32) * from_bits(column(1)), from_bits(row(1)), start())


def feature_octaves(matrix: HostArray) -> HostArray:
    """The binary logarithm of how large the weights of each input feature are, beside most.

    Training gives a small feature large weights. With the weights divided by their size, and the
    input multiplied, the product is the same, but no feature is lost in another's scale.
    """
    tiny, magnitudes = np.finfo(np.float32).tiny, abs(matrix)
    # Every unit has the same say, however large its own weights are.
    shares = 1 / magnitudes.max(axis=1).clip(tiny)
    octaves = np.log2(np.einsum("u,uf->f", shares, magnitudes).clip(tiny))
    return (octaves - np.median(octaves)).clip(-40, 40)


def feature_sizes(matrix: HostArray) -> HostArray:
    """The same as whole powers of two, by which scaling is exact."""
    return np.exp2(np.rint(feature_octaves(matrix)), dtype=np.float32)


def _as_words(vector: Value, like: Buffer) -> Value:
    kind = VectorType(like.dtype, vector.lanes * vector.dtype.bitwidth // 32)
    return Value(kind, builder().bitcast(vector.code, ir_type(kind)))


FLOAT, BFLOAT16, INT8 = Format(), _Pairs(), _Quads()
FORMATS = {"full": FLOAT, "bfloat16": BFLOAT16, "int8": INT8}
"""By the names that `precision=` takes."""


def check_quantisable(op: str, name: str, weight: HostArray, most_columns: int) -> None:
    if not (fits := abs(weight) <= np.finfo(np.float32).max).all():
        place = np.argwhere(~fits)[0].tolist()
        raise ValueError(
            f"{op}: {name}{place} is {weight[*place]}, but with precision='int8' every weight "
            "must be a finite float32. Check the training."
        )
    if weight.ndim == 2 and weight.shape[1] > most_columns:
        raise ValueError(
            f"{op}: {name} has {weight.shape[1]} columns, but precision='int8' sums at most "
            f"{most_columns} exactly. Use another precision."
        )


@traced
def _round_column(values: Any, pair_sum: Any, out: Any) -> None:
    INT8.encode_column(values, pair_sum, out)


@serial
def _round_columns(matrix: HostArray, pair_sum: int, out: HostArray) -> None:
    for number in range(len(matrix)):
        _round_column(matrix[number], pair_sum, out[number])


def format_of(words: Buffer) -> Format:
    packed = {numba.from_dtype(form.word): form for form in (BFLOAT16, INT8)}
    return packed.get(words.dtype, FLOAT)


@traced
def trailer_of(words: Any) -> int:
    return format_of(words).trailer


@traced
def room_for(depth: Any, like: Any) -> Any:
    """How many words apart to put rows of `depth` values for `encoded`."""
    form = format_of(like)
    return 0 if form is FLOAT else (form.words(depth) + 31) & -16


@traced
def _encode_row(values: Any, out: Any) -> None:
    format_of(out).encode_row(values, out)


@routine
def _encode_rows(rows: Any, count: int, depth: int, out: Any) -> None:
    for row in range(count):
        first = rows.at[row] + rows.shift
        _encode_row(rows.data[first : first + depth], out.data[out.at[row] + out.shift :])


@traced
def encoded(rows: Any, count: Any, depth: Any, room: Any) -> Any:
    """The first `count` of some `Rows` in the format of `room`, and their length in words."""
    form = format_of(room.data)
    if form is FLOAT:
        return rows, depth
    _encode_rows(rows, count, depth, room)
    return room, form.words(depth)
