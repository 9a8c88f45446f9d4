"""The compiled parser of an ARPA file's entries. Its text always ends with a line feed."""

import math

import numpy as np

from nopad.cpu.jit import inline, serial, subroutine
from nopad.ngram.packed import find_slot, hash_bytes, read_at, write_at
from nopad.ngram.tables import Ngrams, extend_key, level_of
from nopad.tensors.arrays import HostArray

WORD_SLOT_BYTES = 12  # a hash and an id

FINE, BAD_PROBABILITY, BAD_BACKOFF, TOO_SHORT, TOO_LONG, NEW_WORD, REPEATED, SURPLUS = range(8)

_TAB, _LINE_FEED, _RETURN, _SPACE, _PLUS, _MINUS, _POINT, _ZERO, _BACKSLASH, _E = b"\t\n\r +-.0\\e"
_LOWER_CASE = 0x20
_MINUS_INF = int.from_bytes(b"-inf", "little")
_ROUNDING = 1e-3  # IRSTLM writes a probability of 1 as a logarithm just above 0
_LARGEST_BACKOFF = 3e38


@serial
def parse_entries(
    text: HostArray,
    at: int,
    ngrams: Ngrams,
    length: int,
    done: int,
    expected: int,
    vocabulary: HostArray,
    ids: HostArray,
    listed: HostArray,
) -> tuple[int, int, int, int]:
    """Store n-grams of one length, up to a line that starts with a backslash or has a fault.

    Returns where it stopped, the lines that it passed, the entries now done, and the fault.
    Unless `listed` is empty, each entry's ids go into its row there.
    """
    lines = 0
    while at < len(text):
        first = _skip_blanks(text, at)
        if text[first] == _BACKSLASH:
            break
        if text[first] != _LINE_FEED:
            if done == expected:
                return at, lines, done, SURPLUS
            first, fault = _parse_entry(text, first, ngrams, length, done, vocabulary, ids)
            if fault != FINE:
                return at, lines, done, fault
            if len(listed):
                for position in range(length):
                    listed[done, position] = ids[position]
            done += 1
        at, lines = first + 1, lines + 1
    return at, lines, done, FINE


@inline
def _parse_entry(
    text: HostArray,
    at: int,
    ngrams: Ngrams,
    length: int,
    number: int,
    vocabulary: HostArray,
    ids: HostArray,
) -> tuple[int, int]:
    at, probability = _parse_number(text, at)
    if not probability <= _ROUNDING:
        return at, BAD_PROBABILITY
    for position in range(length):
        first = _skip_blanks(text, at)
        at = first
        while not _ends_field(text[at]):
            at += 1
        if at == first:
            return at, TOO_SHORT
        key = hash_bytes(text, first, at)
        slot = find_slot(vocabulary, 0, len(vocabulary) // WORD_SLOT_BYTES, WORD_SLOT_BYTES, key)
        is_known = read_at(vocabulary, slot, np.int64) != 0
        if is_known == (length == 1):
            return at, REPEATED if is_known else NEW_WORD
        if length == 1:
            write_at(vocabulary, slot, np.int64, key)
            write_at(vocabulary, slot + 8, np.int32, number)
        ids[position] = read_at(vocabulary, slot + 8, np.int32)
    at, backoff = _skip_blanks(text, at), 0.0
    if text[at] != _LINE_FEED:
        at, backoff = _parse_number(text, at)
        at = _skip_blanks(text, at)
        if not backoff < _LARGEST_BACKOFF:
            return at, BAD_BACKOFF
        if text[at] != _LINE_FEED or (length == ngrams.order and backoff != 0):
            return at, TOO_LONG
    return at, _store(ngrams, length, ids, min(probability, 0.0), backoff)


@inline
def place_of(ngrams: Ngrams, length: int, ids: HostArray) -> tuple[int, int]:
    """Where an n-gram's slot is, or would be, and its key. A 1-gram's slot holds no key."""
    level, key = level_of(ngrams, length - 1), int(ids[length - 1])
    if length == 1:
        return level.start + key * level.width, key
    for back in range(1, length):
        key = extend_key(key, ids[length - 1 - back])
    return find_slot(ngrams.data, level.start, level.size, level.width, key), key


@inline
def _store(ngrams: Ngrams, length: int, ids: HostArray, probability: float, backoff: float) -> int:
    data = ngrams.data
    at, key = place_of(ngrams, length, ids)
    if length > 1:
        if read_at(data, at, np.int64) != 0:
            return REPEATED
        write_at(data, at, np.int64, key)
        at += 8
    write_at(data, at, np.float32, probability)
    if length < ngrams.order:
        write_at(data, at + 4, np.float32, backoff)
    return FINE


@subroutine
def _parse_number(text: HostArray, at: int) -> tuple[int, float]:
    """Where the field ends, and its value: NaN if it is no number."""
    if at + 4 < len(text) and read_at(text, at, np.int32) | _LOWER_CASE * 0x1010100 == _MINUS_INF:
        return at + 4, -math.inf if _ends_field(text[at + 4]) else math.nan
    at, sign = _parse_sign(text, at)
    at, value, whole_scale = _parse_digits(text, at, 0.0)
    scale = 1.0
    if text[at] == _POINT:
        at, value, scale = _parse_digits(text, at + 1, value)
    is_number = whole_scale * scale > 1
    if text[at] | _LOWER_CASE == _E:
        at, exponent_sign = _parse_sign(text, at + 1)
        at, exponent, exponent_scale = _parse_digits(text, at, 0.0)
        value *= math.pow(10.0, exponent_sign * exponent)
        is_number = is_number and exponent_scale > 1
    return at, sign * value / scale if is_number and _ends_field(text[at]) else math.nan


@inline
def _parse_sign(text: HostArray, at: int) -> tuple[int, float]:
    if text[at] == _MINUS:
        return at + 1, -1.0
    return at + int(text[at] == _PLUS), 1.0


@inline
def _parse_digits(text: HostArray, at: int, value: float) -> tuple[int, float, float]:
    """Append digits to `value`. The last result is 10 to the power of their number."""
    scale = 1.0
    while _ZERO <= int(text[at]) <= _ZERO + 9:
        at, value, scale = at + 1, 10 * value + (int(text[at]) - _ZERO), 10 * scale
    return at, value, scale


@inline
def _is_blank(byte: int) -> bool:
    return (byte == _SPACE) | (byte == _TAB) | (byte == _RETURN)


@inline
def _ends_field(byte: int) -> bool:
    return byte <= _SPACE and (_is_blank(byte) or byte == _LINE_FEED)


@inline
def _skip_blanks(text: HostArray, at: int) -> int:
    while _is_blank(text[at]):
        at += 1
    return at
