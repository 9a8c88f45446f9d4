"""An n-gram model with pyctcdecode's weights, and the folder that holds both."""

import json
import math
import os
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from nopad.compat.pyctcdecode import constants
from nopad.decoding.hotwords import as_number
from nopad.decoding.lexicon import build_lexicon, model_of, words_of
from nopad.decoding.text_files import entries_of
from nopad.ngram.model import NgramModel
from nopad.ops.beam.cpu.words import USUAL_LETTERS, Scorer, Weights
from nopad.tensors.errors import FormatError
from nopad.tensors.text import FilePath, read_json, read_text

_ATTRIBUTES, _UNIGRAMS = "attrs.json", "unigrams.txt"
_MODEL_SUFFIXES = ".arpa", ".arpa.gz", ".bin", ".binary"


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
        self._lm = NgramModel.load(self._path)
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
        """Write the parameters, the unigrams and a copy of the model's file."""
        folder, name = Path(filepath), self._path.name
        folder.mkdir(parents=True, exist_ok=True)
        if not name.endswith(_MODEL_SUFFIXES):  # as in a download cache
            name += ".bin"
        if not (folder / name).exists() or not (folder / name).samefile(self._path):
            shutil.copyfile(self._path, folder / name)
        attributes = json.dumps(self.serializable_attrs, default=np.generic.item)
        (folder / _ATTRIBUTES).write_text(attributes, "utf-8")
        lines = "".join(f"{word}\n" for word in sorted(self._unigrams or words_of(self._lm)))
        (folder / _UNIGRAMS).write_text(lines, unigram_encoding or "utf-8")

    @classmethod
    def load_from_dir(
        cls, filepath: FilePath, unigram_encoding: str | None = None
    ) -> "LanguageModel":
        """Read a folder that `save_to_dir` wrote."""
        folder = Path(filepath)
        models = [path for path in folder.glob("[!.]*") if path.name.endswith(_MODEL_SUFFIXES)]
        if len(models) != 1:
            raise FormatError(
                f"{folder}: it must hold one model, whose name ends in one of {_MODEL_SUFFIXES}, "
                f"but has {sorted(path.name for path in models)}."
            )
        attributes = read_json(folder / _ATTRIBUTES)
        if not isinstance(attributes, dict) or {*attributes} != {*cls.JSON_ATTRS}:
            raise FormatError(f"{folder / _ATTRIBUTES}: it must have the keys {cls.JSON_ATTRS}.")
        unigrams = read_text(folder / _UNIGRAMS, unigram_encoding or "utf-8-sig").split("\n")
        return cls(models[0], unigrams, **attributes)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lexicon"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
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

    def __init__(self, model: NgramModel, context: list[int]) -> None:
        self.model, self.context = model, context
