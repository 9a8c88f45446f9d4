"""`CTCDecoder`, and its stream."""

import math
import os
from collections.abc import Iterable
from typing import Any

from nopad.decoding.alignment import align_texts
from nopad.decoding.hotwords import Phrases, as_number, build_hotwords, find_unspelt, weigh_phrases
from nopad.decoding.lexicon import build_lexicon, check_model_fits, model_of
from nopad.decoding.results import AlignedText, Transcript, to_transcript
from nopad.decoding.text_files import entries_of
from nopad.decoding.vocabulary import Labels, Vocabulary, read_labels, vocabulary_of
from nopad.ngram.model import NgramModel
from nopad.ops.beam.api import as_widths
from nopad.ops.beam.cpu.beam import search_batch
from nopad.ops.beam.cpu.slots import Pruning
from nopad.ops.beam.cpu.steps import Search
from nopad.ops.beam.cpu.stream import Stream
from nopad.ops.beam.cpu.trie import OUTSIDE
from nopad.ops.beam.cpu.words import NO_HOTWORDS, NO_MODEL, USUAL_LETTERS, Scorer, Weights
from nopad.ops.ctc.checks import refuse_probabilities
from nopad.tensors.arrays import Array
from nopad.tensors.checks import check_pickle_version
from nopad.tensors.ragged import Ragged, check_ragged, shape_of
from nopad.torch_bridge.forms import uncompiled

_PICKLE_VERSION = 1


class CTCDecoder:
    """Beam search for the best texts, given a CTC model's scores. Threads may share one.

    A text's score is the log of the summed probability of its paths, plus `lm_weight` times the
    natural log of its probability as a sentence, plus what its words and hotwords earn.

    Args:
        vocabulary: A label for each class: a list, a dict to ids, or a file of either. Labels are
            characters, where "|" or " " parts words, or subwords marked with "▁" or "##".
        blank: The class that spells nothing.
        lm: A model of words, in the vocabulary's letter case.
        beam: How many prefixes survive each frame.
        n_best: How many texts to return, `beam` at most.
        lm_weight: The factor on the model's scores.
        word_bonus: Added for each word. It is 1 with a model, and otherwise 0.
        unknown_penalty: Taken off for each word that the model lacks, unless `lexicon` has it.
        lexicon: The only words allowed: strings, or the `Path` of a file with one on each line.
        hotword_weight: What a hotword earns, if it has no weight of its own.
        label_floor: Skip a frame's classes whose log-probability is lower, but for its best.
        beam_margin: Drop prefixes that are further than this behind the best.
        prune_history: Of prefixes that differ only in words too old to matter, keep the best.

    Example:
        >>> import numpy as np
        >>> from nopad import Ragged
        >>> decoder = CTCDecoder(["", "|", "a", "b"])
        >>> logits = Ragged.from_list([5 * np.eye(4)[[2, 2, 3, 1, 0, 3]]])
        >>> best = decoder(logits)[0][0]
        >>> best.text, [(word.start, word.end) for word in best.words]
        ('ab b', [(0, 3), (5, 6)])
        >>> decoder(logits, hotwords=["abb"])[0][0].text
        'abb'
    """

    __module__ = "nopad.decoding"

    def __init__(
        self,
        vocabulary: Labels,
        *,
        blank: int = 0,
        lm: NgramModel | None = None,
        beam: int = 16,
        n_best: int = 1,
        lm_weight: float = 0.3,
        word_bonus: float | None = None,
        unknown_penalty: float = 2.0,
        lexicon: Iterable[str] | os.PathLike[str] | None = None,
        hotword_weight: float = 8.0,
        label_floor: float | None = None,
        beam_margin: float | None = None,
        prune_history: bool = False,
    ) -> None:
        op = "CTCDecoder"
        listed = read_labels(op, vocabulary)
        self._vocabulary = labels = vocabulary_of(op, listed, blank)
        beam, self._n_best = as_widths(op, beam, n_best)
        self._hotword_weight = as_number(op, "hotword_weight", hotword_weight)
        floor = -math.inf if label_floor is None else as_number(op, "label_floor", label_floor)
        margin = math.inf
        if beam_margin is not None:
            margin = as_number(op, "beam_margin", beam_margin, least=0)
        if lm is not None:
            if not isinstance(lm, NgramModel):
                raise TypeError(f"{op}: lm is {lm!r}. Pass NgramModel.load(path).")
            check_model_fits(op, lm, labels)
        self._allowed = None if lexicon is None else _read_lexicon(op, lexicon, labels)
        known = build_lexicon(lm, self._allowed)

        weight = as_number(op, "lm_weight", lm_weight, least=0) * math.log(10)
        bonus = as_number(op, "word_bonus", bool(lm) if word_bonus is None else word_bonus)
        penalty = as_number(op, "unknown_penalty", unknown_penalty, least=0) * bool(lm)
        guess = weight * float(known.outlooks[OUTSIDE]) - penalty
        weights = Weights(weight, bonus, -penalty, guess, guess / USUAL_LETTERS)
        if self._allowed is not None:
            weights = Weights(weight, bonus, -math.inf, -math.inf)
        model = model_of(lm, as_sentence=True) if lm else NO_MODEL
        scorer = Scorer(labels.spellings, known, model, weights, NO_HOTWORDS)
        search = Search(labels.blank, Pruning(beam, floor, margin, bool(prune_history)), scorer)
        self._latest: tuple[dict[str, float], Search] = {}, search
        self._arguments = {
            "vocabulary": listed,
            "blank": labels.blank,
            "lm": lm,
            "beam": beam,
            "n_best": self._n_best,
            "lm_weight": lm_weight,
            "word_bonus": word_bonus,
            "unknown_penalty": unknown_penalty,
            "lexicon": self._allowed,
            "hotword_weight": hotword_weight,
            "label_floor": label_floor,
            "beam_margin": beam_margin,
            "prune_history": prune_history,
        }

    @uncompiled
    def __call__(self, logits: Ragged, *, hotwords: Phrases = ()) -> list[list[Transcript]]:
        """Decode a batch, with the sequences shared among threads.

        Args:
            logits: `(T, C)` floats: T frames in N sequences, with a score for each of C classes.
                Each frame goes through a log-softmax, which leaves log-probabilities as they are.
            hotwords: Words and phrases that earn their weight each time they occur in whole
                words: strings, a dict to weights, or the `Path` of a file.

        Returns:
            For each sequence, its distinct texts, best first. There are none if no allowed text
            stayed in the beam. A sequence that holds NaN gets an empty one, with a NaN score.
        """
        op, vocabulary = "CTCDecoder", self._vocabulary
        check_ragged(op, "logits", logits)
        shape, search = shape_of(op, "logits.offsets", logits), self._search_for(op, hotwords)
        refuse_probabilities(op, scores := vocabulary.checked(op, logits.values), shape.offsets)
        found = search_batch(scores, shape, search, self._n_best)
        return [[to_transcript(vocabulary, result) for result in results] for results in found]

    @uncompiled
    def stream(self, *, hotwords: Phrases = ()) -> "DecoderStream":
        """Start on one sequence that arrives in chunks."""
        search = self._search_for("CTCDecoder.stream", hotwords)
        return DecoderStream(self._vocabulary, search, self._n_best)

    @uncompiled
    def align(
        self, logits: Ragged, texts: Iterable[str], *, wildcard: str = "*"
    ) -> list[AlignedText]:
        """Find the frames of each word of known transcripts. Only the vocabulary plays a part.

        Args:
            logits: As for decoding.
            texts: One for each sequence.
            wildcard: A word that stands for a stretch of one frame or more that is not transcribed.

        Returns:
            For each sequence, `.words` and `.score`, or in `.problem` why it cannot be aligned.
        """
        op = "CTCDecoder.align"
        check_ragged(op, "logits", logits)
        scores = self._vocabulary.checked(op, logits.values)
        shape, given = shape_of(op, "logits.offsets", logits), list(texts)
        refuse_probabilities(op, scores, shape.offsets)
        if isinstance(texts, str) or not all(isinstance(text, str) for text in given):
            raise TypeError(f"{op}: texts must be a list of strings, one for each sequence.")
        if len(given) != shape.sequences:
            raise ValueError(
                f"{op}: logits has {shape.sequences} sequences, but texts has {len(given)}. "
                "Pass one of each for every example."
            )
        words = [text.removeprefix("\ufeff").split() for text in given]
        return align_texts(self._vocabulary, scores, shape, words, wildcard)

    def __getstate__(self) -> tuple[int, dict[str, Any]]:
        # The search's arrays are internal, so they are built again.
        return _PICKLE_VERSION, self._arguments

    def __setstate__(self, state: tuple[int, dict[str, Any]]) -> None:
        check_pickle_version("CTCDecoder", state[0], _PICKLE_VERSION)
        CTCDecoder.__init__(self, **state[1])

    def _search_for(self, op: str, hotwords: Phrases) -> Search:
        """Calls mostly repeat their hotwords, so the latest are kept."""
        weights, (latest, search) = weigh_phrases(op, hotwords, self._hotword_weight), self._latest
        if weights == latest:
            return search
        for phrase in find_unspelt(weights, self._vocabulary):
            why = self._vocabulary.why_unspelt(phrase)
            raise ValueError(f"{op}: the hotword {phrase!r} cannot be spelt: {why}.")
        for word in " ".join(weights).split():
            if self._allowed is not None and word not in self._allowed:
                raise ValueError(f"{op}: the hotword {word!r} is not in the lexicon. Add it there.")
        search = search._replace(scorer=search.scorer._replace(hotwords=build_hotwords(weights)))
        self._latest = weights, search
        return search


