"""An n-gram model with pyctcdecode's weights, and the folder that holds both."""

import json
import math
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from nopad.compat.pyctcdecode import constants
from nopad.compat.pyctcdecode.folders import adding_to, check_absent
from nopad.decoding.hotwords import as_number
from nopad.decoding.lexicon import build_lexicon, model_of, words_of
from nopad.decoding.text_files import entries_of
from nopad.ngram.model import NgramModel
from nopad.ngram.writing import is_binary, write_arpa
from nopad.ops.beam.cpu.words import USUAL_LETTERS, Scorer, Weights
from nopad.tensors.arrays import HostArray
from nopad.tensors.checks import check_pickle_version
from nopad.tensors.errors import FormatError
from nopad.tensors.text import ENCODING, FilePath, read_json, read_text

_ATTRIBUTES, _UNIGRAMS = "attrs.json", "unigrams.txt"
_MODEL_SUFFIXES = ".arpa", ".arpa.gz", ".bin", ".binary"
_PICKLE_VERSION = 1


class LanguageModel:
    """A word scores `alpha * ln(10) * (log10 P + offset) + beta`.

    The offset is `unk_score_offset` for a word that the model or `unigrams` lacks, and otherwise 0.
    `kenlm_model` is a file's path, or a `kenlm.Model`, whose file is read again.
    """

    __module__ = "nopad.compat.pyctcdecode"
    JSON_ATTRS = "alpha", "beta", "unk_score_offset", "score_boundary"

    def __init__(
        self,
        kenlm_model: Any,
        unigrams: Collection[str] | None = None,
        alpha: float = constants.DEFAULT_ALPHA,
        beta: float = constants.DEFAULT_BETA,
        unk_score_offset: float = constants.DEFAULT_UNK_LOGP_OFFSET,
        score_boundary: bool = constants.DEFAULT_SCORE_LM_BOUNDARY,
    ) -> None:
        self.alpha, self.beta = alpha, beta
        self.unk_score_offset, self.score_boundary = unk_score_offset, score_boundary
        self._weights()  # checks them before a long load
        self._path = Path(os.fsdecode(getattr(kenlm_model, "path", kenlm_model))).absolute()
        self._listing: list[HostArray] = []
        self._lm = NgramModel._load(self._path, self._listing)
        listed = [] if unigrams is None else entries_of("LanguageModel", "unigrams", unigrams)
        self._unigrams = {*listed}.intersection(words_of(self._lm)) or None
        if listed and not self._unigrams:
            raise ValueError(
                f"LanguageModel: {self._path} has none of the unigrams, such as {listed[0]!r}. "
                "Check their letter case, or leave them out."
            )
        self._build_lexicon()

    def _build_lexicon(self) -> None:
        lexicon = build_lexicon(self._lm, self._unigrams)
        # There, the start of a known word costs nothing.
        self._lexicon = lexicon._replace(outlooks=np.zeros_like(lexicon.outlooks))

    @property
    def order(self) -> int:
        """The number of words in the longest n-grams."""
        return self._lm.order

    @property
    def serializable_attrs(self) -> dict[str, Any]:
        """The parameters that are saved, by name."""
        return {name: getattr(self, name) for name in self.JSON_ATTRS}

    def reset_params(self, **params: Any) -> None:
        """Change any of `JSON_ATTRS`. None leaves one as it is."""
        for name, value in params.items():
            if name not in self.JSON_ATTRS:
                raise TypeError(f"reset_params: {name} is not among {self.JSON_ATTRS}.")
            if value is not None:
                setattr(self, name, value)

    def save_to_dir(self, filepath: FilePath, unigram_encoding: str | None = None) -> None:
        """Write the parameters, the unigrams and the model that is in use.

        Raises:
            FileExistsError: If the folder has any of these already. Nothing is then written.
        """
        folder = Path(filepath)
        check_absent([folder / _ATTRIBUTES, folder / _UNIGRAMS, *_models_in(folder)])
        with adding_to(folder, last=_ATTRIBUTES) as draft:
            self._write(draft, unigram_encoding or "utf-8")

    def _write(self, folder: Path, unigram_encoding: str) -> None:
        self._weights()  # what could not be loaded is not saved
        attributes = json.dumps(self.serializable_attrs, default=np.generic.item)
        (folder / _ATTRIBUTES).write_text(attributes, "utf-8")
        words = sorted(filter(_is_text, self._unigrams or words_of(self._lm)))
        (folder / _UNIGRAMS).write_text("".join(f"{word}\n" for word in words), unigram_encoding)
        ngrams = self._lm._ngrams
        suffixes = (".bin", ".binary") if is_binary(ngrams) else (".arpa",)
        # pyctcdecode goes by the ending, and passes over a name that starts with "." or "__".
        name = self._path.name.removesuffix(".gz").lstrip("._") or "model"
        name += "" if name.endswith(suffixes) else suffixes[0]
        with (folder / name).open("xb") as file:
            if is_binary(ngrams):
                file.write(ngrams.data.data)
            else:
                write_arpa(file, ngrams, self._lm._words, self._whole_listing())

    def _whole_listing(self) -> list[HostArray]:
        """The pickles of nopad 0.1 hold only the n-grams' hashes, so there the file must tell."""
        if len(self._listing) == self.order - 1:
            return self._listing
        listing: list[HostArray] = []
        if self._path.is_file():
            again, lm = NgramModel._load(self._path, listing), self._lm
            if again._words == lm._words and np.array_equal(again._ngrams.data, lm._ngrams.data):
                return listing
        raise ValueError(
            f"save_to_dir: this model was pickled by nopad 0.1, without the words of its n-grams, "
            f"and {self._path} no longer holds it. Put that file back, or keep the pickle."
        )

    @classmethod
    def load_from_dir(
        cls, filepath: FilePath, unigram_encoding: str | None = None
    ) -> "LanguageModel":
        """Read a folder that `save_to_dir` wrote."""
        folder = Path(filepath)
        models = _models_in(folder)
        if len(models) != 1:
            raise FormatError(
                f"{folder}: it must hold one model, whose name ends in one of {_MODEL_SUFFIXES}, "
                f"but has {sorted(path.name for path in models)}."
            )
        attributes = read_json(folder / _ATTRIBUTES)
        if not isinstance(attributes, dict) or {*attributes} != {*cls.JSON_ATTRS}:
            raise FormatError(f"{folder / _ATTRIBUTES}: it must have the keys {cls.JSON_ATTRS}.")
        unigrams = read_text(folder / _UNIGRAMS, unigram_encoding or ENCODING).split("\n")
        return cls(models[0], unigrams, **attributes)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_lexicon"}
        return {**state, "version": _PICKLE_VERSION, "_unigrams": sorted(self._unigrams or ())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_pickle_version("LanguageModel", state.pop("version", 1), _PICKLE_VERSION)
        vars(self).update(
            {"_listing": [], **state, "_unigrams": {*(state["_unigrams"] or ())} or None}
        )
        self._build_lexicon()

    def _weights(self) -> Weights:
        weight = as_number("LanguageModel", "alpha", self.alpha) * math.log(10)
        offset = as_number("LanguageModel", "unk_score_offset", self.unk_score_offset)
        bonus = as_number("LanguageModel", "beta", self.beta)
        return Weights(weight, bonus, weight * offset, offset, offset / USUAL_LETTERS)

    def _added_to(self, scorer: Scorer, start: Any) -> Scorer:
        model = model_of(self._lm, as_sentence=self.score_boundary)
        if start is not None:
            # A kernel trusts a state, so it must be one that this very model gave.
            if not isinstance(start, State) or start.model is not self._lm:
                raise TypeError("lm_start_state must come from this decoder's decode_beams.")
            model = model._replace(start=np.array(start.context, np.int32))
        return scorer._replace(lexicon=self._lexicon, model=model, weights=self._weights())


def _models_in(folder: Path) -> list[Path]:
    return [path for path in folder.glob("[!.]*") if path.name.endswith(_MODEL_SUFFIXES)]


def _is_text(word: str) -> bool:
    """A model's word may be any bytes, though no label spells those that are no text."""
    return not re.search("[\0\udc80-\udcff]", word)


class MultiLanguageModel:
    """Not provided: the search reads one model."""

    def __init__(self, language_models: Collection[LanguageModel]) -> None:
        raise NotImplementedError(
            "MultiLanguageModel: nopad's search reads one model. Interpolate them into one ARPA "
            "file, or decode with one and rescore the beams with nopad.decoding.NgramModel.scores."
        )


def load_unigram_set_from_arpa(arpa_path: FilePath) -> set[str]:
    """The words of a model, without its sentence marks and `<unk>`."""
    return set(words_of(NgramModel.load(arpa_path)))


class State:
    """The model's context after a text, from which another may go on."""

    __module__ = "nopad.compat.pyctcdecode"

    def __init__(self, model: NgramModel, context: list[int]) -> None:
        self.model, self.context = model, context
