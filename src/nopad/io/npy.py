"""The `.npy` members of a zip file. NumPy's own reader believes any shape, so this is ours."""

import re

from nopad.io.source import Source
from nopad.tensors.arrays import HostArray
from nopad.tensors.errors import FormatError

_MAGIC = b"\x93NUMPY\x01\x00"
_HEADER = re.compile(
    rb"\{'descr': '(\|[biu]1|<[iuf][248]|<c8|<c16)', 'fortran_order': (False|True), "
    rb"'shape': \(((?:\d{1,19}\b,? ?)*)\), \} *\n"
)


def read_header(source: Source, what: str) -> bytearray:
    if source.read(len(_MAGIC), what) != _MAGIC:
        raise FormatError(f"{what} is not an .npy array.")
    return source.read(source.number("<H", what), what)


def read(source: Source, what: str) -> HostArray:
    if not (header := _HEADER.fullmatch(read_header(source, what))):
        raise FormatError(f"{what} is not an .npy array of little-endian numbers.")
    dtype, shape = header[1].decode(), [int(size) for size in re.findall(rb"\d+", header[3])]
    by_columns = header[2] == b"True"
    array = source.array(dtype, shape[::-1] if by_columns else shape, what)
    source.expect_end()
    return array.T if by_columns else array
