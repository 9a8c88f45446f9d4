"""Where words begin and end: the search's table of letters, and texts as it sees them."""

import functools
import re
import unicodedata
from collections.abc import Callable, Collection

import numpy as np

from nopad.ops.beam.cpu.letters import (
    ALONE,
    APOSTROPHE,
    BYTE,
    KIND_BITS,
    MARK,
    PLAIN,
    at_an_edge,
    joins,
    kind_of,
)
from nopad.tensors.arrays import HostArray

# Thai, Lao, Burmese, Khmer, Chinese and Japanese, and what stands for a broken letter.
UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u2fdf\u3005-\u3007\u3040-\u312f\u31f0-\u31ff"
    "\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\ufffd\U00020000-\U0003ffff]"
)
APOSTROPHES = "'\u2019"
_AN_APOSTROPHE = re.compile(f"[{APOSTROPHES}]")
_ZERO_WIDTH_SPACE = "\u200b"  # it parts words in Khmer and Burmese
_BYTES = slice(0xDC80, 0xDD00)  # as the error handler "surrogateescape" writes them
_IDEOGRAPHS, _ALL_LETTERS = slice(0x20000, 0x40000), 0x110000


def is_mark(letter: str) -> bool:
    """A space, punctuation, or a symbol such as a currency sign or an emoji."""
    kind = unicodedata.category(letter)[0]
    is_symbol = kind == "S" and not UNSPACED.match(letter)
    return letter.isspace() or letter == _ZERO_WIDTH_SPACE or kind == "P" or is_symbol


def plain_script(letters: Collection[str]) -> HostArray:
    """Only spaces part words. Any letter that has a case has an entry."""
    return np.zeros(max(_IDEOGRAPHS.start, 1 + ord(max(letters, default=" "))), np.int32)


def script_of(letters: Collection[str], *, all_alone: bool, has_quotes: bool) -> HostArray:
    if any(_BYTES.start <= ord(letter) < _BYTES.stop for letter in letters):
        script = _script_of_bytes().copy()
    else:
        script = plain_script(letters)
        _classify(script, letters)
    if not has_quotes:
        script[script == APOSTROPHE] = PLAIN
    if all_alone:
        script[script == PLAIN] = ALONE
    return script


def in_one_case(script: HostArray, letters: Collection[str], case: Callable[[str], str]) -> None:
    """Have words looked up in the case of a model that knows only one."""
    for letter in letters:
        if len(other := case(letter)) == 1 and other != letter:
            script[ord(letter)] |= ord(other) << KIND_BITS


@functools.cache
def _script_of_bytes() -> HostArray:
    script = np.zeros(_ALL_LETTERS, np.int32)
    _classify(script, [*map(chr, range(_IDEOGRAPHS.start))])
    script[_IDEOGRAPHS], script[_BYTES] = ALONE, BYTE
    return script


def _classify(script: HostArray, letters: Collection[str]) -> None:
    for letter in (*letters, " ", "\ufffd"):
        if is_mark(letter):
            script[ord(letter)] = MARK
        elif UNSPACED.match(letter):
            script[ord(letter)] = ALONE
    for point in map(ord, APOSTROPHES):
        script[point], script[at_an_edge(point)] = APOSTROPHE, MARK


def word_symbols(script: HostArray, text: str) -> str:
    """The text, with each apostrophe that is not between two plain letters as its own symbol."""

    def kind_at(at: int) -> int:
        is_known = 0 <= at < len(text) and ord(text[at]) < len(script)
        return kind_of(script, ord(text[at])) if is_known else MARK

    def symbol(found: re.Match[str]) -> str:
        at = found.start()
        is_edge = kind_at(at) == APOSTROPHE and not kind_at(at - 1) == kind_at(at + 1) == PLAIN
        return chr(at_an_edge(ord(found[0]))) if is_edge else found[0]

    return _AN_APOSTROPHE.sub(symbol, text)


def phrase_symbols(script: HostArray, phrase: str) -> str:
    """A hotword as its automaton reads it: with a space after each word, and no other."""
    symbols, in_a_word = [], False
    for symbol in word_symbols(script, phrase) + " ":
        is_joined = symbol != " " and joins(script, ord(symbol))
        if in_a_word and not is_joined:
            symbols.append(" ")
        if symbol != " ":
            symbols.append(f"{symbol} " if kind_of(script, ord(symbol)) == ALONE else symbol)
        in_a_word = is_joined
    return "".join(symbols)
