"""Reading an ARPA file, a block at a time, into hash tables that its header gives the size of."""

import re
from collections.abc import Callable
from typing import NoReturn

import numpy as np

from nopad.ngram import arpa_entries as entries
from nopad.ngram.source import Source
from nopad.ngram.tables import Level, Ngrams, make_ngrams
from nopad.tensors.arrays import HostArray
from nopad.tensors.errors import FormatError
from nopad.tensors.limits import check_fits
from nopad.tensors.text import ENCODING

_BLOCK_BYTES = 4 << 20
_LONGEST_LINE = 1 << 20
_COUNT = re.compile(rb"ngram\s+(\d{1,9})\s*=\s*(\d{1,18})")
_WORD = re.compile(r"^[ \t\r]*[^ \t\r\n]+[ \t\r]+([^ \t\r\n]+)", re.MULTILINE)
_UNKNOWN = "<unk>", "<UNK>"
_MISSING_UNKNOWN = -100  # as KenLM scores it
_FAULTS = {
    entries.BAD_PROBABILITY: "it must start with a log10 probability, a number of 0 or less",
    entries.BAD_BACKOFF: "only a back-off weight may follow the words of a {length}-gram",
    entries.TOO_SHORT: "it has too few words for a {length}-gram",
    entries.TOO_LONG: "it has too many fields for a {length}-gram",
    entries.NEW_WORD: "it has a word that is not among the 1-grams",
    entries.REPEATED: "it repeats an earlier {length}-gram",
    entries.SURPLUS: "the header announces only {count} {length}-grams, and this is one more",
}


