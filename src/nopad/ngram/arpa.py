"""Reading an ARPA file, a block at a time, into hash tables that its header gives the size of."""

import codecs
import gzip
import logging
import os
import re
import time
import zlib
from io import BufferedReader
from typing import NoReturn

import numpy as np

from nopad.ngram import arpa_entries as entries
from nopad.ngram.tables import Level, Ngrams, make_ngrams
from nopad.tensors.errors import FormatError
from nopad.tensors.limits import check_fits

_BLOCK_BYTES = 4 << 20
_LONGEST_LINE = 1 << 20
_SECONDS_PER_REPORT = 2.0
_BEST_COMPRESSION = 1032  # of gzip
_COUNT = re.compile(rb"ngram\s+(\d{1,9})\s*=\s*(\d{1,18})")
_WORD = re.compile(r"^[ \t\r]*[^ \t\r\n]+[ \t\r]+([^ \t\r\n]+)", re.MULTILINE)
_MISSING_UNKNOWN = b"-100 <unk>\n"  # as KenLM scores it
_FAULTS = {
    entries.BAD_PROBABILITY: "it must start with a log10 probability, a number of 0 or less",
    entries.BAD_BACKOFF: "only a back-off weight may follow the words of a {length}-gram",
    entries.TOO_SHORT: "it has too few words for a {length}-gram",
    entries.TOO_LONG: "it has too many fields for a {length}-gram",
    entries.NEW_WORD: "it has a word that is not among the 1-grams",
    entries.REPEATED: "it repeats an earlier {length}-gram",
    entries.SURPLUS: "the header announces only {count} {length}-grams, and this is one more",
}

_log = logging.getLogger("nopad")


class _Text:
    """A cursor over a file's lines. `block` holds whole lines, and `at` starts line `line`."""

    def __init__(self, file: BufferedReader) -> None:
        is_gzipped = file.peek(2).startswith(b"\x1f\x8b")
        self._file, self._size = file, os.fstat(file.fileno()).st_size
        self._stream = gzip.GzipFile(fileobj=file) if is_gzipped else file
        self._reported = time.monotonic()
        self.most_bytes = self._size * (_BEST_COMPRESSION if is_gzipped else 1)
        self.block, self.at, self.line = b"", 0, 1
        self._read_block()
        self.block = self.block.removeprefix(codecs.BOM_UTF8)

    def _read_block(self) -> None:
        try:
            block, rest = self._stream.read(_BLOCK_BYTES), self._stream.readline(_LONGEST_LINE)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise FormatError(
                f"its gzip data is truncated or damaged before byte {self._file.tell()}: {error}."
            ) from None
        if len(rest) == _LONGEST_LINE:
            line = self.line + block.count(b"\n")
            raise FormatError(f"line {line} is too long for an ARPA file.")
        self.block, self.at = block + rest, 0
        if block and not self.block.endswith(b"\n"):
            self.block += b"\n"
        if rest and time.monotonic() - self._reported >= _SECONDS_PER_REPORT:
            # A warning, since Python shows nothing less by default.
            _log.warning("Loading %s: %d%%", self._file.name, 100 * self._file.tell() / self._size)
            self._reported = time.monotonic()

    def has_more(self) -> bool:
        if self.at == len(self.block):
            self._read_block()
        return bool(self.block)

    def peek(self) -> bytes:
        """Move to a line that is not blank, and return it. At the end it is empty."""
        while self.has_more():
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


def read_arpa(file: BufferedReader) -> tuple[Ngrams, list[str]]:
    text = _Text(file)
    counts = _read_counts(text)
    ngrams, words = _empty_tables(counts), list[str]()
    vocabulary = np.zeros(2 * (counts[0] + 1) * entries.WORD_SLOT_BYTES, np.uint8)
    ids = np.empty(len(counts), np.int64)

    def parse(block: bytes, at: int, length: int, done: int, count: int) -> tuple[int, ...]:
        data = np.frombuffer(block, np.uint8)
        return entries.parse_entries(data, at, ngrams, length, done, count, vocabulary, ids)

    for length, count in enumerate(counts, 1):
        text.expect(f"\\{length}-grams:")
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
        if length == 1 and "<unk>" not in words:
            if "<UNK>" in words:
                words[words.index("<UNK>")] = "<unk>"
            else:
                parse(_MISSING_UNKNOWN, 0, 1, count, count + 1)
                words.append("<unk>")
    text.expect("\\end\\")
    if text.peek():  # which also takes gzip to its checksum
        text.refuse("nothing may follow \\end\\")
    return ngrams, words


def _read_counts(text: _Text) -> list[int]:
    if text.peek().startswith((b"iARPA", b"qARPA")):
        text.refuse("this is IRSTLM's own format. Convert it with compile-lm --text=yes")
    while (line := text.peek()) != b"\\data\\":
        if b"\r" in line and b"\\data\\" in line:
            raise FormatError("its lines end in a bare carriage return. Save it with line feeds.")
        if not line:
            raise FormatError(
                f"it is neither a KenLM binary nor an ARPA file in UTF-8: none of its "
                f"{text.line - 1} lines is \\data\\."
            )
        text.skip()
    text.skip()
    counts: list[int] = []
    while not (counts and text.peek().startswith(b"\\")):
        match = _COUNT.fullmatch(text.peek())
        if not match or int(match[1]) != len(counts) + 1:
            text.refuse(f"'ngram {len(counts) + 1}=' and a count were expected")
        counts.append(int(match[2]))
        if 4 * sum(counts) > text.most_bytes:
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
