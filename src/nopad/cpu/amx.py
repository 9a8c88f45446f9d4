"""The matrix product on Intel's AMX, whose eight registers each hold up to 16 rows of 16 words.

It reads the same panels as `gemm`'s tile. Integer sums are the same as there. Sums of bfloat16
round in another order, so AMX takes all of those, and a row's bits still depend on no other row.
"""

from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from nopad.cpu.compiler import target
from nopad.cpu.compiler.numba_internals import alloca
from nopad.cpu.compiler.tracing import (
    Buffer,
    VectorType,
    builder,
    call_llvm,
    coerce,
    loop,
    traced,
    when,
)
from nopad.cpu.formats import BFLOAT16, FLOAT, INT8, format_of, trailer_of
from nopad.cpu.instructions import has_amx
from nopad.cpu.jit import inline, routine
from nopad.cpu.simd import load, prefetch, store
from nopad.tensors.arrays import HostArray

_SIDE = 16
_WIDTH = 2 * _SIDE  # of a panel
_LEFT, _RIGHT = 4, 6  # the first of each operand's two registers. The sums have 0 to 3.
_LEAST_INT8_ROWS = 7  # with fewer, the vector tile is faster
_CACHED_WORDS = 1 << 16  # a larger operand may come from beyond L2, so is fetched a panel ahead


class _Room(NamedTuple):
    sums: HostArray
    left: HostArray  # the last words of each operand, with zeros after them
    right: HostArray


class _Block(NamedTuple):
    """Rows `first` to `last` of a panel of the result, in one or two registers of `height` rows.

    All registers are full, so the two may overlap, and the first may start above `first`, at `top`.
    """

    top: int
    first: int
    last: int
    height: int
    column: int


@traced
def tried(c: Any, start: Any, a: Any, b: Any, rows: Any, depth: Any, columns: Any) -> Any:
    """Do `gemm.multiply` here if this is the place for it, and say whether it was."""
    form = format_of(b)
    if form is FLOAT or not has_amx():
        return False
    if form is BFLOAT16:
        _multiply(c, start, a, b, rows, depth, columns)
        return True
    with when(suits := (rows >= _LEAST_INT8_ROWS) & _are_evenly_spaced(a.at, rows)):
        _multiply(c, start, a, b, rows, depth, columns)
    return suits


@inline
def _are_evenly_spaced(at: HostArray, rows: int) -> bool:
    are_even = True
    for row in range(2, rows):
        are_even &= at[row] - at[row - 1] == at[1] - at[0]
    return are_even


@routine
def _multiply(
    c: Any, start: Any, a: Any, b: HostArray, rows: int, depth: int, columns: Any
) -> None:
    registers, count = (rows - 1) // _SIDE + 1, depth - trailer_of(b)
    height, blocks = (rows - 1) // registers + 1, (registers + 1) // 2
    panels = (columns.last - columns.first) // _WIDTH * columns.blocks
    # Between them, the blocks of a panel fetch the next. A single one keeps memory busy as it is.
    lines = (_WIDTH - 1) // blocks + 1 if blocks > 1 and len(b) > _CACHED_WORDS else 0
    room, upcoming = _begin(height, b), _column_of(0, columns)
    for panel in range(panels):
        column, upcoming = upcoming, _column_of(min(panel + 1, panels - 1), columns)
        if count % _SIDE:
            tail = b[column * depth + (count & -_SIDE) * _WIDTH :]
            for at in range(0, _SIDE * _WIDTH, _SIDE):
                store(room.right, at, load(tail, at, count % _SIDE * _WIDTH - at))
        ahead = upcoming * depth
        for first in range(0, rows, 2 * height):
            top, last = min(first, rows - height), min(first + 2 * height, rows)
            block = _Block(top, first, last, height, column)
            _sum(a, b, depth, block, room, (ahead, lines))
            _finish(c, start, a, b, depth, block, room.sums)
            ahead += lines * (count & -_SIDE)
    _end()


@inline
def _column_of(panel: int, columns: Any) -> int:
    per_block = (columns.last - columns.first) // _WIDTH
    block, place = divmod(
        per_block * columns.blocks - 1 - panel if columns.descending else panel, per_block
    )
    return columns.first + block * columns.block + place * _WIDTH


