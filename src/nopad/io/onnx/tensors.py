"""ONNX's tensors as NumPy arrays, in whichever of the model's files their bytes lie."""

from collections import Counter
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
from onnx import external_data_helper, numpy_helper

from nopad.io.source import as_damage, byte_size
from nopad.tensors.arrays import HostArray
from nopad.tensors.errors import FormatError

_MOST_REREADS = 16  # of an external file, by tensors that share its bytes


class TensorReader:
    """Reads the tensors of the model at `path`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._bytes_read: Counter[Path] = Counter()

    def read(self, tensor: onnx.TensorProto, name: str) -> HostArray:
        what = f"array {name!r}"
        byte_size(np.uint8, tensor.dims, what)
        faults = KeyError, OSError, TypeError, onnx.checker.ValidationError
        with as_damage(*faults, lead=f"{what} is truncated or damaged: "):
            if external_data_helper.uses_external_data(tensor):
                # Not by onnx, which refuses every link.
                data = self._external(external_data_helper.ExternalDataInfo(tensor), what)
                tensor = onnx.TensorProto(
                    dims=tensor.dims, data_type=tensor.data_type, raw_data=data
                )
            return np.array(numpy_helper.to_array(tensor))  # a copy, so as to be writable

    def _external(self, info: external_data_helper.ExternalDataInfo, what: str) -> bytes:
        file = self._find(info.location, f"{what} has its external data in {info.location!r}")
        size, start = file.stat().st_size, info.offset or 0
        length = size - start if info.length is None else info.length
        if not 0 <= start <= start + length <= size:
            raise FormatError(
                f"{what} ends beyond its external data: {info.location!r} is truncated."
            )
        self._bytes_read[file] += length
        if self._bytes_read[file] > _MOST_REREADS * size:
            raise FormatError(
                f"its arrays take over {_MOST_REREADS} times all of {info.location!r}."
            )
        with file.open("rb") as stream:
            stream.seek(start)
            return stream.read(length)

    def _find(self, location: str, subject: str) -> Path:
        """In a download cache, the model and its data are both links into one folder of blobs."""
        folder, blobs = self._path.parent.resolve(), self._path.resolve().parent
        spelled = PureWindowsPath(location)  # which knows both separators, and drives
        if spelled.anchor or ".." in spelled.parts:
            raise FormatError(f"{subject}, outside the model's folder.")
        if not (folder / location).exists():
            folder = blobs  # only the model was linked to
        file = (folder / location).resolve()
        if not file.is_relative_to(folder) and file.parent != blobs:
            raise FormatError(f"{subject}, a link to outside the model's folder. Copy it there.")
        if not file.is_file():
            raise FormatError(f"{subject}, which is missing.")
        return file


def widened(array: HostArray) -> HostArray:
    """The same values in a type of NumPy's own, which bfloat16 and the narrower ones are not."""
    if array.dtype.isbuiltin == 2:
        return array.astype(np.int8 if "int" in array.dtype.name else np.float32)
    return array
