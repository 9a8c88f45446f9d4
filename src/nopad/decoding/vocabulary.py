"""What each class of an acoustic model spells."""

import functools
import re
from collections import defaultdict

import numpy as np

from nopad.decoding.scripts import APOSTROPHES, UNSPACED, is_mark, plain_script, script_of
from nopad.decoding.subwords import BLANK, SILENT, TAG, pieces_of, readable, to_bytes
from nopad.ops.beam.cpu.letters import ALONE, BYTE, SPACE, kind_of
from nopad.ops.beam.cpu.trie import code_points
from nopad.ops.beam.cpu.words import Spellings
from nopad.ops.ctc.checks import as_scores
from nopad.tensors.arrays import Array, HostArray, to_host
from nopad.tensors.checks import as_int

_UNKNOWN = re.compile(r"[<\[]unk[>\]]", re.IGNORECASE)


class Vocabulary:
    """A class spells its piece: see `subwords`. The blank's is empty.

    Without a script, only spaces part words. Released streams hold `pieces` and `blank`.
    """

    def __init__(self, pieces: list[str], blank: int, script: HostArray | None = None) -> None:
        self.pieces, self.blank = [re.sub(r"\s", " ", piece) for piece in pieces], blank
        self.script = plain_script({*"".join(pieces)}) if script is None else script
        self.letters = {*"".join(p for p in self.pieces if not _UNKNOWN.fullmatch(p.strip()))}
        self.single_letters = {piece for piece in self.pieces if len(piece) == 1}
        letters, offsets = code_points(self.pieces)

        def count_in_each(counts: HostArray) -> HostArray:
            return np.diff(np.append(0, counts.cumsum())[offsets])

        is_space = letters == SPACE
        breaks = count_in_each(is_space | (self.script[letters] != 0))
        self.spellings = Spellings(letters, offsets, count_in_each(is_space), breaks, self.script)

    @functools.cached_property
    def labels_by_bytes(self) -> dict[bytes, list[int]]:
        """By what they spell, apart from the spaces around it."""
        found = defaultdict(list)
        for label, piece in enumerate(self.pieces):
            found[to_bytes(piece.strip())].append(label)
        return dict(found)

    @functools.cached_property
    def most_bytes(self) -> int:
        return max(map(len, self.labels_by_bytes))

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
        pieces = "".join([self.pieces[label] for label in labels.tolist()])
        return " ".join(readable(pieces).split())

    def has_letters_of(self, text: str) -> bool:
        return self.letters.issuperset(text) or all(map(self._has_letter, text))

    def _has_letter(self, letter: str) -> bool:
        as_bytes = letter.encode(errors="replace").decode("ascii", "surrogateescape")
        return letter in self.letters or self.letters.issuperset(as_bytes)

    def stands_alone(self, letter: str) -> bool:
        return ord(letter) < len(self.script) and kind_of(self.script, ord(letter)) == ALONE

    def last_word_start(self, labels: HostArray) -> int:
        """The last of the labels that begins a word after others, or 0."""
        pieces = [self.pieces[label] for label in labels.tolist()]
        for at in range(len(pieces) - 1, 0, -1):
            if not (piece := pieces[at]).strip():
                continue
            if piece[0] == " " or pieces[at - 1].endswith(" "):
                return at
            is_bytes = kind_of(self.script, ord(piece[0])) == BYTE
            first = readable("".join(pieces[at : at + 4]))[0] if is_bytes else piece[0]
            if first != "\ufffd" and self.stands_alone(first):
                return at
        return 0

    def why_unspelt(self, text: str) -> str:
        missing = [it for it in dict.fromkeys(text.replace(" ", "")) if not self._has_letter(it)]
        if not missing:
            return "no sequence of labels makes it"
        reason = f"no label has {' or '.join(map(repr, missing[:5]))}"
        for case, changed in ("upper", text.upper()), ("lower", text.lower()):
            if self.has_letters_of(changed.replace(" ", "")):
                return f"{reason}, since the vocabulary is in {case} case"
        return reason


def vocabulary_of(
    op: str, labels: list[str], blank: int, *, has_model: bool, has_lexicon: bool
) -> Vocabulary:
    blank = as_int(op, "blank", blank)
    if not 0 <= blank < len(labels):
        raise IndexError(
            f"{op}: blank is {blank}, but the vocabulary has {len(labels)} labels, so it must be "
            f"in [0, {len(labels)}). The blank needs a label too, such as ''."
        )
    if not SILENT.fullmatch(labels[blank]):
        for at, label in enumerate(labels):
            if not label or BLANK.fullmatch(label):
                raise ValueError(
                    f"{op}: blank is {blank}, whose label is {labels[blank]!r}, while label {at} "
                    f"is {label!r}. Pass blank={at}, or if {blank} is right, make its label ''."
                )
    pieces = pieces_of([*labels[:blank], "", *labels[blank + 1 :]])
    letters = "".join({*"".join(pieces)})
    # Where no label spells a space, a word may end anywhere. But in a script that has spaces, a
    # lexicon then lists whole texts, such as commands.
    all_alone = not re.search(r"\s", letters) and (
        not has_lexicon or bool(UNSPACED.search(letters))
    )
    # Without punctuation an apostrophe is a letter, so that a model or lexicon mends stray ones.
    marks = {*filter(is_mark, "".join(it for it in pieces if not TAG.fullmatch(it.strip())))}
    has_quotes = not (marks <= {" ", "-", *APOSTROPHES} and (has_model or has_lexicon))
    return Vocabulary(pieces, blank, script_of(letters, all_alone=all_alone, has_quotes=has_quotes))