class DecoderStream:
    """One sequence, fed in chunks. Its results are the batch's, however the frames are cut."""

    __module__ = "nopad.decoding"

    def __init__(self, vocabulary: Vocabulary, search: Search, n_best: int) -> None:
        self._vocabulary, self._stream, self._n_best = vocabulary, Stream(search), n_best

    @uncompiled
    def reset(self) -> None:
        """Start a new sequence."""
        self._stream = self._stream.restarted()

    @uncompiled
    def feed(self, logits: Array) -> None:
        """Take the next `(frames, classes)` scores."""
        op = "DecoderStream.feed"
        self._stream.feed(op, self._vocabulary.checked(op, logits))

    @uncompiled
    def hypotheses(self) -> list[Transcript]:
        """The best texts if the sequence ended here. Later frames may change any part of them."""
        return [to_transcript(self._vocabulary, best) for best in self._stream.best(self._n_best)]


def _read_lexicon(op: str, given: Iterable[str] | os.PathLike[str], labels: Vocabulary) -> set[str]:
    words = entries_of(op, "lexicon", given)
    if not words:
        raise ValueError(f"{op}: lexicon is empty. To allow every word, pass None.")
    for word in words:
        if len(word.split()) > 1:
            raise ValueError(f"{op}: the lexicon's entry {word!r} must be one word, and no more.")
        if not labels.letters.issuperset(word):
            why = labels.why_unspelt(word)
            raise ValueError(f"{op}: the lexicon's word {word!r} cannot be spelt: {why}.")
    return set(words)
