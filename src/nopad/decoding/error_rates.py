"""Word and character error rates."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from nopad.moved import public
from nopad.ops.edit.cpu.edits import count_edits
from nopad.tensors.arrays import HostArray


@public("nopad.decoding")
@dataclass(frozen=True)
class ErrorRate:
    """The edits that turn references into hypotheses, and their share of the references' length."""

    rate: float
    substitutions: int
    insertions: int
    deletions: int


def error_rate(
    hypotheses: str | Iterable[str], references: str | Iterable[str], *, unit: str = "word"
) -> ErrorRate:
    """The fewest edits between each pair of texts, summed, over the length of all references.

    Letter case and punctuation count. Of equally short alignments, one with most matches is taken.

    Args:
        hypotheses: One text, or N.
        references: As many true texts.
        unit: "word", or "character" ("char" for short). White space between two words counts as
            one character, and at either end as none.

    Returns:
        `.rate`, `.substitutions`, `.insertions` and `.deletions`. If all references are empty, the
        rate is 0 without insertions, and infinite with them.

    Example:
        >>> error_rate(["the cat sat down", "hello"], ["the hat sat", "hello"])
        ErrorRate(rate=0.5, substitutions=1, insertions=1, deletions=0)
    """
    if unit not in ("word", "character", "char"):
        raise ValueError(f"error_rate: unit must be 'word' or 'character', but is {unit!r}.")
    ids: dict[str, int] = {}
    ours, offsets = _tokens("hypotheses", hypotheses, unit, ids)
    theirs, reference_offsets = _tokens("references", references, unit, ids)
    if len(offsets) != len(reference_offsets):
        raise ValueError(
            f"error_rate: there are {len(offsets) - 1} hypotheses but "
            f"{len(reference_offsets) - 1} references. Give one text of each per utterance."
        )
    edits, substitutions = count_edits(ours, offsets, theirs, reference_offsets)
    insertions = (edits - substitutions + len(ours) - len(theirs)) // 2
    rate = edits / len(theirs) if len(theirs) else math.inf if edits else 0.0
    return ErrorRate(rate, substitutions, insertions, edits - substitutions - insertions)


def _tokens(
    name: str, texts: str | Iterable[str], unit: str, ids: dict[str, int]
) -> tuple[HostArray, HostArray]:
    if isinstance(texts, dict | set) or not isinstance(texts, Iterable):
        raise TypeError(
            f"error_rate: {name} must be a text or a list of texts, not {type(texts).__name__}."
        )
    values: list[int] = []
    offsets = [0]
    for at, text in enumerate([texts] if isinstance(texts, str) else texts):
        if not isinstance(text, str):
            raise TypeError(
                f"error_rate: {name}[{at}] must be a string, not {type(text).__name__}. Of a "
                "decoder's result, pass the best hypothesis's .text."
            )
        tokens = text.split() if unit == "word" else " ".join(text.split())
        values += [ids.setdefault(token, len(ids)) for token in tokens]
        offsets.append(len(values))
    return np.array(values, np.int64), np.array(offsets, np.int64)
