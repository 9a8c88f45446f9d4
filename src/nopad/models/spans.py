"""From the logits of tokens to labelled spans of a text."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nopad.tensors.arrays import HostArray

if TYPE_CHECKING:
    import tokenizers

_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
_ROLE = "(?P<role>[BIMESLU])"  # begin; inside or middle; end or last; single or unit


class Span(NamedTuple):
    """`text[start:end]` is a `label`. The score is the mean probability of its words' tags."""

    label: str
    start: int
    end: int
    score: float


Span.__module__ = "nopad.models"  # pickles name the public path, which never moves


class Window(NamedTuple):
    """The model reads the tokens of `seen`, and is believed for those of `kept` among them."""

    seen: slice
    kept: slice


def windows(count: int, room: int) -> Iterator[Window]:
    """They overlap by a quarter, so that every token has some context on both sides."""
    margin, start = room // 8, 0
    while start + room < count:
        yield Window(slice(start, start + room), slice(margin if start else 0, room - margin))
        start += room - 2 * margin
    yield Window(slice(start, count), slice(margin if start else 0, count - start))


def spans_of(
    text: str, encoding: "tokenizers.Encoding", logits: HostArray, labels: Sequence[str]
) -> list[Span]:
    """A word has the tag of its first token."""
    best, parts = logits.argmax(axis=1), _roles_and_labels(tuple(labels))
    chances = 1 / np.exp(logits - logits.max(axis=1)[:, None]).sum(axis=1)
    groups: list[tuple[str, list[tuple[int, int, int]]]] = []
    open_label = None
    for word in _words(text, encoding):
        role, label = parts[best[word[0]]]
        if label != open_label or role in "BSU":
            groups.append((label, []))
        groups[-1][1].append(word)
        open_label = label if role in "BIM" else None
    return [
        Span(label, words[0][1], words[-1][2], float(chances[[it[0] for it in words]].mean()))
        for label, words in groups
        if label != "O"
    ]


@lru_cache(maxsize=16)
def _roles_and_labels(tags: tuple[str, ...]) -> list[tuple[str, str]]:
    """Only all tags together tell the scheme: "E-MAIL" or "PLAN_B" may be a bare label."""
    inside = [tag for tag in tags if tag != "O"]
    if any(re.match("[BI][-_].", tag) for tag in inside):
        scheme = f"{_ROLE}[-_](?P<label>.+)"
    elif all(re.fullmatch(f".+[-_]{_ROLE}", tag) for tag in inside):
        scheme = f"(?P<label>.+)[-_]{_ROLE}"
    elif "B" in inside and all(re.fullmatch(_ROLE, tag) for tag in inside):
        scheme = f"{_ROLE}(?P<label>)"
    else:
        return [("I", tag) for tag in tags]
    found = ((tag, re.fullmatch(scheme, tag)) for tag in tags)
    return [(it["role"], it["label"]) if it else ("I", tag) for tag, it in found]


def _words(text: str, encoding: "tokenizers.Encoding") -> list[tuple[int, int, int]]:
    """The first token, the start and the end of each word.

    Some tokenizers part words only at spaces. Here punctuation parts them too, and in a script
    that has no spaces, each token is a word.
    """
    words: list[tuple[int, int, int]] = []
    numbers = encoding.word_ids
    for token, (start, end) in enumerate(encoding.offsets):
        start = end - len(text[start:end].lstrip())
        if token and numbers[token] == numbers[token - 1]:
            first, begun, reached = words[-1]
            if begun == reached:  # a token for the space before the word
                words[-1] = first, start, end
                continue
            if start < reached or all(map(_joins, text[reached - 1] + text[start : start + 1])):
                words[-1] = first, begun, max(reached, end)
                continue
        words.append((token, start, end))
    return [word for word in words if word[1] < word[2]]


def _joins(character: str) -> bool:
    is_letter = unicodedata.category(character)[0] in "LMN"
    return is_letter and not unicodedata.name(character, "").startswith(_UNSPACED)
