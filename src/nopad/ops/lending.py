"""The look at a call's arguments: their kind, and each tensor's memory as a NumPy array.

In Python it would take longer than a small batch's whole kernel. So it is compiled, and works on
the addresses of objects.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy._core import multiarray

from nopad import torch_bridge as bridge
from nopad.cpu.compiler import objects as py
from nopad.cpu.compiler.tracing import Buffer, on_stack, traced
from nopad.cpu.compiler.units import Method
from nopad.cpu.jit import inline
from nopad.tensors.arrays import HostArray
from nopad.tensors.ragged import Ragged, shape_of
from nopad.tensors.shape import Shape
from nopad.torch_bridge.forms import uncompiled

Lend = Callable[[Sequence[Any]], list[Any]]
"""Returns the parts of some arguments, followed by their kind.

The parts are the arguments, with each tensor or `Ragged` as its array, and then each `Shape`. An
array does not keep its tensor alive. What kernels cannot read as it is becomes None, as does the
kind then.

A kind is the options, and the arrays' types, dtypes and shapes. Of what changes from batch to
batch, which is rows, innermost sequences and the sizes of an array of integers, it tells only which
are equal. It ends with whether a gradient is wanted.
"""

_NEW_ARRAY, _DESCRIBE_TENSOR = 93, 5  # in the tables of NumPy and of DLPack
_DLPACK_VERSION, _HOST = 1, 1
_DLPACK_DTYPES = {0: "i1 i2 i4 i8", 1: "u1", 2: "f4 f8", 6: "?"}  # by type code
_WRITABLE = 0x400  # NumPy's flag
_ANYWHERE, _ABOVE_ANY_OFFSET = 64, 1 << 40  # addresses
_MOST_WORDS = 1024  # of a kind; a layer of an LSTM takes 24 in each direction


def _shape_now(ragged: Ragged) -> Shape | None:
    with contextlib.suppress(ValueError):  # the checks will raise it, with the argument's name
        return shape_of("", "", ragged)
    return None


class _Known(NamedTuple):
    """What the compiled code compares with, calls, or asks an object for. It gets the addresses.

    No default may be nopad's own: the kernel cache's key would take in all that it reaches.
    """

    ragged: Any
    shape_now: Any
    tensor: Any = None
    parameter: Any = None
    is_neg: Any = None
    storage_offset: Any = None
    is_grad_enabled: Any = None
    none: Any = None
    true: Any = True
    false: Any = False
    boolean: Any = bool
    integer: Any = int
    real: Any = float
    text: Any = str
    tuple_type: Any = tuple
    array: Any = np.ndarray
    requires_grad: Any = "requires_grad"
    values: Any = "_values"
    lod: Any = "_lod"
    shape: Any = "_shape"
    offsets_tensor: Any = "tensor"
    rows: Any = "rows"
    sequences: Any = "sequences"


class _Exchange(NamedTuple):
    functions: Any  # DLPack's that describes a tensor, or 0, and NumPy's that makes an array
    dtypes: Any  # NumPy's number for each of DLPack's type codes and sizes in bytes, or -1


@functools.cache
@uncompiled
def lender(has_torch: bool) -> Lend:
    capsule, *of_torch = bridge.eager.find_exchange() if has_torch else [None]
    new_array = py.table_in(multiarray._ARRAY_API)[_NEW_ARRAY]
    dtypes = np.full((max(_DLPACK_DTYPES) + 1, 9), -1, np.int64)
    for code, names in _DLPACK_DTYPES.items():
        for dtype in map(np.dtype, names.split()):
            dtypes[code, dtype.itemsize] = dtype.num
    exchange = _Exchange(np.array([_describer_in(capsule), new_array]), dtypes)
    return _lend.bound_to((py.addresses_of(_Known(Ragged, _shape_now, *of_torch)), exchange))


def _describer_in(capsule: object) -> int:
    """Without a table of DLPack's that we know, no tensor is lent, and each call is checked."""
    try:
        table = py.table_in(capsule, b"dlpack_exchange_api")
    except ValueError:
        return 0
    return table[_DESCRIBE_TENSOR] if table[0] & 0xFFFFFFFF == _DLPACK_VERSION else 0


@traced
def _named(addresses: Any) -> _Known:
    return _Known(*(addresses[at] for at in range(len(_Known._fields))))


@inline
def _push(stack: HostArray, word: int) -> None:
    """A stack begins with its height, which goes on rising when it is full."""
    stack[0] += 1
    stack[min(stack[0], len(stack) - 1)] = word


