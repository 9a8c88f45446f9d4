"""Read an ONNX file, through the onnx package."""

import re
from pathlib import Path

from nopad.extras import require
from nopad.io.onnx.arrays import OnnxArrays
from nopad.io.source import as_damage
from nopad.tensors.errors import FormatError

# There is no magic number: a model starts with its IR version, and then another of its fields.
_START = re.compile(rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]")


def is_onnx(path: Path, head: bytes) -> bool:
    return bool(_START.match(head)) or path.suffix.lower() == ".onnx"


def read(path: Path) -> OnnxArrays:
    require("onnx", extra="onnx", purpose="Reading an .onnx file")
    import onnx
    from google.protobuf.message import DecodeError
    from onnx.checker import ValidationError

    from nopad.io.onnx.functions import inlined
    from nopad.io.onnx.graph import Graph

    with as_damage(DecodeError, LookupError, RuntimeError, TypeError, ValidationError):
        model = onnx.load_model_from_string(path.read_bytes())
        if not (model.ir_version and model.HasField("graph") and model.opset_import):
            raise FormatError("it is truncated or damaged: it lacks a graph or an ONNX version.")
        if model.functions:
            model = inlined(model)
        graph = Graph(model, path)
    return OnnxArrays({name: graph.constants.pop(name) for name in graph.saved}, graph)
