"""Paddle fluid's tensors: offsets, a protobuf description, and the values. None has a name."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from nopad.io import structures
from nopad.io.loaded import Loaded
from nopad.io.source import BFLOAT16, MAX_RANK, Source, opened
from nopad.tensors.errors import FormatError, blaming

MAGIC = bytes(4)  # really a version number, which never changed

DTYPES = dict(enumerate(["?", "<i2", "<i4", "<i8", "<f2", "<f4", "<f8"])) | {20: "u1", 21: "i1"}
_STORED_DTYPES = DTYPES | {22: BFLOAT16}
_DTYPE_TAG, _DIMENSION_TAG = 0x08, 0x10
_LONGEST_VARINT = 10
_PARAMETER_NAME = re.compile(r"\.[wb]_\d+$")
_STRAY_NAME = re.compile(r"\.[A-Za-z]{2,4}$|^[A-Z_]+$")
_LFS_POINTER = b"version https://git-lfs"


def read_tensors(source: Source) -> list[Loaded]:
    tensors: list[Loaded] = []
    while source.remaining:
        tensors.append(_read_tensor(source, f"tensor {len(tensors)}"))
    return tensors


def is_combined(path: Path) -> bool:
    """Whether anything follows the file's first tensor."""
    with blaming(path), opened(path) as source:
        _read_tensor(source, "tensor 0")
        return source.remaining > 0


def named(tensors: list[Loaded], file_name: str, names: Sequence[str] | None) -> dict[str, Loaded]:
    """Name a file's one tensor, or those of a combined file, which are in the order of names."""
    if names is None and len(tensors) > 1:
        raise FormatError(
            f"it holds {len(tensors)} fluid tensors, but not their names. "
            "Put its program beside it, or pass them as names=, or as --names to nopad convert."
        )
    if names is not None and len(names) != len(tensors):
        raise FormatError(
            f"it holds {len(tensors)} fluid tensors, but {len(names)} names were given. "
            "Name every one; if you did, the file is truncated."
        )
    return dict(zip([file_name] if names is None else sorted(names), tensors, strict=True))


def read_folder(folder: Path, names: Sequence[str] | None) -> dict[str, Loaded]:
    """Read one file per tensor: those named, or all that are tensors."""
    if names is None and not (names := sorted(_tensor_files(folder))):
        with blaming(folder):
            raise FormatError("the folder holds no tensor files.")
    tensors = {}
    for name in names:
        with blaming(folder / name):
            if (folder / name).exists() and not (folder / name).is_file():
                raise FormatError("it is not a regular file.")
            with opened(folder / name) as source:
                tensors[name] = _read_tensor(source, "the tensor")
                if source.remaining:
                    raise FormatError(
                        f"{source.remaining} bytes follow its first tensor. If it is a combined "
                        "file, load it with names=, instead of its folder."
                    )
    return tensors


def _tensor_files(folder: Path) -> Iterator[str]:
    # A variable named "encoder/weight" is saved in a subfolder.
    for entry in os.scandir(folder):
        if entry.name.startswith(".") or entry.name.endswith(("__model__", ".pdmodel")):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from (f"{entry.name}/{name}" for name in _tensor_files(Path(entry)))
        elif not _is_stray(Path(entry)):
            yield entry.name


def _is_stray(path: Path) -> bool:
    """Whether it is a README or the like. A damaged tensor must be refused, not passed over."""
    if _PARAMETER_NAME.search(path.name) or not path.is_file():
        return path.is_fifo() or path.is_socket()
    with path.open("rb") as file:
        head = file.read(len(_LFS_POINTER))
    if not head:
        return bool(_STRAY_NAME.search(path.name))
    if head == _LFS_POINTER:  # in place of a file that was never fetched
        return path.suffix[1:].isalpha()
    has_few_levels = head[5:12] == bytes(7) and head[4] < 8
    return not (MAGIC.startswith(head[:4]) or has_few_levels)


def _read_tensor(source: Source, what: str) -> Loaded:
    _read_version(source, what)
    levels = source.number("<Q", f"the number of levels of {what}")
    source.require(16 * levels, f"{what}, with {levels} levels of offsets,")
    lod = []
    for level in range(levels):
        where = f"level {level} of {what}"
        size = source.number("<Q", f"the size of {where}")
        if size % 8 or not size:
            raise FormatError(f"{where} has {size} bytes, which is no whole number of offsets.")
        lod.append(source.array("<i8", [size // 8], where))
    _read_version(source, what)
    values = source.array(*_read_description(source, f"the description of {what}"), what)
    return structures.ragged(what, values, lod) if lod else values


def _read_version(source: Source, what: str) -> None:
    if version := source.number("<I", f"the version of {what}"):
        raise FormatError(f"{what} has the wrong magic number {version:#x}; fluid writes 0.")


def _read_description(source: Source, what: str) -> tuple[str, list[int]]:
    size = source.number("<i", f"the size of {what}")
    if size > (1 + MAX_RANK) * (1 + _LONGEST_VARINT):
        raise FormatError(f"{what} claims {size} bytes, more than any shape needs.")
    numbers = _varints(source.read(size, what), what)
    tags, fields = numbers[::2], numbers[1::2]
    if tags != [_DTYPE_TAG] + [_DIMENSION_TAG] * (len(fields) - 1) or len(numbers) % 2:
        raise FormatError(f"{what} is not a dtype followed by a shape.")
    if fields[0] not in _STORED_DTYPES:
        known = [*_STORED_DTYPES]
        raise FormatError(f"{what} has dtype code {fields[0]}, but only {known} are known.")
    return _STORED_DTYPES[fields[0]], fields[1:]


def _varints(message: bytearray, what: str) -> list[int]:
    """Decode protobuf's integers: seven bits a byte, lowest first, the top bit meaning more."""
    numbers, number, shift = [], 0, 0
    for byte in message:
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            numbers.append(number)
            number = shift = 0
    if shift:
        raise FormatError(f"{what} ends in the middle of a number.")
    return numbers
