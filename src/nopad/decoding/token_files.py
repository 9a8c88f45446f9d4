"""A vocabulary's labels, from what users pass or have saved."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from nopad.tensors.checks import as_int
from nopad.tensors.errors import FormatError
from nopad.tensors.text import FilePath, read_json, read_text

Labels = Iterable[str] | Mapping[str, int] | FilePath

_WITH_AN_ID = re.compile(r"[ \t]*?([^ \t]*)[ \t]+([0-9]+)[ \t]*")
_OF_A_SPREADSHEET = re.compile(r'.+[,;] ?"?[0-9]*"?[,;]*|[0-9]*[,;].+|".+"(\s.*)?')
_OF_JSON = re.compile(r'\s*[\[{]\s*"[^"\n]*"[:,]')
_FORMS = "Every line must be a label, or every line a label, a space and its id."


def read_labels(op: str, given: Labels) -> list[str]:
    if isinstance(given, str) and not os.path.exists(given):
        raise FileNotFoundError(
            f"{op}: vocabulary is the string {given!r}, and no file has that name. "
            "For a label per character, pass list(vocabulary)."
        )
    if isinstance(given, str | os.PathLike):
        given = _read_json(given) if Path(given).suffix.lower() == ".json" else _read_lines(given)
    if isinstance(given, Mapping):
        by_id = {as_int(op, f"vocabulary[{label!r}]", at): label for label, at in given.items()}
        if missing := [at for at in range(len(given)) if at not in by_id]:
            raise ValueError(
                f"{op}: the ids of {len(given)} labels must be 0 to {len(given) - 1}, each once, "
                f"but no label has {missing[0]}."
            )
        given = [by_id[at] for at in range(len(given))]
    if isinstance(given, set | frozenset):
        raise TypeError(f"{op}: vocabulary is a set, which has no order. Pass a list or a dict.")
    if not isinstance(given, Iterable):
        raise TypeError(f"{op}: vocabulary is {given!r}. Pass a list, a dict or a file's path.")
    labels = list(given)
    for label in labels:
        if not isinstance(label, str):
            raise TypeError(f"{op}: vocabulary must hold strings, but one label is {label!r:.80}.")
    return labels


def _read_json(path: FilePath) -> list[str] | dict[str, int]:
    if not isinstance(found := read_json(path), list | dict):
        raise FormatError(
            f"{path}: it holds {found!r:.80}, but a vocabulary is a list of labels, or an object "
            "from labels to ids."
        )
    return found


def _read_lines(path: FilePath) -> list[str]:
    """Most lines settle the file's form. A label that is only a space is " "."""
    if _OF_JSON.match(text := read_text(path)):
        raise FormatError(
            f"{path}: it looks like JSON, which is read only from a name that ends in .json. "
            "Rename it, or pass what json.load makes of it."
        )
    numbered = enumerate(text.split("\n"), 1)
    lines = {number: line for number, line in numbered if line == " " or line.strip(" \t")}

    def fault(number: int, problem: str) -> FormatError:
        return FormatError(f"{path}: line {number}, {lines[number]!r:.80}, {problem}. {_FORMS}")

    if not lines:
        raise FormatError(f"{path}: it has no labels. {_FORMS}")
    cells = [number for number, line in lines.items() if _OF_A_SPREADSHEET.fullmatch(line.strip())]
    if 2 * len(cells) > len(lines):
        raise fault(cells[0], "has the commas, semicolons or quotes of CSV, as most lines do")
    pairs = {number: _WITH_AN_ID.fullmatch(line) for number, line in lines.items() if line != " "}
    if 2 * sum(bool(pair and pair[1]) for pair in pairs.values()) < max(len(pairs), 1):
        for number, line in lines.items():
            if re.search(r"[^ \t][ \t]+[^ \t]", line):
                raise fault(number, "has several fields")
        return [line.strip(" \t") or line for line in lines.values()]
    by_id: dict[int, str] = {}
    for number, pair in pairs.items():
        if not pair:
            raise fault(number, "is not a label and its id, as other lines are")
        if (at := int(pair[2])) in by_id or at >= len(pairs):
            raise fault(number, f"does not fit: ids must be 0 to {len(pairs) - 1}, each once")
        by_id[at] = pair[1] or " "
    return [by_id[at] for at in range(len(by_id))]
