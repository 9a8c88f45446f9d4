"""Recorded files, and writers for the variants of which there is no recording."""

import struct
from pathlib import Path

import numpy as np
import scipy.sparse

from nopad import Ragged, RowSparse

CASES = Path(__file__).parents[1] / "conformance" / "cases"
FILES = CASES / "files"
FLUID_NAMES = ["lstm_0.w_0", "ids", "counts", "crfw", "lstm_0.b_0"]
V1, V2, V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA


def recorded(family, case):
    with np.load(CASES / f"{family}.npz") as arrays:
        return {key.partition("/")[2]: arrays[key] for key in arrays if key.startswith(f"{case}/")}


def contents(value):
    """Everything about a loaded value, in a form to compare. It raises if the value is unsound."""
    if isinstance(value, dict):
        return {name: contents(item) for name, item in value.items()}
    if isinstance(value, Ragged):
        return "ragged", *map(contents, (value.values, *value.with_lod(*value.lod).lod))
    if isinstance(value, RowSparse):
        RowSparse(value.values, value.indices, value.shape)
        return "rows", value.shape, contents(value.values), contents(value.indices)
    if isinstance(value, scipy.sparse.csr_array):
        value.check_format(full_check=True)
        return "csr", value.shape, *map(contents, (value.data, value.indices, value.indptr))
    return value.dtype.str, value.shape, value.tobytes()


def mx_shape(shape):
    return struct.pack(f"<i{len(shape)}q", len(shape), *shape)


def mx_dense(shape, data=b"", magic=V2, dtype_code=0):
    header = {None: struct.pack(f"<{1 + len(shape)}I", len(shape), *shape)} if not magic else {}
    header[V1] = struct.pack("<I", V1) + mx_shape(shape)
    modern = struct.pack("<Ii", magic or 0, 0) + mx_shape(shape)
    return header.get(magic, modern) + struct.pack("<3i", 1, 0, dtype_code) + data


def mx_sparse(shape, data, *index_arrays):
    data = np.asarray(data, "<f4")
    parts = [struct.pack("<Ii", V2, len(index_arrays)), mx_shape(data.shape), mx_shape(shape)]
    parts += [struct.pack("<3i", 1, 0, 0)]
    parts += [struct.pack("<i", 6) + mx_shape([len(array)]) for array in index_arrays]
    return b"".join([*parts, data.tobytes(), *(np.array(a, "<i8").tobytes() for a in index_arrays)])


def mx_file(*arrays, names=()):
    listed = [struct.pack("<Q", len(name)) + name for name in names]
    header = struct.pack("<3Q", 0x112, 0, len(arrays))
    return b"".join([header, *arrays, struct.pack("<Q", len(names)), *listed])


def sliced(shape, *parts):
    """An array "w" as Paddle saves those above 1 GiB under pickle protocols 2 and 3."""
    slices = {f"w@@.{i}": part for i, part in enumerate(parts)}
    return slices | {"UnpackBigParamInfor@@": {"w": {"OriginShape": shape, "slices": [*slices]}}}


def fluid_tensor(dimension, data=b"", lod=()):
    """A float32 vector; `dimension` is already a varint."""
    levels = [struct.pack(f"<{1 + len(level)}Q", 8 * len(level), *level) for level in lod]
    message = b"\x08\x05\x10" + dimension
    described = struct.pack("<Ii", 0, len(message)) + message
    return b"".join([struct.pack("<IQ", 0, len(lod)), *levels, described, data])
