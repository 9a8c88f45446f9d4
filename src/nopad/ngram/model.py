"""`NgramModel`. Its users get `load`, `order` and `scores`; the package also uses these:

- `_ngrams`, for `score_word`, and the states `_begin_state` and `_empty_state`.
- `_words`, a list by id, which includes `<unk>` and any `<s>` and `</s>`.
- `_id_of(word)`, which is `_unknown_id` for a word that the model lacks.
- `_end_id`, of `</s>`. In a model without it, it is -1, which `score_word` scores 0.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from nopad.cpu.jit import serial
from nopad.ngram.arpa import read_arpa
from nopad.ngram.kenlm import MAGIC, read_kenlm
from nopad.ngram.source import Source
from nopad.ngram.tables import Ngrams, make_ngrams, score_word
from nopad.tensors.arrays import HostArray
from nopad.tensors.checks import check_pickle_version
from nopad.tensors.errors import blaming
from nopad.tensors.text import unpacking

_PICKLE_VERSION = 1
_WORD = re.compile(r"\S+", re.ASCII)  # a model's word may hold any other space


class NgramModel:
    """A back-off n-gram language model. `NgramModel.load` makes one, and threads may share it."""

    __module__ = "nopad.decoding"

    def __init__(self, *_: object) -> None:
        raise TypeError("NgramModel: make one with NgramModel.load(path).")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "NgramModel":
        """Read an ARPA file or a binary file of KenLM's, gzipped or not. It may be a pipe.

        The contents tell the format, whatever the name is. A long load logs its progress.
        A binary file that is read-only is mapped, so that processes share its memory.

        Raises:
            nopad.io.FormatError: If the file is damaged. The message has the line or the byte.
        """
        return cls._load(Path(path), None)

    @classmethod
    def _load(cls, path: Path, listing: list[HostArray] | None) -> "NgramModel":
        """`listing` is as for `read_arpa`."""
        model = cls.__new__(cls)
        try:
            with path.open("rb") as file, blaming(path), unpacking(file) as stream:
                source = Source(file, stream)
                read = read_kenlm(source) if source.head == MAGIC else read_arpa(source, listing)
        except MemoryError as error:
            raise MemoryError(
                f"cannot load {path}: the model does not fit in this machine's memory. Prune it, "
                "or use a KenLM binary file that is unpacked and read-only, which is mapped."
            ) from error
        model._adopt(*read)
        return model

    def _adopt(self, ngrams: Ngrams, words: list[str]) -> None:
        self._ngrams, self._words = ngrams, words
        self._ids = dict(zip(words, range(len(words)), strict=True))
        self._unknown_id = self._ids["<unk>"] = words.index("<unk>")  # unused ids share the name
        self._end_id = self._ids.get("</s>", -1)
        self._empty_state = np.zeros(ngrams.state_size, np.int32)
        self._begin_state = self._walk(self._empty_state, [self._ids.get("<s>", -1)])[1]

    @property
    def order(self) -> int:
        """The number of words in the longest n-grams."""
        return self._ngrams.order

    def scores(
        self, words: str | Iterable[str], *, begin: bool = True, end: bool = True
    ) -> HostArray:
        """The log10 probability of each word, given those before it.

        Args:
            words: The words, or a text to split at ASCII white space. Letter case matters, and a
                word that the model lacks is scored as `<unk>`.
            begin: Whether the words start a sentence, so that `<s>` is their context.
            end: Whether they end one, so that a last score is that of `</s>`.

        Returns:
            float64 scores, whose sum is the log10 probability of the whole.
        """
        ids = []
        for word in _WORD.findall(words) if isinstance(words, str) else words:
            if not isinstance(word, str):
                raise TypeError(f"NgramModel.scores: words must be strings, but one is {word!r}.")
            ids.append(self._id_of(word))
        state = self._begin_state if begin else self._empty_state
        return self._walk(state, [*ids, self._end_id] if end else ids)[0]

    def _id_of(self, word: str) -> int:
        return self._ids.get(word, self._unknown_id)

    def _walk(self, state: HostArray, ids: list[int]) -> tuple[HostArray, HostArray]:
        """The scores of words that follow `state`, and the state after them."""
        scores, states = np.empty(len(ids)), np.stack([state, state])
        _score_words(self._ngrams, np.array(ids, np.int64), states, scores)
        return scores, states[len(ids) % 2]

    def __repr__(self) -> str:
        return f"NgramModel(order={self.order}, words={len(self._words)})"

    def __getstate__(self) -> tuple[Any, ...]:
        ngrams = self._ngrams
        # An unpickled array has a dtype object of its own, which would change the next pickle.
        data, levels = (array.view(array.dtype.type) for array in (ngrams.data, ngrams.levels))
        return _PICKLE_VERSION, data, levels, ngrams.is_trie, self._words

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        check_pickle_version("NgramModel", state[0], _PICKLE_VERSION)
        self._adopt(make_ngrams(*state[1:4]), state[4])


@serial
def _score_words(ngrams: Ngrams, ids: HostArray, states: HostArray, scores: HostArray) -> None:
    for at in range(len(ids)):
        scores[at] = score_word(ngrams, states[at & 1], ids[at], states[1 - (at & 1)])
