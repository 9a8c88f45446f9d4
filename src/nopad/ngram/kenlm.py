"""Reading a binary file of KenLM's, in format version 5.

Its parts follow each other with no index, so each size is worked out from the header: the header,
the hashes of the words, any quantisation tables, the n-grams of each length, and the words.
"""

import mmap
import struct
from typing import Any

import numpy as np

from nopad.ngram.kenlm_checks import check_ngrams
from nopad.ngram.kenlm_words import read_words
from nopad.ngram.source import Source
from nopad.ngram.tables import Level, Ngrams, make_ngrams
from nopad.tensors.errors import FormatError

MAGIC = b"mmap lm "

_VERSION_LINE = b"mmap lm http://kheafield.com/code format version 5\n"
# Known numbers, which tell the byte order and the sizes on the machine that wrote the file.
_PROBE = struct.pack("<56s3f3IQ", _VERSION_LINE, 0, 1, -0.5, 1, 2**32 - 1, 0, 1)
_PROBING, _REST_PROBING, _TRIE, _QUANTISED, _COMPRESSED, _QUANTISED_COMPRESSED = range(6)


class _Cursor:
    def __init__(self, data: mmap.mmap | bytearray) -> None:
        self.data, self.at = data, 0

    def take(self, size: int, what: str) -> int:
        """Pass over a part, and return its place."""
        if size > len(self.data) - self.at:
            raise FormatError(
                f"it is truncated or damaged: {size} bytes from byte {self.at} on should hold "
                f"{what}, but only {len(self.data) - self.at} are left."
            )
        self.at += size
        return self.at - size

    def unpack(self, code: str, what: str) -> tuple[Any, ...]:
        return struct.unpack_from(code, self.data, self.take(struct.calcsize(code), what))


def read_kenlm(source: Source) -> tuple[Ngrams, list[str]]:
    cursor = _Cursor(source.whole())
    kind, slack, counts = _read_header(cursor)
    if is_trie := kind >= _TRIE:
        word_count = cursor.unpack("<Q", "the number of words")[0] + 1
        hashes = Level(cursor.take(8 * counts[0], "the words' hashes"), counts[0], 8)
        levels = _trie_levels(cursor, kind, counts)
    else:
        word_count = cursor.unpack("<4xI", "the number of words")[0]
        hashes = _table(cursor, counts[0], slack, 12, "the words' hashes")
        levels = _hashed_levels(cursor, kind, counts, slack)
    # KenLM makes one word of <unk> and <UNK>, and a hashed file does not count an added <unk>.
    if not max(counts[0] - 1, 1) <= word_count <= counts[0] + (not is_trie):
        raise FormatError(
            f"byte {hashes.start - 8} tells of {word_count} words, but the header of {counts[0]}."
        )
    levels[0] = levels[0]._replace(size=word_count)
    ngrams = make_ngrams(np.frombuffer(cursor.data, np.uint8), levels, is_trie)
    words = read_words(ngrams, hashes, cursor.at)
    check_ngrams(ngrams, counts)
    return ngrams, words


def _read_header(cursor: _Cursor) -> tuple[int, float, tuple[int, ...]]:
    (probe,) = cursor.unpack(f"{len(_PROBE)}s", "the header")
    if not probe.startswith(_VERSION_LINE):
        line = probe.partition(b"\n")[0].decode(errors="replace")
        raise FormatError(
            f"from byte 0 it says {line!r}, but only complete files of KenLM's format version 5 "
            "are read. Load the ARPA file, or run build_binary again."
        )
    if probe != _PROBE:
        raise FormatError(
            "its header, before byte 88, is damaged, or is not from a 64-bit little-endian machine."
        )
    order, slack, kind, has_words, version = cursor.unpack("<B3xfI?3xI", "the header")
    counts = cursor.unpack(f"<{order}Q", "the header")
    cursor.take(-cursor.at % 8, "the header")
    is_known = kind <= _QUANTISED_COMPRESSED and version == (kind >= _TRIE)
    is_sized = order >= 2 and 0 < counts[0] < 2**31 and max(counts) < 2**56
    if not (is_known and is_sized and (kind >= _TRIE or 1 <= slack < 2**20)):
        raise FormatError(
            f"its header, from byte 88 on, is damaged or of an unknown kind: type {kind}, version "
            f"{version}, multiplier {slack:g}, counts {counts[:8]}."
        )
    if not has_words:
        raise FormatError(
            "byte 100 says that it lacks the words themselves. Load the ARPA file, or run "
            "build_binary without -v."
        )
    return kind, slack, counts


def _table(cursor: _Cursor, count: int, slack: float, width: int, what: str) -> Level:
    slots = max(count + 1, int(np.float32(slack) * np.float32(count)))  # rounded as KenLM does
    return Level(cursor.take(slots * width, what), slots, width)


def _hashed_levels(
    cursor: _Cursor, kind: int, counts: tuple[int, ...], slack: float
) -> list[Level]:
    weights = 12 if kind == _REST_PROBING else 8
    levels = [Level(cursor.take((counts[0] + 1) * weights, "the 1-grams"), counts[0], weights)]
    for length, count in enumerate(counts[1:], 2):
        width = 8 + (weights if length < len(counts) else 4)
        levels.append(_table(cursor, count, slack, width, f"the {length}-grams"))
    return levels


def _trie_levels(cursor: _Cursor, kind: int, counts: tuple[int, ...]) -> list[Level]:
    order, probability_bits, backoff_bits = len(counts), 31, 32
    centres = [0] * (order - 1)
    if kind in (_QUANTISED, _QUANTISED_COMPRESSED):
        what = "the quantisation tables"
        version, probability_bits, backoff_bits = cursor.unpack("<3B5x", what)
        if version != 2 or not (1 <= probability_bits <= 25 and 1 <= backoff_bits <= 25):
            raise FormatError(f"{what} at byte {cursor.at - 8} are damaged, or of another version.")
        sizes = [(4 << probability_bits) + (4 << backoff_bits)] * (order - 2)
        centres = [cursor.take(size, what) for size in [*sizes, 4 << probability_bits]]
    levels = [Level(cursor.take(16 * (counts[0] + 2), "the 1-grams"), counts[0], 16)]
    for length, count in enumerate(counts[1:], 2):
        what, is_top = f"the {length}-grams", length == order
        children = 0 if is_top else counts[length]
        child_bits, steps, step_count = children.bit_length(), 0, 0
        if kind >= _COMPRESSED and not is_top:
            child_bits, steps, step_count = _steps(cursor, count + 1, children, what)
        fields = counts[0].bit_length(), probability_bits, 0 if is_top else backoff_bits, child_bits
        start = cursor.take(((count + 1) * sum(fields) + 7) // 8 + 8, what)
        levels.append(
            Level(start, count, sum(fields), *fields, centres[length - 2], steps, step_count)
        )
    return levels


def _steps(cursor: _Cursor, records: int, children: int, what: str) -> tuple[int, int, int]:
    """With `build_binary -a`, the top bits of the child pointers move to a table, if that pays."""
    steps = cursor.at + -cursor.at % 8 + 8
    version, most_moved = cursor.unpack("<2B13x", what)
    if version != 0:
        raise FormatError(f"{what} at byte {cursor.at - 15} are damaged, or of another version.")
    bits = children.bit_length()
    moved = min(
        range(min(bits, most_moved) + 1),
        key=lambda moved: 64 * (children >> bits - moved) - records * moved,
    )
    step_count = (children >> bits - moved) + 1
    cursor.take(8 * step_count, what)
    return bits - moved, steps, step_count
