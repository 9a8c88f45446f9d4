"""`load`: tell a file's format from its first bytes, and hand it to that reader."""

import os
import shutil
import stat
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nopad.io import torch_files
from nopad.io.converted import containers
from nopad.io.loaded import BesideGraph, Loaded
from nopad.io.mxnet import params as mxnet, symbol
from nopad.io.onnx import file as onnx_file
from nopad.io.paddle import fluid, model as paddle_model, pdparams
from nopad.io.source import opened
from nopad.tensors.errors import FormatError, blaming


def load(path: str | os.PathLike[str], *, names: Iterable[str] | None = None) -> dict[str, Any]:
    """Read the arrays of an MXNet, Paddle, ONNX or safetensors file. The content tells which.

    Args:
        path: A `.params` file of MXNet 1 or 2; a fluid tensor file, combined file or folder; a
            `.pdparams` file; an `.onnx` or `.safetensors` file; or the output of `nopad convert`.
            It may be a pipe.
        names: For fluid alone. In a combined file, which stores no names, those of all its
            tensors, in any order; by default they come from the program or the `.info` file
            beside it. In a folder, the files to read.

    Returns:
        A dict from name to NumPy array, `scipy.sparse.csr_array`, `RowSparse` or `Ragged`.
        An MXNet list gets the names "0", "1" and so on, and a lone tensor that of its file.
        The dict also carries an ONNX file's nodes, or the way to a graph beside the weights, for
        `frozen_rnn`.

    Raises:
        FormatError: If the file is truncated, damaged, or of another format, or if it pickles
            anything but NumPy arrays and plain containers. This is a `ValueError`.
    """
    path = Path(path)
    arrays = _read(path, _as_names(names))
    if type(arrays) is dict and has_graph(path):
        return BesideGraph(arrays, path.absolute())
    return arrays


def has_graph(path: Path) -> bool:
    """Whether an MXNet or Paddle graph lies beside these weights."""
    return bool(symbol.find(path)) or paddle_model.has_graph(path)


def _read(path: Path, names: list[str] | None) -> dict[str, Loaded]:
    if path.is_dir():
        return paddle_model.read_folder(path) if names is None else fluid.read_folder(path, names)
    with blaming(path):
        if path.is_fifo():  # the readers seek, and check sizes against the whole
            with tempfile.TemporaryDirectory() as folder, path.open("rb") as pipe:
                with (copy := Path(folder, path.name)).open("wb") as file:
                    shutil.copyfileobj(pipe, file)
                return _read_file(copy, names)
        if not stat.S_ISREG(path.stat().st_mode):
            raise FormatError("it is neither a regular file, a folder nor a pipe.")
        return _read_file(path, names)


def _read_file(path: Path, names: list[str] | None) -> dict[str, Loaded]:
    with path.open("rb") as file:
        head = file.read(32)
    torch_files.refuse_pickle(head)
    if names is not None and not head.startswith(fluid.MAGIC):
        raise FormatError(
            "names were given, but it is not a fluid file, the one kind to need them."
        )
    # First, because the size that starts such a file can look like any magic number.
    if containers.is_safetensors(head):
        return containers.read_safetensors(path)
    if head.startswith(containers.NPZ_MAGICS):
        return containers.read_npz(path)
    if head.startswith(fluid.MAGIC):
        return paddle_model.read_file(path, names)
    with opened(path) as source:
        if head.startswith(mxnet.MAGIC):
            return mxnet.read(source)
        if head.startswith(pdparams.MAGICS):
            return pdparams.read(source, path.name)
    if onnx_file.is_onnx(path, head):
        return onnx_file.read(path)
    if paddle_model.is_program(path):
        raise FormatError("it is a Paddle program, which holds no arrays. Load its folder.")
    if len(head) < 9:
        raise FormatError(f"it is truncated: it has only {len(head)} bytes.")
    raise FormatError(
        f"it has the wrong magic number: it starts with {head[:8]!r}, unlike any MXNet, fluid, "
        ".pdparams, ONNX, safetensors or npz file."
    )


def _as_names(names: Iterable[str] | None) -> list[str] | None:
    if names is None:
        return None
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else None
    if listed is None or not all(isinstance(name, str) for name in listed):
        raise TypeError(f"io.load: names must be a list of strings, but is {names!r}.")
    if repeated := [name for name, count in Counter(listed).items() if count > 1]:
        raise ValueError(f"io.load: names must differ, but {repeated[0]!r} is repeated.")
    return listed
