"""What each class of an acoustic model spells."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from nopad.ops.beam.cpu.trie import code_points
from nopad.ops.beam.cpu.words import Spellings
from nopad.ops.ctc.checks import as_scores
from nopad.tensors.arrays import Array, HostArray, to_host
from nopad.tensors.checks import as_int
from nopad.tensors.errors import FormatError
from nopad.tensors.text import FilePath, read_json, read_text

Labels = Iterable[str] | Mapping[str, int] | FilePath

_BLANK = re.compile(r"[<\[](pad|blank|blk|eps|ctc)[>\]]", re.IGNORECASE)
_SILENT = re.compile(rf"{_BLANK.pattern}|[<\[](/?s|bos|eos|sos/eos|cls|sep|mask)[>\]]|", re.I)
_UNKNOWN = re.compile(r"[<\[]unk[>\]]", re.IGNORECASE)


class Vocabulary:
    """A class spells its piece, in which a space parts words. The blank's is empty."""

    def __init__(self, pieces: list[str], blank: int) -> None:
        self.pieces, self.blank = [re.sub(r"\s", " ", piece) for piece in pieces], blank
        spaces = np.array([piece.count(" ") for piece in self.pieces], np.int64)
        self.spellings = Spellings(*code_points(self.pieces), spaces)
        self.letters = {*"".join(p for p in self.pieces if not _UNKNOWN.fullmatch(p.strip()))}
        self.ids = {piece: at for at, piece in reversed([*enumerate(self.pieces)]) if piece}
        self._longest = max(map(len, self.pieces))

    def checked(self, op: str, logits: Array) -> HostArray:
        """`(frames, classes)` scores, on the host."""
        scores, _ = as_scores(op, logits, 0)
        if scores.shape[1] != len(self.pieces):
            raise ValueError(
                f"{op}: logits has {scores.shape[1]} classes, but the vocabulary has "
                f"{len(self.pieces)} labels. It needs one for each class, in order, the blank and "
                "any special tokens included."
            )
        return to_host(scores)

    def text_of(self, labels: HostArray) -> str:
        return " ".join("".join([self.pieces[label] for label in labels.tolist()]).split())

    def spell(self, word: str, *, is_first: bool) -> list[int] | None:
        """The fewest labels for a word and the space before it, which a first word may lack."""
        text = f" {word}"
        best: dict[int, list[int]] = {0: [], 1: []} if is_first else {0: []}
        for end in range(1, len(text) + 1):
            for start in range(max(0, end - self._longest), end):
                label = self.ids.get(text[start:end])
                if label is None or start not in best:
                    continue
                if end not in best or len(best[start]) + 1 < len(best[end]):
                    best[end] = [*best[start], label]
        return best.get(len(text))

    def why_unspelt(self, text: str) -> str:
        missing = [letter for letter in dict.fromkeys(text) if letter not in self.letters]
        if not missing:
            return "no sequence of labels makes it"
        reason = f"no label has {' or '.join(map(repr, missing[:5]))}"
        for case, changed in ("upper", text.upper()), ("lower", text.lower()):
            if self.letters.issuperset(changed.replace(" ", "")) and " " not in missing:
                return f"{reason}, since the vocabulary is in {case} case"
        return reason


def vocabulary_of(op: str, labels: list[str], blank: int) -> Vocabulary:
    blank = as_int(op, "blank", blank)
    if not 0 <= blank < len(labels):
        raise IndexError(
            f"{op}: blank is {blank}, but the vocabulary has {len(labels)} labels, so it must be "
            f"in [0, {len(labels)}). The blank needs a label too, such as ''."
        )
    if not _SILENT.fullmatch(labels[blank]):
        for at, label in enumerate(labels):
            if not label or _BLANK.fullmatch(label):
                raise ValueError(
                    f"{op}: blank is {blank}, whose label is {labels[blank]!r}, while label {at} "
                    f"is {label!r}. Pass blank={at}, or if {blank} is right, make its label ''."
                )
    return Vocabulary(_pieces_of([*labels[:blank], "", *labels[blank + 1 :]]), blank)


def _pieces_of(labels: list[str]) -> list[str]:
    marks_starts = any(label.startswith("▁") for label in labels)
    marks_joins = not marks_starts and any(re.match("##[^#]", label) for label in labels)

    def piece_of(label: str) -> str:
        if _SILENT.fullmatch(label):
            return ""
        if marks_joins:
            return label[2:] if label.startswith("##") and label != "##" else f" {label}"
        if marks_starts:
            return label.replace("▁", " ")
        return " " if label == "<space>" or (label == "|" and " " not in labels) else label

    return [piece_of(label) for label in labels]


def read_labels(op: str, given: Labels) -> list[str]:
    if isinstance(given, str) and not os.path.exists(given):
        raise FileNotFoundError(
            f"{op}: vocabulary is the string {given!r}, and no file has that name. "
            "For a label per character, pass list(vocabulary)."
        )
    if isinstance(given, str | os.PathLike):
        given = read_json(given) if Path(given).suffix.lower() == ".json" else _read_lines(given)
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
    labels = list(given)
    for label in labels:
        if not isinstance(label, str):
            raise TypeError(f"{op}: vocabulary must hold strings, but one label is {label!r}.")
    return labels


def _read_lines(path: FilePath) -> list[str] | dict[str, int]:
    """A label per line, or on every line a label and its id. One space is the label " "."""
    lines = [line.strip(" \t") or line for line in read_text(path).split("\n")]
    lines = [line for line in lines if line == " " or line.strip(" \t")]
    pairs = [re.fullmatch(r"(\S+)[ \t]+(\d+)", line) for line in lines if line != " "]
    if pairs and all(pairs):
        return {pair[1]: int(pair[2]) for pair in pairs if pair}
    for line in lines:
        if len(line.split()) > 1:
            raise FormatError(
                f"{path}: the line {line!r} has several fields. Every line must be a label, or "
                "every line a label and its id."
            )
    return lines
