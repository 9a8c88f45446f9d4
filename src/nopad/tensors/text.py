"""Bytes to text, for every file that we read: UTF-8, with or without a byte-order mark."""

import gzip
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase, BufferedReader
from pathlib import Path
from typing import Any

from nopad.tensors.errors import FormatError, blaming

FilePath = str | os.PathLike[str]

ENCODING = "utf-8-sig"


def as_text(data: bytes, name: object, encoding: str = ENCODING, first_line: int = 1) -> str:
    """Every line of the result ends in a plain line feed. Errors start with `name`."""
    wanted = "UTF-8" if encoding == ENCODING else encoding
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + first_line
        raise FormatError(
            f"{name}: it is not {wanted} text (line {line}). Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise FormatError(
            f"{name}: it is not {wanted} text, since it holds NUL characters, as UTF-16 and binary "
            "files do. Save it as UTF-8."
        )
    return re.sub(r"\r\r?\n|\r", "\n", text)


def read_text(path: FilePath, encoding: str = ENCODING) -> str:
    return as_text(Path(path).read_bytes(), path, encoding)


def read_json(path: FilePath) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except ValueError as error:
        raise FormatError(f"{path}: it is not JSON: {error}.") from None
    except RecursionError:
        raise FormatError(f"{path}: its JSON is nested too deeply to be read.") from None


def read_lines(path: FilePath) -> list[str]:
    """The lines of a corpus, which may be gzipped."""
    with open(path, "rb") as file, blaming(Path(path)), unpacking(file) as stream:
        data = stream.read()
    lines = as_text(data, path).split("\n")  # splitlines also cuts at what a word may hold
    for number, line in enumerate(lines, 1):
        if line.startswith("\ufeff"):
            raise FormatError(
                f"{path}: line {number} starts with a byte-order mark, as where two files were "
                "joined. Remove it."
            )
    return lines


@contextmanager
def unpacking(file: BufferedReader) -> Iterator[BufferedIOBase]:
    """The file itself or, if it is gzipped, its contents."""
    try:
        # A pipe may show only one byte, and no text starts with this one.
        yield gzip.GzipFile(fileobj=file) if file.peek(1).startswith(b"\x1f") else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        place = f" before byte {file.tell()}" if file.seekable() else ""
        raise FormatError(f"its gzip data is truncated or damaged{place}: {error}.") from None
