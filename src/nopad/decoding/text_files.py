"""Lists of labels, words and phrases, as people save them."""

import os
from collections.abc import Iterable

from nopad.tensors.text import read_text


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