@Method
def _lend(bound: tuple[HostArray, _Exchange], given: int) -> int:
    """A kind is a tuple: the options, then as bytes the `words` that tell of types and sizes."""
    known, exchange = _named(bound[0]), bound[1]
    parts, kind = py.list_of(given), py.new_list(0)
    words, sizes = on_stack(_MOST_WORDS), on_stack(_MOST_WORDS)
    words[0] = sizes[0] = 0
    has_kind, trains = True, False
    for at in range(py.list_size(parts)):
        part, shape, array = py.list_item(parts, at), 0, 0
        if _is_option(known, part, words):
            py.append(kind, part)
            continue
        if py.type_of(part) == known.ragged:
            shape = _shape_of(known, part)
            if not shape:  # an exception is pending, such as Ctrl-C's
                has_kind = trains = False
                break
            py.append_new(parts, shape)
            part = py.attribute(part, known.values)
            _push(words, py.type_of(part))
        if (py.type_of(part) == known.tensor) | (py.type_of(part) == known.parameter):
            trains = trains or py.attribute(part, known.requires_grad) == known.true
            array = _view(known, exchange, part)
            if not array:
                py.clear_error()  # the checks will say what is wrong with it
        elif py.type_of(part) == known.array and py.is_readable(part):
            array = py.hold(part)
        has_kind &= array != 0 and shape != known.none and _note(known, array, shape, words, sizes)
        py.set_item(parts, at, array if array else py.hold(known.none))
    if has_kind and words[0] < len(words):
        py.append_new(kind, py.new_bytes(words.address, words.itemsize * (1 + words[0])))
        py.append(kind, py.borrowed(py.call(known.is_grad_enabled)) if trains else known.false)
        py.append_new(parts, py.tuple_of(kind))
    else:
        py.append(parts, known.none)
    py.drop(kind)
    return parts


@inline
def _is_option(known: _Known, part: int, words: HostArray) -> bool:
    """A number, a string, None, or a tuple of those. Types are noted, since 1 equals True."""
    is_tuple, is_plain = py.type_of(part) == known.tuple_type, True
    for at in range(py.tuple_size(part) if is_tuple else 1):
        item = py.tuple_item(part, at) if is_tuple else part
        form = py.type_of(item)
        is_number = (form == known.boolean) | (form == known.integer) | (form == known.real)
        is_plain &= is_number | (form == known.text) | (item == known.none)
        _push(words, form)
    return is_plain & (not is_tuple or py.tuple_size(part) > 0)


@inline
def _shape_of(known: _Known, ragged: int) -> int:
    """A new reference. Only offsets that have been handed out need a second look."""
    shape = py.attribute(ragged, known.shape)
    is_fresh = py.attribute(ragged, known.lod) == known.none and shape != known.none
    if is_fresh and py.attribute(shape, known.offsets_tensor) == known.none:
        return py.hold(shape)
    return py.call_with(known.shape_now, ragged)


@inline
def _note(known: _Known, array: int, shape: int, words: HostArray, sizes: HostArray) -> bool:
    """Add an array to the kind, unless it is a scalar or has other rows than its `shape`."""
    rank = py.rank_of(array)
    if not rank or (shape and py.size_of(array, 0) != py.as_int(py.attribute(shape, known.rows))):
        return False
    _push(words, py.dtype_code(array))
    _push(words, rank)
    for axis in range(rank):
        is_fixed = axis > 0 if shape else not py.holds_integers(array)
        if is_fixed:
            _push(words, py.size_of(array, axis))
        if not (shape and axis):
            _note_equal(py.size_of(array, axis), words, sizes)
    if shape:
        _note_equal(py.as_int(py.attribute(shape, known.sequences)), words, sizes)
    return True


@inline
def _note_equal(size: int, words: HostArray, sizes: HostArray) -> None:
    """Add the place at which this size first came."""
    _push(sizes, size)
    first = 1
    while sizes[first] != size:
        first += 1
    _push(words, first)


@inline
def _view(known: _Known, exchange: _Exchange, tensor: int) -> int:
    """A new array on the memory of a dense tensor on the host, or 0 and maybe an exception."""
    room = on_stack(6)
    describe, new_array, dtypes = exchange.functions[0], exchange.functions[1], exchange.dtypes
    if not describe or py.call_c(describe, tensor, room.address) & 1:
        return 0  # it is sparse, or has no memory of its own
    address, device, code, itemsize, sizes, strides = _unpack(room)
    count, is_dense = 1, True
    for axis in range(len(sizes) - 1, -1, -1):
        is_dense &= (sizes[axis] == 1) | (strides[axis] == count)
        count *= sizes[axis]
    if device != _HOST or code >= len(dtypes) or itemsize > 8 or dtypes[code, itemsize] < 0:
        return 0
    if count and (not is_dense or address % itemsize):
        return 0
    if count and _is_freed(known, tensor, address, itemsize):
        return 0
    if py.borrowed(py.call_with(known.is_neg, tensor)) != known.false:
        return 0
    data = address if count else _ANYWHERE  # given no address, NumPy would allocate
    rank, number = len(sizes), dtypes[code, itemsize]
    return py.call_c(new_array, known.array, rank, sizes.address, number, 0, data, 0, _WRITABLE, 0)


@inline
def _is_freed(known: _Known, tensor: int, address: int, itemsize: int) -> bool:
    """A view of no memory has its offset for an address."""
    if address >= _ABOVE_ANY_OFFSET:
        return False
    offset = py.call_with(known.storage_offset, tensor)
    is_freed = address == itemsize * py.as_int(offset)
    py.drop(offset)
    return is_freed


@traced
def _unpack(words: Any) -> tuple[Any, ...]:
    """Of a `DLTensor`: the address, device type, type code, bytes per item, sizes and strides."""
    halves, octets = (
        Buffer.at_address(words.address, it, [24]) for it in (types.int32, types.uint8)
    )
    sizes, strides = (Buffer.at_address(words[at], types.int64, [halves[4]]) for at in (3, 4))
    code, bits = (octets[at].astype(types.int64) for at in (20, 21))
    return words[0] + words[5], halves[2], code, bits >> 3, sizes, strides
