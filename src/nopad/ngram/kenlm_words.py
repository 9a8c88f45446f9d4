"""The words that end a KenLM file, checked against the hashes by which KenLM knows them."""

from collections import Counter

import numpy as np

from nopad.cpu.jit import serial
from nopad.ngram.packed import hash_bytes
from nopad.ngram.tables import Level, Ngrams
from nopad.tensors.arrays import HostArray
from nopad.tensors.errors import FormatError


def read_words(ngrams: Ngrams, table: Level, start: int) -> list[str]:
    text, count = ngrams.data[start:], Level(*ngrams.levels[0]).size
    bounds = np.append(0, np.flatnonzero(text == 0) + 1)
    if len(bounds) != count + 1 or bounds[-1] != len(text) or bytes(text[:6]) != b"<unk>\0":
        raise FormatError(
            f"it is truncated or damaged: from byte {start} to its end at byte "
            f"{len(ngrams.data)} there should be exactly {count} words."
        )
    hashes = np.empty(count, np.int64)
    hash_words(text, bounds, hashes)
    wrong = hashes[1:] != _stored_hashes(ngrams, table, count)  # <unk> has none
    if wrong.any():
        at = start + bounds[1 + wrong.argmax()]
        raise FormatError(f"it is damaged: the word at byte {at} does not match its hash.")
    # KenLM takes any bytes for a word, and nobody can mend a binary file.
    words = bytes(text[:-1]).decode(errors="surrogateescape").split("\0")
    if len(set(words)) < count:
        _hide_repeats(ngrams, words, start + bounds)
    return words


def _stored_hashes(ngrams: Ngrams, table: Level, count: int) -> HostArray:
    if ngrams.is_trie:
        return np.frombuffer(ngrams.data, "<i8", count - 1, table.start)
    slots = np.frombuffer(ngrams.data, [("hash", "<i8"), ("id", "<u4")], table.size, table.start)
    slots, by_id = slots[slots["id"] < count], np.zeros(count, np.int64)
    by_id[slots["id"]] = slots["hash"]
    return by_id[1:]


def _hide_repeats(ngrams: Ngrams, words: list[str], places: HostArray) -> None:
    """KenLM gives a repeated 1-gram a second id, and uses only one. The other becomes <unk>."""
    unigrams = Level(*ngrams.levels[0])
    repeats: dict[str, list[int]] = {word: [] for word, n in Counter(words).items() if n > 1}
    for at, word in enumerate(words):
        if word in repeats:
            repeats[word].append(at)
            words[at] = "<unk>"
    for word, ids in repeats.items():
        used = ids[:1]
        if ngrams.is_trie:  # there it may be either, so see which one ends longer n-grams
            firsts = np.frombuffer(ngrams.data, "<i8", 2 * unigrams.size + 2, unigrams.start)[1::2]
            used = [at for at in ids if firsts[at] != firsts[at + 1]]
        if len(used) != 1:
            raise FormatError(
                f"the word {word!r} at byte {places[ids[1]]} is among its 1-grams twice."
            )
        words[used[0]] = word


@serial
def hash_words(text: HostArray, bounds: HostArray, hashes: HostArray) -> None:
    for word in range(len(hashes)):
        hashes[word] = hash_bytes(text, bounds[word], bounds[word + 1] - 1)
