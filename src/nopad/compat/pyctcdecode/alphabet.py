"""Labels in pyctcdecode's form: "" is the blank, " " or "▁" parts words, and "⁇" is unknown."""

import json
import re
from collections import Counter
from collections.abc import Iterable

from nopad.tensors.errors import FormatError


class Alphabet:
    """The label of each class, and whether the labels are subwords."""

    __module__ = "nopad.compat.pyctcdecode"

    def __init__(self, labels: Iterable[str], is_bpe: bool) -> None:
        self._labels, self.is_bpe = tuple(labels), is_bpe

    @property
    def labels(self) -> list[str]:
        """The labels, in the order of the classes."""
        return list(self._labels)

    @classmethod
    def build_alphabet(cls, labels: Iterable[str]) -> "Alphabet":
        """The blank is "" or a pad token, else "_" among characters, else a new class."""
        labels = list(labels)
        for label, count in Counter(labels).items():
            if not isinstance(label, str):
                raise TypeError(f"Alphabet: labels must be strings, but one is {label!r}.")
            if count > 1:
                raise ValueError(f"Alphabet: the label {label!r} occurs {count} times. Rename one.")
        marks_joins = any(label.startswith("##") for label in labels)
        is_bpe = marks_joins or any(label.startswith("▁") for label in labels)

        def standard(label: str) -> str:
            if label.lower() in ("", "<pad>", "[pad]"):
                return ""
            if label.lower() in ("<unk>", "[unk]"):
                return "▁⁇▁" if is_bpe else "⁇"
            if marks_joins and not re.fullmatch(r"[<\[].+[>\]]", label):
                return label[2:] if label.startswith("##") else f"▁{label.removeprefix('▁')}"
            return " " if label == "|" and not is_bpe and " " not in labels else label

        labels = [standard(label) for label in labels]
        if "" not in labels and "_" in labels and not is_bpe:
            labels[labels.index("_")] = ""
        return cls(labels if "" in labels else [*labels, ""], is_bpe)

    def dumps(self) -> str:
        """The text of `alphabet.json`."""
        return json.dumps({"labels": self.labels, "is_bpe": self.is_bpe})

    @classmethod
    def loads(cls, s: str) -> "Alphabet":
        """Undo `dumps`."""
        match json.loads(s):
            case {"labels": list(labels), "is_bpe": bool(is_bpe)}:
                if all(isinstance(label, str) for label in labels):
                    return cls(labels, is_bpe)
        raise FormatError('an alphabet must have "labels", a list of strings, and "is_bpe".')
