"""The files of one saved Paddle model: which is its program, and which holds each parameter."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path, PureWindowsPath

import numpy as np

from nopad.extras import is_installed
from nopad.io.loaded import Loaded
from nopad.io.paddle import fluid, program
from nopad.io.paddle.program import Program
from nopad.io.paddle.unpickle import unpickle
from nopad.io.source import opened
from nopad.tensors.errors import FormatError, blaming
from nopad.tensors.ragged import Ragged

# A program opens with the size of its first block, that block's number 0, and its parent's.
_PROGRAM_START = re.compile(rb"\n[\x80-\xff]{0,4}[\x00-\x7f]\x08\x00\x10")


def is_program(path: Path) -> bool:
    if not path.is_file():
        return False
    return path.name.endswith(("__model__", ".pdmodel")) or bool(_PROGRAM_START.match(_head(path)))


def find_program(path: Path) -> Path | None:
    """The program that `path` is, or that belongs to the weights in that file or folder."""
    found = possible_programs(path)
    return found[0] if len(found) == 1 else None


def possible_programs(path: Path) -> list[Path]:
    if is_program(path):
        return [path]
    folder = path if path.is_dir() else path.parent
    if not path.is_dir():
        for own in path.with_name(f"{path.name}.pdmodel"), path.with_suffix(".pdmodel"):
            if own.is_file():
                return [own]
        if path.suffix in (".pdiparams", ".pdparams") or not _holds_tensors(path):
            return []
    if (folder / "__model__").is_file():
        return [folder / "__model__"]
    found = [file for file in _visible(folder) if is_program(file)]
    # Paddle 2's programs belong to the weights of the same name alone.
    return [file for file in found if path.is_dir() or file.suffix != ".pdmodel"]


def has_graph(path: Path) -> bool:
    """Whether a program or an `.info` file tells of these weights."""
    return bool(possible_programs(path)) or (path.is_file() and _info_path(path).is_file())


def find_combined(program_path: Path) -> Path | None:
    """The one file of all a program's parameters, if it has that and not a file for each."""
    if (own := program_path.with_suffix(".pdiparams")).is_file():
        return own
    found = [file for file in _visible(program_path.parent) if _holds_tensors(file)]
    if len(found) == 1 and fluid.is_combined(found[0]):
        return found[0]
    return next((file for file in found if file.name == "__params__"), None)


def read_file(path: Path, names: list[str] | None) -> dict[str, Loaded]:
    """Read a fluid file. By default, the program or `.info` beside a combined one has its names."""
    with opened(path) as source:
        tensors = fluid.read_tensors(source)
    if names is not None or len(tensors) == 1:
        return fluid.named(tensors, path.name, names)
    program_path, has_info = find_program(path), _info_path(path).is_file()
    if program_path is not None and (not has_info or is_installed("google.protobuf")):
        return _as_parameters(tensors, program.read(program_path))
    names = [*structured_names(path)]
    if has_info and len(names) != len(tensors):
        raise FormatError(
            f"it holds {len(tensors)} fluid tensors, but {_info_path(path).name} has {len(names)} "
            "names. Put the .pdmodel file beside it, or pass names=."
        )
    return fluid.named(tensors, path.name, names or None)


def read_folder(folder: Path) -> dict[str, Loaded]:
    """Read a model's folder, whether it has a file per parameter or one for all."""
    program_path = find_program(folder)
    combined = program_path and find_combined(program_path)
    if not (program_path and combined and fluid.is_combined(combined)):
        return fluid.read_folder(folder, None)
    saved = program.read(program_path)
    return read_parameters(saved, folder, combined, saved.parameters)


def read_parameters(
    saved: Program, folder: Path, combined: Path | None, names: Collection[str]
) -> dict[str, Loaded]:
    """Read these parameters of a program, and check them against what it declares."""
    if combined is not None:
        with blaming(combined), opened(combined) as source:
            arrays = _as_parameters(fluid.read_tensors(source), saved)
        return {name: arrays[name] for name in names}
    with blaming(folder):
        for name in names:
            as_path = PureWindowsPath(name)  # which knows both separators, and drives
            if as_path.anchor or ".." in as_path.parts or "\0" in name:
                raise FormatError(f"its program names a file outside the folder, {name!r}.")
        if missing := lacking_files(folder, names):
            raise FormatError(
                f"it lacks the files of the parameters {missing}. "
                "If one file holds them all, name it as params_filename."
            )
    arrays = fluid.read_folder(folder, [*names])
    with blaming(folder):
        _check_declared(arrays, saved)
    return arrays


def lacking_files(folder: Path, names: Collection[str]) -> list[str]:
    # `Path.is_file` raises for a name that is too long for any file.
    return [name for name in names if not os.path.isfile(folder / name)]


def structured_names(path: Path) -> dict[str, str]:
    """From the `.info` beside a combined file: each array's name in the model's state dict."""
    if not (info := _info_path(path)).is_file():
        return {}
    with blaming(info), opened(info) as source:
        entries = unpickle(source)
        if not isinstance(entries, dict) or not all(
            isinstance(name, str)
            and isinstance(entry, dict)
            and isinstance(entry.get("structured_name", name), str)
            for name, entry in entries.items()
        ):
            raise FormatError("it is not a dict that describes parameters by name.")
    return {name: entry.get("structured_name", name) for name, entry in entries.items()}


def _as_parameters(tensors: list[Loaded], saved: Program) -> dict[str, Loaded]:
    names = saved.parameters
    if len(names) != len(tensors):
        raise FormatError(
            f"it holds {len(tensors)} fluid tensors, but its program has {len(names)} parameters. "
            "It is truncated, or they belong to different models."
        )
    arrays = dict(zip(names, tensors, strict=True))
    _check_declared(arrays, saved)
    return arrays


def _check_declared(arrays: Mapping[str, Loaded], saved: Program) -> None:
    for name, value in arrays.items():
        array = value.values if isinstance(value, Ragged) else value
        declared = saved.variables[name]
        shape, dtype = declared.shape or array.shape, np.dtype(declared.dtype or array.dtype)
        sizes = zip(shape, array.shape or (1,), strict=False)
        fits = len(shape or (1,)) == max(array.ndim, 1) and all(a in (b, -1) for a, b in sizes)
        if not fits or dtype != array.dtype:
            raise FormatError(
                f"{name!r} is {array.dtype} {array.shape}, but its program declares {dtype} "
                f"{shape}. One is damaged, or they belong to different models."
            )


def _info_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.info")


def _visible(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if not file.name.startswith("."))


def _holds_tensors(path: Path) -> bool:
    return path.is_file() and _head(path).startswith(fluid.MAGIC)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(9)
