"""`BeamSearchDecoderCTC` and `build_ctcdecoder`."""

import math
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from nopad.compat.pyctcdecode import constants
from nopad.compat.pyctcdecode.alphabet import Alphabet
from nopad.compat.pyctcdecode.folders import adding_to, check_absent
from nopad.compat.pyctcdecode.language_model import LanguageModel, State
from nopad.decoding.hotwords import as_number, build_hotwords, check_spelt
from nopad.decoding.lexicon import check_model_fits
from nopad.decoding.results import words_in
from nopad.decoding.text_files import entries_of
from nopad.decoding.vocabulary import Vocabulary
from nopad.extras import require
from nopad.ops.beam.cpu.beam import Result, search_batch
from nopad.ops.beam.cpu.phrases import NO_HOTWORDS, Hotwords
from nopad.ops.beam.cpu.slots import LABEL, Pruning
from nopad.ops.beam.cpu.steps import Search
from nopad.ops.beam.cpu.words import NO_TEXT
from nopad.ops.ctc.checks import are_probabilities
from nopad.tensors.arrays import Array, HostArray, astype, dtype_name
from nopad.tensors.checks import as_array, as_int
from nopad.tensors.errors import FormatError
from nopad.tensors.ragged import Ragged, shape_of
from nopad.tensors.text import FilePath, read_text
from nopad.torch_bridge.forms import uncompiled

WordFrames = list[tuple[str, tuple[int, int]]]

_OP = "BeamSearchDecoderCTC"
_ALPHABET, _LANGUAGE_MODEL = "alphabet.json", "language_model"
_LEAST_PROBABILITY = 1e-15


