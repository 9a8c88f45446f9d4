"""Bytes to text, for every file that we read."""

import json
import os
from pathlib import Path
from typing import Any

from nopad.tensors.errors import FormatError

FilePath = str | os.PathLike[str]


def read_text(path: FilePath, encoding: str = "utf-8-sig") -> str:
    try:
        return Path(path).read_text(encoding)
    except UnicodeDecodeError as error:
        raise FormatError(f"{path}: it is not UTF-8 text ({error}). Save it as that.") from None


def read_json(path: FilePath) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise FormatError(f"{path}: it is not JSON: {error}.") from None
