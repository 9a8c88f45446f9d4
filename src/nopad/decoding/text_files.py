"""Lists of labels, words and phrases, as people save them."""

import json
import os
from collections.abc import Iterable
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


def entries_of(op: str, name: str, given: Iterable[str] | os.PathLike[str]) -> list[str]:
    """A file's lines, or the strings given, without blank ones or space around them."""
    if isinstance(given, str | bytes):
        raise TypeError(
            f"{op}: {name} is the string {given!r}. Pass a list of strings, or a pathlib.Path."
        )
    entries = read_text(given).split("\n") if isinstance(given, os.PathLike) else list(given)
    for entry in entries:
        if not isinstance(entry, str):
            raise TypeError(f"{op}: {name} must hold strings, but one entry is {entry!r}.")
    # Lines that the caller has read may still have the byte-order mark.
    return [text for entry in entries if (text := entry.removeprefix("\ufeff").strip())]
