"""Telling a dictionary's entries from titles, headers and stray columns, in any phoneme set.

Phonemes are short, recur, and are spelled alike. So each line is held against the others.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

_SILENCE = re.compile(r"(sil|sp|spn|nsn|oov)(_\w)?|\+.+\+", re.IGNORECASE)  # Kaldi's and Sphinx's
_NO_PHONEME = re.compile(
    r"""[,;/()\[\]] | .["*]$ | ^< | ^(--+|%)$  # separators, quotes, markup and comment marks
    | \.\d | \d% | \de-\d                      # probabilities
    | ^[^\W\d_]{5,}\W*$                        # words""",
    re.VERBOSE,
)
_WORDLIKE = re.compile(r"[A-Za-z]{3,}[.:]?|\d\d+")  # or a syllable's final or tone, if it recurs
_NUMBER_OR_MARK = re.compile(r"[-\d=:|>*.\u2013\u2014\u2192]+")
_GAP = re.compile(r"\t\s*|\s{2,}")


class Entry(NamedTuple):
    number: int
    text: str
    fields: list[str]


def faults(entries: list[Entry]) -> Iterator[tuple[int, str]]:
    """The number of each line that is no entry, and the reason."""

    def is_usual(test: Callable[[Entry], object]) -> bool:
        return 2 * sum(bool(test(entry)) for entry in entries) > len(entries)

    # One line may have these by chance, as "1,000" has a comma. Most lines may not.
    layouts: dict[str, Callable[[Entry], object]] = {
        "looks like CSV": lambda e: re.search(r""".[,;:|=]|^(["']).*\1$""", e.fields[0]),
        "is not alone in the first column": lambda e: _has_phrase(e.text, 2, slice(1)),
        "is followed by more than one column": lambda e: _has_phrase(e.text, 3, slice(1, None)),
        "looks like a phoneme, and the last column like the word": lambda e: _is_swapped(e.fields),
        "has a column of numbers or marks": lambda e: any(
            map(_NUMBER_OR_MARK.fullmatch, e.fields[1:2] + e.fields[1:][-1:])
        ),
    }
    usual = {fault: test for fault, test in layouts.items() if is_usual(test)}
    uses = Counter(symbol for _, _, fields in entries for symbol in fields[1:])
    strays = _strays(uses)
    for entry in entries:
        number, text, (word, *phonemes) = entry
        yield from ((number, f"{word!r} {fault}") for fault, test in usual.items() if test(entry))
        if re.search(r"[^\W\d][,;|]|\w:$", word):
            yield number, f"{word!r} holds a separator"
        if re.match(r"\S+ +\S[^\t]*\t", text):
            yield number, f"{word!r} is not alone in the first column"
        if not phonemes:
            yield number, f"{word!r} has no phonemes"
        yield from (
            (number, f"{s!r} does not look like a phoneme") for s in phonemes if s in strays
        )
        if len(word) > 3 * len(phonemes) and all(
            uses[symbol] == 1 and not _SILENCE.fullmatch(symbol) for symbol in phonemes
        ):
            yield number, f"{text!r} looks like a title or a header"


def _is_swapped(fields: list[str]) -> bool:
    first, last = fields[0], fields[-1]
    is_word = re.fullmatch(r"[A-Za-z']{3,}", last) and not _SILENCE.fullmatch(last)
    return bool(is_word and re.fullmatch(r"[A-Za-z]{1,2}\d?", first))


def _has_phrase(text: str, least: int, columns: slice) -> bool:
    """Whether the line has at least so many columns, and a space inside one of those picked."""
    found = _GAP.split(text)
    return len(found) >= least and " " in "".join(found[columns])


def _strays(uses: Counter[str]) -> set[str]:
    capitals = 2 * sum(n for symbol, n in uses.items() if symbol.isupper()) > uses.total()
    return {
        symbol
        for symbol, count in uses.items()
        if not _SILENCE.fullmatch(symbol)
        and (
            _NO_PHONEME.search(symbol)
            or (_WORDLIKE.fullmatch(symbol) and (count == 1 or (capitals and len(symbol) > 3)))
            or (capitals and not symbol.isupper())
        )
    }