class BeamSearchDecoderCTC:
    """Logits are `(frames, classes)` scores or probabilities. Threads take the place of `pool`.

    Each word of a hotword earns `hotword_weight` by itself.
    """

    __module__ = "nopad.compat.pyctcdecode"

    def __init__(self, alphabet: Alphabet, language_model: LanguageModel | None = None) -> None:
        labels = alphabet.labels
        if "" not in labels:
            raise ValueError(f"{_OP}: no label is '', the blank. Use Alphabet.build_alphabet.")
        pieces = [label.replace("▁", " ") for label in labels] if alphabet.is_bpe else labels
        self._vocabulary = Vocabulary(pieces, labels.index(""))
        self._alphabet, self._language_model = alphabet, language_model
        if language_model is not None:
            if not isinstance(language_model, LanguageModel):
                raise TypeError(f"{_OP}: language_model must be nopad's LanguageModel, or None.")
            check_model_fits(_OP, language_model._lm, self._vocabulary)
        self._latest: tuple[Any, Hotwords] = None, NO_HOTWORDS

    def decode(
        self,
        logits: Array,
        beam_width: int = constants.DEFAULT_BEAM_WIDTH,
        beam_prune_logp: float = constants.DEFAULT_PRUNE_LOGP,
        token_min_logp: float = constants.DEFAULT_MIN_TOKEN_LOGP,
        hotwords: Iterable[str] | None = None,
        hotword_weight: float = constants.DEFAULT_HOTWORD_WEIGHT,
        lm_start_state: State | None = None,
    ) -> str:
        """The best text."""
        pruning = _pruning(beam_width, beam_prune_logp, token_min_logp, True)
        ((best,),) = self._search([logits], pruning, hotwords, hotword_weight, lm_start_state)
        return self._vocabulary.text_of(best.marks[:, LABEL])

    def decode_batch(
        self,
        pool: object,
        logits_list: Iterable[Array],
        beam_width: int = constants.DEFAULT_BEAM_WIDTH,
        beam_prune_logp: float = constants.DEFAULT_PRUNE_LOGP,
        token_min_logp: float = constants.DEFAULT_MIN_TOKEN_LOGP,
        hotwords: Iterable[str] | None = None,
        hotword_weight: float = constants.DEFAULT_HOTWORD_WEIGHT,
    ) -> list[str]:
        """The best text of each sequence."""
        pruning = _pruning(beam_width, beam_prune_logp, token_min_logp, True)
        found = self._search(logits_list, pruning, hotwords, hotword_weight)
        return [self._vocabulary.text_of(best.marks[:, LABEL]) for (best,) in found]

    def decode_beams(
        self,
        logits: Array,
        beam_width: int = constants.DEFAULT_BEAM_WIDTH,
        beam_prune_logp: float = constants.DEFAULT_PRUNE_LOGP,
        token_min_logp: float = constants.DEFAULT_MIN_TOKEN_LOGP,
        prune_history: bool = constants.DEFAULT_PRUNE_BEAMS,
        hotwords: Iterable[str] | None = None,
        hotword_weight: float = constants.DEFAULT_HOTWORD_WEIGHT,
        lm_start_state: State | None = None,
    ) -> list[tuple[str, State | None, WordFrames, float, float]]:
        """Best first: the text, the model's state, the words' frames, logit score and total."""
        pruning = _pruning(beam_width, beam_prune_logp, token_min_logp, prune_history)
        options = hotwords, hotword_weight, lm_start_state
        model, beams = self._language_model, []
        for result in self._search([logits], pruning, *options, timed=True)[0]:
            text, *rest = self._describe(result)
            beams.append((text, model and State(model._lm, result.context.tolist()), *rest))
        return beams  # type: ignore[return-value]

    def decode_beams_batch(
        self,
        pool: object,
        logits_list: Iterable[Array],
        beam_width: int = constants.DEFAULT_BEAM_WIDTH,
        beam_prune_logp: float = constants.DEFAULT_PRUNE_LOGP,
        token_min_logp: float = constants.DEFAULT_MIN_TOKEN_LOGP,
        prune_history: bool = constants.DEFAULT_PRUNE_BEAMS,
        hotwords: Iterable[str] | None = None,
        hotword_weight: float = constants.DEFAULT_HOTWORD_WEIGHT,
    ) -> list[list[tuple[str, WordFrames, float, float]]]:
        """`decode_beams` of each sequence, without the states."""
        pruning = _pruning(beam_width, beam_prune_logp, token_min_logp, prune_history)
        found = self._search(logits_list, pruning, hotwords, hotword_weight, timed=True)
        return [[self._describe(result) for result in results] for results in found]

    def reset_params(
        self,
        alpha: float | None = None,
        beta: float | None = None,
        unk_score_offset: float | None = None,
        lm_score_boundary: bool | None = None,
    ) -> None:
        """Change the language model's parameters. None leaves one as it is."""
        if self._language_model is not None:
            values = alpha, beta, unk_score_offset, lm_score_boundary
            params = zip(LanguageModel.JSON_ATTRS, values, strict=True)
            self._language_model.reset_params(**dict(params))

    def cleanup(self) -> None:
        """Nothing to do: a model is freed with its decoder."""

    @classmethod
    def clear_class_models(cls) -> None:
        """Nothing to do, as for `cleanup`."""

    def save_to_dir(self, filepath: FilePath) -> None:
        """Write `alphabet.json` and any `language_model/`, with the model that is in use.

        Raises:
            FileExistsError: If the folder has either already. Nothing is then written.
        """
        folder = Path(filepath)
        check_absent([folder / _ALPHABET, folder / _LANGUAGE_MODEL])
        with adding_to(folder, last=_ALPHABET) as draft:
            (draft / _ALPHABET).write_text(self._alphabet.dumps(), "utf-8")
            if self._language_model is not None:
                self._language_model.save_to_dir(draft / _LANGUAGE_MODEL)

    @classmethod
    def load_from_dir(
        cls, filepath: FilePath, unigram_encoding: str | None = None
    ) -> "BeamSearchDecoderCTC":
        """Read `alphabet.json` and any `language_model/`. Other files are left alone."""
        text, folder = read_text(Path(filepath, _ALPHABET)), Path(filepath, _LANGUAGE_MODEL)
        try:
            alphabet = Alphabet.loads(text)
        except ValueError as error:
            raise FormatError(f"{Path(filepath, _ALPHABET)}: {error}") from None
        model = LanguageModel.load_from_dir(folder, unigram_encoding) if folder.exists() else None
        return cls(alphabet, model)

    @classmethod
    def load_from_hf_hub(
        cls, model_id: str, cache_dir: str | None = None, **kwargs: Any
    ) -> "BeamSearchDecoderCTC":
        """Download those files. `kwargs` are for `huggingface_hub.snapshot_download`."""
        require("huggingface_hub", extra="speech", purpose="load_from_hf_hub")
        from huggingface_hub import snapshot_download

        kwargs.setdefault("allow_patterns", [_ALPHABET, f"{_LANGUAGE_MODEL}/*"])
        return cls.load_from_dir(snapshot_download(model_id, cache_dir=cache_dir, **kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._alphabet, self._language_model)

    @uncompiled
    def _search(
        self,
        batch: Iterable[Array],
        pruning: Pruning,
        hotwords: Iterable[str] | None,
        weight: float,
        start: State | None = None,
        *,
        timed: bool = False,
    ) -> list[list[Result]]:
        """The best of each sequence or, if `timed`, its whole beam with pyctcdecode's frames."""
        n_best = pruning.width if timed else 1
        vocabulary, favoured = self._vocabulary, self._hotwords(hotwords, weight)
        scorer = NO_TEXT._replace(spellings=vocabulary.spellings, hotwords=favoured)
        if self._language_model is not None:
            scorer = self._language_model._added_to(scorer, start)
        if not (sequences := [_as_logits(scores, vocabulary) for scores in batch]):
            return []
        logits = Ragged.from_lengths(np.concatenate(sequences), [*map(len, sequences)])
        search = Search(vocabulary.blank, pruning, scorer, marks_lightest=timed)
        found = search_batch(logits.values, shape_of(_OP, "logits", logits), search, n_best)
        for at, results in enumerate(found):
            if not results or math.isnan(results[0].scores[0]):
                raise ValueError(f"{_OP}: sequence {at} holds NaN, +inf, or a frame of only -inf.")
        return found

    def _hotwords(self, given: Iterable[str] | None, weight: float) -> Hotwords:
        """Calls mostly repeat their hotwords, so the latest are kept."""
        words = " ".join(entries_of(_OP, "hotwords", () if given is None else given)).split()
        weights = dict.fromkeys(words, as_number(_OP, "hotword_weight", weight))
        latest, hotwords = self._latest
        if weights != latest:
            check_spelt(_OP, weights, self._vocabulary)
            hotwords = build_hotwords(weights, self._vocabulary)
            self._latest = weights, hotwords
        return hotwords

    def _describe(self, result: Result) -> tuple[str, WordFrames, float, float]:
        words = words_in(self._vocabulary, result.marks)
        frames = [(word.text, (word.start, word.end)) for word in words]
        return " ".join(word.text for word in words), frames, result.scores[0], sum(result.scores)


def build_ctcdecoder(
    labels: Iterable[str],
    kenlm_model_path: FilePath | None = None,
    unigrams: Collection[str] | None = None,
    alpha: float = constants.DEFAULT_ALPHA,
    beta: float = constants.DEFAULT_BETA,
    unk_score_offset: float = constants.DEFAULT_UNK_LOGP_OFFSET,
    lm_score_boundary: bool = constants.DEFAULT_SCORE_LM_BOUNDARY,
) -> BeamSearchDecoderCTC:
    """A decoder for labels in the order of the classes. The rest is as for `LanguageModel`."""
    alphabet = Alphabet.build_alphabet(labels)
    if kenlm_model_path is None:
        return BeamSearchDecoderCTC(alphabet)
    weights = alpha, beta, unk_score_offset, lm_score_boundary
    return BeamSearchDecoderCTC(alphabet, LanguageModel(kenlm_model_path, unigrams, *weights))


def _pruning(width: int, behind: float, floor: float, by_history: bool) -> Pruning:
    if not behind <= 0 or math.isnan(floor):
        raise ValueError(
            f"{_OP}: beam_prune_logp is {behind} and token_min_logp {floor}, but both must be "
            "logarithms of probabilities."
        )
    width = as_int(_OP, "beam_width", width, least=1)
    return Pruning(width, float(floor), -float(behind), bool(by_history))


def _as_logits(given: Array, vocabulary: Vocabulary) -> HostArray:
    given = as_array(_OP, "logits", given)
    scores = vocabulary.checked(
        _OP, astype(given, "float64") if "int" in dtype_name(given) else given
    )
    return np.log(scores.clip(_LEAST_PROBABILITY)) if are_probabilities(scores) else scores
