"""MXNet's `.params` files: a header, the arrays, and then their names, if they have any."""

import numpy as np

from nopad.io import structures
from nopad.io.loaded import Loaded
from nopad.io.source import BFLOAT16, MAX_RANK, Source, add_once
from nopad.tensors.errors import FormatError

MAGIC = (0x112).to_bytes(8, "little")

# Each array has a magic number of its own. Version 2 adds sparse storage, and version 3 scalars.
_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DENSE, _ROW_SPARSE, _CSR = range(3)
_INDEX_ARRAYS = {_DENSE: [], _ROW_SPARSE: ["indices"], _CSR: ["indptr", "indices"]}
_DTYPES = dict(
    enumerate(["<f4", "<f8", "<f2", "u1", "<i4", "i1", "<i8", "?", "<i2", "<u2", "<u4", "<u8"])
) | {12: BFLOAT16}


def read(source: Source) -> dict[str, Loaded]:
    source.read(16, "the header")
    count = source.number("<Q", "the number of arrays")
    source.require(4 * count, f"a list of {count} arrays")
    values = [_read_array(source, f"array {i}") for i in range(count)]
    named = source.number("<Q", "the number of names")
    if named not in (0, count):
        raise FormatError(f"it holds {count} arrays, but {named} names.")
    arrays: dict[str, Loaded] = {}
    for i, value in enumerate(values):
        add_once(arrays, _read_name(source, f"name {i}") if named else str(i), value)
    source.expect_end()
    return arrays


def _read_array(source: Source, what: str) -> Loaded:
    magic = source.number("<I", f"the magic number of {what}")
    storage = source.number("<i", f"the storage type of {what}") if magic in (_V2, _V3) else _DENSE
    if storage not in _INDEX_ARRAYS:
        raise FormatError(f"{what} has the unknown storage type {storage}.")
    stored_shape = None if storage == _DENSE else _read_shape(source, what)
    if magic in (_V1, _V2, _V3):
        shape = _read_shape(source, what)
    elif magic <= MAX_RANK:  # the oldest files have no magic number here, and start with the rank
        shape = source.array("<u4", [magic], f"the shape of {what}").tolist()
    else:
        raise FormatError(f"{what} has the wrong magic number {magic:#x}.")
    if not shape and magic != _V3:  # an array that was never given a shape, so nothing follows
        return np.empty(0, np.float32)
    source.read(8, f"the device of {what}")
    dtype = _read_dtype(source, what)
    layouts = {
        part: (_read_dtype(source, what), _read_shape(source, what))
        for part in _INDEX_ARRAYS[storage]
    }
    data = source.array(dtype, shape if stored_shape is None else stored_shape, what)
    parts = {
        part: source.array(*layout, f"the {part} of {what}") for part, layout in layouts.items()
    }
    if storage == _CSR:
        return structures.csr(what, shape, data, **parts)
    if storage == _ROW_SPARSE:
        return structures.row_sparse(what, shape, data, **parts)
    return data


def _read_shape(source: Source, what: str) -> list[int]:
    rank = source.number("<i", f"the rank of {what}")
    if not 0 <= rank <= MAX_RANK:
        raise FormatError(f"{what} has the impossible rank {rank}.")
    return source.array("<i8", [rank], f"the shape of {what}").tolist()


def _read_dtype(source: Source, what: str) -> str:
    code = source.number("<i", f"the dtype of {what}")
    if code not in _DTYPES:
        raise FormatError(f"{what} has dtype code {code}, but only 0 to {max(_DTYPES)} are read.")
    return _DTYPES[code]


def _read_name(source: Source, what: str) -> str:
    try:
        return source.read(source.number("<Q", f"the size of {what}"), what).decode()
    except UnicodeDecodeError:
        raise FormatError(f"{what} is not UTF-8 text.") from None