class _Text:
    """A cursor over a file's lines. `block` holds whole lines, and `at` starts line `line`."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.block, self.at, self.line = b"", 0, 1

    def _read_block(self) -> bool:
        """Whether there was another."""
        block, rest = self._source.read(_BLOCK_BYTES), self._source.rest_of_line(_LONGEST_LINE)
        if len(rest) == _LONGEST_LINE:
            line = self.line + block.count(b"\n")
            raise FormatError(f"line {line} is too long for an ARPA file.")
        self.block, self.at = block + rest, 0
        if block and not self.block.endswith(b"\n"):
            self.block += b"\n"
        return bool(self.block)

    def peek(self) -> bytes:
        """Move to a line that is not blank, and return it. At the end it is empty."""
        while self.at < len(self.block) or self._read_block():
            if line := self.block[self.at : self.block.index(b"\n", self.at)].strip(b" \t\r"):
                return line
            self.skip()
        return b""

    def skip(self) -> None:
        self.at, self.line = self.block.index(b"\n", self.at) + 1, self.line + 1

    def expect(self, mark: str) -> None:
        if self.peek() != mark.encode():
            self.refuse(f"{mark} was expected")
        self.skip()

    def refuse(self, cause: str) -> NoReturn:
        if not (line := self.peek()):
            raise FormatError(f"it is truncated after line {self.line - 1}: {cause}.")
        raise FormatError(f"line {self.line} is {line[:80].decode(errors='replace')!r}: {cause}.")


def read_arpa(source: Source, listing: list[HostArray] | None) -> tuple[Ngrams, list[str]]:
    """The tables hold only hashes. `listing` gains the ids of the 2-grams, 3-grams and so on."""
    text = _Text(source)
    counts = _read_counts(text, source.most_bytes)
    ngrams, words = _empty_tables(counts), list[str]()
    vocabulary = np.zeros(2 * (counts[0] + 2) * entries.WORD_SLOT_BYTES, np.uint8)
    ids, listed = np.empty(len(counts), np.int64), np.empty((0, 1), np.int32)

    def parse(block: bytes, at: int, length: int, done: int, count: int) -> tuple[int, ...]:
        data = np.frombuffer(block, np.uint8)
        return entries.parse_entries(data, at, ngrams, length, done, count, vocabulary, ids, listed)

    for length, count in enumerate(counts, 1):
        text.expect(f"\\{length}-grams:")
        if listing is not None and length > 1:
            listing.append(listed := np.empty((count, length), np.int32))
        done = 0
        while text.peek()[:1] not in (b"", b"\\"):
            end, lines, done, fault = parse(text.block, text.at, length, done, count)
            if length == 1:
                words += _words_before(text, end)
            text.at, text.line = end, text.line + lines
            if fault == entries.REPEATED and length == 1 and text.peek().split()[1] == b"</s>":
                # A well-known recipe adds </s> whether or not it is there. KenLM uses the first.
                text.skip()
                count -= 1
            elif fault:
                text.refuse(_FAULTS[fault].format(length=length, count=count))
        if done < count:
            text.refuse(f"the header announces {count} {length}-grams, but there are {done}")
        if length == 1:
            _join_unknowns(ngrams, words, vocabulary, parse)
    text.expect("\\end\\")
    if text.peek():  # which also takes gzip to its checksum
        text.refuse("nothing may follow \\end\\")
    return ngrams, words


def _join_unknowns(
    ngrams: Ngrams, words: list[str], vocabulary: HostArray, parse: Callable[..., object]
) -> None:
    """As in KenLM, both spellings are one word, with the weights of the later."""
    weights = ngrams.data[: 8 * (len(words) + 1)].view(np.float32).reshape(-1, 2)
    found = sorted(words.index(spelling) for spelling in _UNKNOWN if spelling in words)
    first, last = (found[0], found[-1]) if found else (len(words), len(words))
    kept = weights[last].copy() if found else (_MISSING_UNKNOWN, 0)
    for spelling in _UNKNOWN:
        if spelling not in words:
            parse(f"0 {spelling}\n".encode(), 0, 1, first, first + 1)
    ids = vocabulary.view(np.int32)[2::3]
    ids[ids == last], weights[first] = first, kept
    words[first : first + 1] = words[last : last + 1] = ["<unk>"]


def _read_counts(text: _Text, most_bytes: float) -> list[int]:
    while (line := text.peek().decode(ENCODING, "replace")) != "\\data\\":
        if line.startswith(("iARPA", "qARPA")):
            text.refuse("this is IRSTLM's own format. Convert it with compile-lm --text=yes")
        if "\r" in line and "\\data\\" in line:
            raise FormatError("its lines end in a bare carriage return. Save it with line feeds.")
        if not text.peek():
            raise FormatError(
                f"it is neither a KenLM binary nor an ARPA file in UTF-8, gzipped or not: none of "
                f"its {text.line - 1} lines is \\data\\."
            )
        text.skip()
    text.skip()
    counts: list[int] = []
    while not (counts and text.peek().startswith(b"\\")):
        match = _COUNT.fullmatch(text.peek())
        if not match or int(match[1]) != len(counts) + 1:
            text.refuse(f"'ngram {len(counts) + 1}=' and a count were expected")
        counts.append(int(match[2]))
        if 4 * sum(counts) > most_bytes:
            text.refuse("the file is too short for so many, so it is truncated or damaged")
        text.skip()
    return counts


def _empty_tables(counts: list[int]) -> Ngrams:
    levels = [Level(0, counts[0] + 1, 8)]  # with room for <unk>
    end = 8 * levels[0].size
    for length, count in enumerate(counts[1:], 2):
        levels.append(Level(end, count * 3 // 2 + 1, 16 if length < len(counts) else 12))
        end += levels[-1].size * levels[-1].width
    check_fits(end)
    return make_ngrams(np.zeros(end, np.uint8), levels, is_trie=False)


def _words_before(text: _Text, end: int) -> list[str]:
    try:
        return _WORD.findall(text.block[text.at : end].decode())
    except UnicodeDecodeError as error:
        line = text.line + error.object.count(b"\n", 0, error.start)
        raise FormatError(f"line {line} is not UTF-8. Convert the file, as with iconv.") from None
