"""Writing a model that is in memory to a file, laid out as strictly as KenLM wants it."""

from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from nopad.cpu.jit import serial
from nopad.ngram.arpa_entries import place_of
from nopad.ngram.kenlm import MAGIC
from nopad.ngram.packed import read_at
from nopad.ngram.tables import Ngrams
from nopad.tensors.arrays import HostArray

_LINES_AT_ONCE = 1 << 16


def is_binary(ngrams: Ngrams) -> bool:
    """Whether `ngrams.data` is a whole file of KenLM's, which needs no other writing."""
    return bytes(ngrams.data[: len(MAGIC)]) == MAGIC


def write_arpa(file: BinaryIO, ngrams: Ngrams, words: list[str], listing: list[HostArray]) -> None:
    """`listing` is as `read_arpa` fills it."""
    unknown = words.index("<unk>")
    used = [[at] for at, word in enumerate(words) if word != "<unk>" or at == unknown]
    sections, names = [np.array(used, np.int32), *listing], np.array(words, object)
    counts = "".join(f"ngram {n}={len(ids)}\n" for n, ids in enumerate(sections, 1))
    file.write(f"\\data\\\n{counts}".encode())
    for length, ids in enumerate(sections, 1):
        file.write(f"\n\\{length}-grams:\n".encode())
        for first in range(0, len(ids), _LINES_AT_ONCE):
            lines = _lines(ngrams, names, ids[first : first + _LINES_AT_ONCE])
            file.write("\n".join([*lines, ""]).encode())
    file.write(b"\n\\end\\\n")


def _lines(ngrams: Ngrams, names: HostArray, ids: HostArray) -> Iterator[str]:
    weights = np.empty((1 + (ids.shape[1] < ngrams.order), len(ids)), np.float32)
    _look_up(ngrams, ids.astype(np.int64), weights)
    probabilities, *backoffs = weights.astype(str).tolist()  # the fewest digits that are exact
    texts = map(" ".join, names[ids].tolist())
    return map("\t".join, zip(probabilities, texts, *backoffs, strict=True))


@serial
def _look_up(ngrams: Ngrams, ids: HostArray, weights: HostArray) -> None:
    length = ids.shape[1]
    for row in range(len(ids)):
        at = place_of(ngrams, length, ids[row])[0] + 8 * int(length > 1)
        for which in range(weights.shape[0]):
            weights[which, row] = read_at(ngrams.data, at + 4 * which, np.float32)
