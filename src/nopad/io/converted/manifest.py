"""The stored format of `nopad convert`: plain arrays, and a manifest of how they group.

Files of every version must open in every later release, so a change of meaning needs a new version
number. docs/files.md is the specification. Safetensors and npz themselves are in `containers`.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from nopad.io import structures
from nopad.io.loaded import Loaded
from nopad.io.onnx.arrays import OnnxArrays
from nopad.io.source import add_once
from nopad.tensors.arrays import HostArray
from nopad.tensors.errors import FormatError
from nopad.tensors.ragged import Ragged
from nopad.tensors.sparse.row_sparse import RowSparse

VERSION = 1


def kind_of(value: Loaded) -> str:
    if isinstance(value, Ragged):
        return "ragged"
    if isinstance(value, RowSparse):
        return "row_sparse"
    return "dense" if isinstance(value, np.ndarray) else "csr"


def to_plain(arrays: Mapping[str, Loaded]) -> tuple[dict[str, HostArray], str]:
    """Spell every value as dense arrays, and return them with the manifest."""
    plain: dict[str, HostArray] = {}
    groups: dict[str, dict[str, Any]] = {}
    for name, value in arrays.items():
        if (kind := kind_of(value)) != "dense":
            levels = {"levels": len(value.lod)} if isinstance(value, Ragged) else {}
            groups[name] = {"kind": kind, **levels}
        for suffix, part in _parts(value).items():
            if name + suffix in plain:
                raise ValueError(
                    f"two arrays would be stored as {name + suffix!r}, one of them as a part of "
                    "a sparse or ragged array. Read the file with nopad.io.load, and rename one."
                )
            plain[name + suffix] = np.asarray(part, order="C")
    manifest = {"version": VERSION, "groups": groups, "crc32": _crc(plain, groups)}
    # Without their nodes, ONNX's arrays must not be taken for a layer by their names.
    origin = {"origin": "onnx"} if isinstance(arrays, OnnxArrays) else {}
    return plain, json.dumps(manifest | origin)


def from_plain(plain: Mapping[str, HostArray], manifest: str | bytes) -> dict[str, Loaded]:
    """The inverse of `to_plain`."""
    parsed, left = _read_manifest(manifest, plain), dict(plain)
    groups = {name: _build(name, group, left) for name, group in parsed["groups"].items()}
    whole: dict[str, Loaded] = {**left}
    for name, value in groups.items():
        add_once(whole, name, value)
    return OnnxArrays(whole, None) if parsed.get("origin") == "onnx" else whole


def _parts(value: Any) -> dict[str, HostArray]:
    match kind_of(value):
        case "ragged":
            return {"": value.values} | {f".lod{i}": level for i, level in enumerate(value.lod)}
        case "row_sparse":
            data, indices = value.values, {".indices": value.indices}
        case "csr":
            data, indices = value.data, {".indices": value.indices, ".indptr": value.indptr}
        case _:
            return {"": value}
    indices[".shape"] = value.shape
    return {".data": data} | {part: np.asarray(array, np.int64) for part, array in indices.items()}


def _crc(plain: Mapping[str, HostArray], groups: dict[str, Any]) -> int:
    """Safetensors checks nothing, and zip leaves out the manifest."""
    arrays = {name: [a.dtype.str, a.shape, zlib.crc32(a.ravel().data)] for name, a in plain.items()}
    return zlib.crc32(json.dumps([groups, arrays], sort_keys=True).encode())


def _read_manifest(manifest: str | bytes, plain: Mapping[str, HostArray]) -> dict[str, Any]:
    try:
        parsed = json.loads(manifest)
    except (ValueError, RecursionError):
        parsed = None
    match parsed:
        case {"version": int(version)} if version > VERSION:
            raise FormatError(
                f"it has format version {version}, but this release reads up to {VERSION}. "
                "Upgrade nopad."
            )
        case {"version": 1, "groups": dict(groups)}:
            if "crc32" in parsed and parsed["crc32"] != _crc(plain, groups):
                raise FormatError("it is damaged, or was edited: its checksum does not match.")
            return parsed
    raise FormatError("its manifest is damaged.")


def _build(name: str, group: object, left: dict[str, HostArray]) -> Loaded:
    """Assemble one group, removing its parts from `left`."""
    what = f"array {name!r}"
    match group:
        case {"kind": "ragged", "levels": int(levels)}:
            # Any more levels than there are arrays are missing too, and need not be listed.
            names = [name, *(f"{name}.lod{i}" for i in range(min(levels, len(left))))]
            values, *lod = structures.pop_parts(what, left, names)
            return structures.ragged(what, values, lod)
        case {"kind": "csr" | "row_sparse" as kind}:
            if (shape := left.get(f"{name}.shape")) is not None and shape.dtype != np.int64:
                raise FormatError(f"the shape of {what} is not an int64 vector.")
            return structures.pop_sparse(what, kind, left, f"{name}.")
    raise FormatError(f"its manifest gives {what} no known kind.")
