"""ONNX's tensors as NumPy arrays, wherever in the model's folder their bytes lie."""

from pathlib import Path

import numpy as np
import onnx
from onnx import external_data_helper, numpy_helper

from nopad.io.source import byte_size
from nopad.tensors.arrays import HostArray
from nopad.tensors.errors import FormatError


def read(tensor: onnx.TensorProto, name: str, folder: Path) -> HostArray:
    what = f"array {name!r}"
    byte_size(np.uint8, tensor.dims, what)
    try:
        if external_data_helper.uses_external_data(tensor):
            _check_external(tensor, what, folder)
        return np.array(numpy_helper.to_array(tensor, str(folder)))  # a copy, so as to be writable
    except FormatError:
        raise
    except (KeyError, OSError, TypeError, ValueError, onnx.checker.ValidationError) as error:
        raise FormatError(f"{what} is truncated or damaged: {error}") from None


def widened(array: HostArray) -> HostArray:
    """The same values in a type of NumPy's own, which bfloat16 and the narrower ones are not."""
    if array.dtype.isbuiltin == 2:
        return array.astype(np.int8 if "int" in array.dtype.name else np.float32)
    return array


def _check_external(tensor: onnx.TensorProto, what: str, folder: Path) -> None:
    info = external_data_helper.ExternalDataInfo(tensor)
    file = (folder / info.location).resolve()
    if not file.is_relative_to(folder.resolve()):
        raise FormatError(
            f"{what} has its external data in {info.location!r}, outside the model's folder."
        )
    if not file.is_file():
        raise FormatError(f"{what} has its external data in {info.location!r}, which is missing.")
    if (info.offset or 0) + (info.length or 0) > file.stat().st_size:
        raise FormatError(f"{what} ends beyond its external data: {info.location!r} is truncated.")
