"""MXNet 2's `.params` files: a zip of `.npy` arrays, where a sparse array is a folder of parts."""

import zipfile

from nopad.io import npy, structures
from nopad.io.loaded import Loaded
from nopad.io.source import Source, add_once
from nopad.tensors.arrays import HostArray
from nopad.tensors.errors import FormatError

_BEST_DEFLATE_RATIO = 1032


def read(archive: zipfile.ZipFile, size: int) -> dict[str, Loaded]:
    """`size` is that of the file, which bounds what its members can hold."""
    members = [member for member in archive.infolist() if not member.is_dir()]
    _check_members(members, size)
    arrays: dict[str, HostArray] = {}
    formats: dict[str, bytes] = {}
    names = {member.filename for member in members}
    for member in members:
        name = member.filename.removesuffix(".npy")
        folder, _, part = name.rpartition("/")
        with archive.open(member) as stream:
            source = Source(stream, member.file_size)
            if part == "format" and f"{name.removesuffix(part)}indices.npy" in names:
                npy.read_header(source, f"array {name!r}")  # MXNet writes no valid one for text
                formats[folder] = bytes(source.read(source.remaining, f"array {name!r}"))
            else:
                add_once(arrays, name, npy.read(source, f"array {name!r}"))
    sparse = {name: _sparse(name, kind, arrays) for name, kind in formats.items()}
    whole: dict[str, Loaded] = {**arrays}
    for name, value in sparse.items():
        add_once(whole, name, value)
    return whole


def _check_members(members: list[zipfile.ZipInfo], size: int) -> None:
    if not members:
        raise FormatError("it is a zip file that holds no arrays.")
    for member in members:
        if not member.filename.endswith(".npy"):
            raise FormatError(
                f"it is a zip file that neither MXNet nor nopad convert wrote: {member.filename!r} "
                "is no .npy array."
            )
        ratio = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: _BEST_DEFLATE_RATIO}
        if member.file_size > member.compress_size * ratio.get(member.compress_type, 0):
            raise FormatError(
                f"{member.filename!r} has an impossible size, or unknown compression."
            )
    if (claimed := sum(member.compress_size for member in members)) > size:
        raise FormatError(f"its members claim {claimed} bytes, but it has {size}.")


def _sparse(name: str, kind: bytes, arrays: dict[str, HostArray]) -> Loaded:
    """Assemble one array, removing its parts from `arrays`."""
    what = f"array {name!r}"
    if kind not in (b"csr", b"row_sparse"):
        raise FormatError(f"{what} has the format {kind[:20]!r}, but must be CSR or row-sparse.")
    return structures.pop_sparse(what, kind.decode(), arrays, f"{name}/" if name else "")