@traced
def _begin(height: Any, like: Any) -> _Room:
    """Other libraries use these registers too, so each product sets their shapes anew."""
    shapes = _on_stack(types.uint8, 64)
    shapes[:], shapes[0] = 0, 1
    for register in range(8):  # its bytes per row, and its rows
        shapes[16 + 2 * register] = 4 * _SIDE
        shapes[48 + register] = height if register < _RIGHT else _SIDE
    _instruction("ldtilecfg", shapes.data)
    sums = _on_stack(types.int32 if format_of(like) is INT8 else types.float32, _WIDTH * _WIDTH)
    return _Room(sums, *(_on_stack(like.dtype, _WIDTH * _SIDE) for _ in range(2)))


@traced
def _end() -> None:
    """Or every switch of threads would save and restore 8 KB."""
    _instruction("tilerelease")


@traced
def _sum(a: Any, b: Any, depth: Any, block: Any, room: Any, fetch: Any) -> None:
    """Leave a block's sums in `room`. Each step fetches the next so many lines of `b`."""
    count, rows, (ahead, lines) = depth - trailer_of(b), block.last - block.top, fetch
    left, right = a.data[a.at[block.top] + a.shift :], b[block.column * depth :]
    stride, gap = a.at[block.top + (rows > 1)] - a.at[block.top], rows - block.height
    whole = count & -_SIDE
    for high in (1, 2):
        with when((gap > 0) == (high == 2)):
            for register in range(2 * high):
                _instruction("tilezero", register)
            with loop(whole // _SIDE) as k:
                _step(high, left[k * _SIDE :], stride, gap, right[k * _SIDE * _WIDTH :])
                with loop(lines) as line:
                    prefetch(b, ahead + (k * lines + line) * _SIDE, level=2)
            with when(count > whole):
                with loop(rows) as row:
                    store(room.left, row * _SIDE, load(left, row * stride + whole, count - whole))
                _step(high, room.left, _SIDE, gap, room.right)
            for register in range(2 * high):
                at = register // 2 * gap * _WIDTH + register % 2 * _SIDE
                _move("tilestored64", register, room.sums, at, _WIDTH)


def _step(high: int, left: Buffer, stride: Any, gap: Any, right: Buffer) -> None:
    """Add the products of `_SIDE` words. The second left register starts `gap` rows lower."""
    multiply = "tdpbusd" if format_of(right) is INT8 else "tdpbf16ps"
    for down in range(high):
        # This kind of load leaves L1 to the panel, which every block reads.
        _move("tileloaddt164", _LEFT + down, left, down * gap * stride, stride)
        for across in range(2):
            if not down:
                _move("tileloadd64", _RIGHT + across, right, across * _SIDE, _WIDTH)
            _instruction(multiply, 2 * down + across, _LEFT + down, _RIGHT + across)


@traced
def _finish(c: Any, start: Any, a: Any, b: Any, depth: Any, block: Any, sums: Any) -> None:
    form, kind, halves = format_of(b), VectorType(b.dtype, _SIDE), (0, _SIDE)
    ends = [depth - form.trailer + i for i in range(form.trailer)]
    trailers = [[load(b, block.column * depth + k * _WIDTH + at) for k in ends] for at in halves]
    with loop(block.last - block.first) as number:
        row = block.first + number
        own = [coerce(a.data[a.at[row] + a.shift + k], kind) for k in ends]
        given, out = (it.at[row] + it.shift + block.column for it in (start, c))
        for at, trailer in zip(halves, trailers, strict=True):
            needs = partial(load, start.data, given + at), own.__getitem__, trailer.__getitem__
            total = form.begin(*needs) + load(sums, (row - block.top) * _WIDTH + at)
            store(c.data, out + at, form.finish(total, *needs))


def _instruction(name: str, *args: Any) -> None:
    """A number stands for a register."""
    codes = [ir.IntType(8)(arg) if isinstance(arg, int) else arg for arg in args]
    call_llvm(f"llvm.x86.{name}", ir.VoidType(), *codes)


def _move(name: str, register: int, array: Buffer, at: Any, stride: Any) -> None:
    address = builder().bitcast(array.pointer(at, _SIDE), ir.IntType(8).as_pointer())
    _instruction(name, register, address, coerce(4 * stride, types.int64).code)


def _on_stack(dtype: Any, count: int) -> Any:
    slot = alloca(builder(), ir.ArrayType(ir.IntType(dtype.bitwidth), count))
    slot.align = target.CACHE_LINE_BYTES
    return Buffer.at_address(Buffer(dtype, slot, [count]).address, dtype, [count])
