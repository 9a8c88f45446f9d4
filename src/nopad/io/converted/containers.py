"""Safetensors and npz, the two containers of converted files: read safely, and written whole."""

import os
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np

from nopad.extras import require
from nopad.io import npy, torch_files
from nopad.io.converted import manifest as converted
from nopad.io.loaded import Loaded
from nopad.io.mxnet import npz as mxnet_npz
from nopad.io.outputs import drafting
from nopad.io.source import Source, add_once, as_damage, from_bfloat16
from nopad.tensors.arrays import HostArray
from nopad.tensors.errors import FormatError

NPZ_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")  # a zip file's first member, or the end of an empty one

_MANIFEST_KEY = "nopad"
_LONGEST_ZIP_COMMENT = 2**16 - 1
_ZIP_END_SIZE = 22  # of the last record, which ends with the size of the comment
_ZIP_COUNT_FROM_END = 12  # the number of members lies so many bytes before the comment


def is_safetensors(head: bytes) -> bool:
    """They have no magic number, but start with the 64-bit size of a JSON object."""
    return head[4:9] == b"\0\0\0\0{"


def read_safetensors(path: Path) -> dict[str, Loaded]:
    require("safetensors", extra="convert", purpose="Reading a .safetensors file")
    from safetensors import SafetensorError, deserialize, safe_open

    with as_damage(SafetensorError, AttributeError, TypeError):
        with safe_open(path, framework="np") as file:
            metadata = file.metadata() or {}
            dtypes = {name: file.get_slice(name).get_dtype() for name in sorted(file.keys())}
            if narrow := [name for name in dtypes if dtypes[name].startswith(("F4", "F6_", "F8_"))]:
                raise FormatError(
                    f"array {narrow[0]!r} is {dtypes[narrow[0]]}, which NumPy lacks. "
                    "Open it with safetensors.torch."
                )
            plain = {name: file.get_tensor(name) for name in dtypes if dtypes[name] != "BF16"}
        # Only this way gives the bytes of a type that NumPy lacks.
        for name, entry in deserialize(path.read_bytes()) if len(plain) < len(dtypes) else []:
            if name not in plain:
                bits = np.frombuffer(entry["data"], "<u2").reshape(entry["shape"])
                plain[name] = from_bfloat16(bits)
    if _MANIFEST_KEY in metadata:
        return converted.from_plain(plain, metadata[_MANIFEST_KEY])
    if any(re.match(r'{"version": \d+, "groups": ', text) for text in metadata.values()):
        raise FormatError("it is damaged: its manifest has lost its name.")
    return {name: plain[name] for name in dtypes}


def read_npz(path: Path) -> dict[str, Loaded]:
    """Read a converted file, or else, if it has no manifest, one of MXNet 2."""
    plain: dict[str, HostArray] = {}
    with (
        path.open("rb") as file,
        as_damage(zipfile.BadZipFile, EOFError, OSError, RuntimeError, zlib.error),
        zipfile.ZipFile(file) as archive,
    ):
        size = os.fstat(file.fileno()).st_size
        manifest, members = archive.comment, archive.infolist()
        torch_files.refuse_zip(member.filename for member in members)
        # zipfile stops without a word where a damaged directory seems to end.
        file.seek(-len(manifest) - _ZIP_COUNT_FROM_END, os.SEEK_END)
        if int.from_bytes(file.read(2), "little") != min(len(members), 0xFFFF):
            raise FormatError("it is damaged: its directory and its last record disagree.")
        if not manifest:
            _check_ends_here(file)
            return mxnet_npz.read(archive, size)
        if any(member.compress_type != zipfile.ZIP_STORED for member in members):
            raise FormatError("it is a zip file, but nopad convert did not write it.")
        if (claimed := sum(member.file_size for member in members)) > size:
            raise FormatError(f"its members claim {claimed} bytes, but it has {size}.")
        for member in members:
            name = member.filename.removesuffix(".npy")
            with archive.open(member) as stream:
                source = Source(stream, member.file_size)
                add_once(plain, name, npy.read(source, f"array {name!r}"))
    return converted.from_plain(plain, manifest)


def check_suffix(path: Path) -> None:
    if path.suffix not in (".safetensors", ".npz"):
        raise ValueError(f"the output must end in .safetensors or .npz, but is {path}.")
    if path.suffix == ".safetensors":
        require("safetensors", extra="convert", purpose="Writing a .safetensors file")


def write(path: Path, arrays: Mapping[str, Loaded], *, overwrite: bool) -> None:
    write_container = _write_npz if path.suffix == ".npz" else _write_safetensors
    with drafting(path, overwrite=overwrite) as draft:
        write_container(draft, *converted.to_plain(arrays))


def _check_ends_here(file: IO[bytes]) -> None:
    """A converted file that lost its manifest must not pass for a zip that never had one."""
    file.seek(-_ZIP_END_SIZE, os.SEEK_END)
    record = file.read()
    if not record.startswith(NPZ_MAGICS[1]) or not record.endswith(bytes(2)):
        raise FormatError("it is truncated or damaged: its manifest is missing.")


def _write_safetensors(path: Path, plain: dict[str, HostArray], manifest: str) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    if "__metadata__" in plain:
        raise ValueError("safetensors reserves the name '__metadata__'. Write an .npz file.")
    for name, array in plain.items():
        if array.dtype.kind == "c":
            raise ValueError(f"{name!r} is {array.dtype}, not real. Write an .npz file.")
    try:
        save_file(plain, path, metadata={_MANIFEST_KEY: manifest})
    except SafetensorError as error:
        raise OSError(f"cannot write {path.name}: {error}") from None


def _write_npz(path: Path, plain: dict[str, HostArray], manifest: str) -> None:
    # Not numpy.savez, which takes arrays named "file" and "allow_pickle" for its own arguments.
    if len(manifest) > _LONGEST_ZIP_COMMENT:
        raise ValueError("there are too many sparse or ragged arrays for .npz. Write .safetensors.")
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = manifest.encode()
        for name, array in plain.items():
            member = zipfile.ZipInfo(f"{name}.npy")
            if member.filename != f"{name}.npy" or len(member.filename.encode()) >= 2**16:
                raise ValueError(f"a zip file cannot hold the name {name!r}. Write .safetensors.")
            with archive.open(member, "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, array, version=(1, 0), allow_pickle=False)
