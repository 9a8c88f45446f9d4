"""`CTCDecoder`, and its stream."""

import math
import os
import sys
from collections.abc import Iterable
from typing import Any, Literal

from nopad.decoding.alignment import align_texts
from nopad.decoding.hotwords import Phrases, as_number, build_hotwords, check_spelt, weigh_phrases
from nopad.decoding.lexicon import check_listed, read_lexicon
from nopad.decoding.released import migrate_decoder_stream
from nopad.decoding.results import AlignedText, Transcript, Word, to_transcript, words_in
from nopad.decoding.scoring import build_scorer
from nopad.decoding.token_files import Labels, read_labels
from nopad.decoding.units import check_unit, tell_unit
from nopad.decoding.vocabulary import vocabulary_of
from nopad.ngram.model import NgramModel
from nopad.ops.beam.api import as_widths
from nopad.ops.beam.cpu.beam import search_batch
from nopad.ops.beam.cpu.shortlist import BEYOND_THE_WIDTH
from nopad.ops.beam.cpu.slots import LABEL, Pruning
from nopad.ops.beam.cpu.steps import Search
from nopad.ops.beam.cpu.stream import Stream
from nopad.ops.ctc.checks import refuse_probabilities
from nopad.tensors.arrays import Array
from nopad.tensors.checks import check_pickle_version
from nopad.tensors.ragged import Ragged, check_ragged, shape_of
from nopad.torch_bridge.forms import uncompiled

_PICKLE_VERSION, _STREAM_VERSION = 2, 3
_MANY_LABELS = 128  # with more, a search that scores text shortlists them


class CTCDecoder:
    """Beam search for the best texts, given a CTC model's scores. Threads may share one.

    A text's score is the log of the summed probability of its paths, plus `lm_weight` times the
    natural log of its probability as a sentence, plus what its words and hotwords earn.

    Args:
        vocabulary: A label for each class: a list, a dict to ids, or a file of either. Labels are
            characters, where "|" or " " parts words, or subwords or bytes with the usual marks.
        blank: The class that spells nothing.
        lm: A model of words, characters or subwords.
        lm_unit: Which of those. It is needed only where the model's entries leave that open.
        beam: How many prefixes survive each frame.
        n_best: How many texts to return, `beam` at most.
        lm_weight: The factor on the model's scores.
        word_bonus: Added for each word, or unit of the model. It is 1 with a model, and else 0.
        unknown_penalty: Taken off for each word that the model lacks, unless `lexicon` has it.
        lexicon: The only words allowed: strings, or the `Path` of a file with one on each line.
        hotword_weight: What a hotword earns, if it has no weight of its own.
        label_floor: Skip a frame's classes whose log-probability is lower, but for its best.
            Without it, a model, lexicon or hotwords over more than 128 classes try each frame's
            best `beam + 16`, and any that a hotword could lift to the top.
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
        lm_unit: Literal["word", "character", "subword"] | None = None,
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
        self._vocabulary = labels = vocabulary_of(
            op, listed, blank, has_model=lm is not None, has_lexicon=lexicon is not None
        )
        beam, self._n_best = as_widths(op, beam, n_best)
        self._hotword_weight = as_number(op, "hotword_weight", hotword_weight)
        floor = -math.inf if label_floor is None else as_number(op, "label_floor", label_floor)
        margin = math.inf
        if beam_margin is not None:
            margin = as_number(op, "beam_margin", beam_margin, least=0)
        unit = "word"
        if lm is not None:
            if not isinstance(lm, NgramModel):
                raise TypeError(f"{op}: lm is {lm!r}. Pass NgramModel.load(path).")
            unit = check_unit(op, lm_unit or tell_unit(lm, listed, labels), lm, listed)
        elif lm_unit is not None:
            raise ValueError(
                f"{op}: lm_unit is {lm_unit!r}, but there is no lm. Pass both or neither."
            )
        self._allowed = None if lexicon is None else read_lexicon(op, lexicon, labels)
        factors = (
            as_number(op, "lm_weight", lm_weight, least=0) * math.log(10),
            as_number(op, "word_bonus", bool(lm) if word_bonus is None else word_bonus),
            as_number(op, "unknown_penalty", unknown_penalty, least=0) * bool(lm),
        )
        scorer = build_scorer(op, listed, labels, lm, unit, self._allowed, factors)

        width = beam + (lexicon is not None)  # one place is kept for a text that may end
        has_many = len(listed) > max(_MANY_LABELS, width + BEYOND_THE_WIDTH)
        self._may_shortlist = has_many and label_floor is None
        shortlists = self._may_shortlist and (
            lm is not None or lexicon is not None or any(factors[1:])
        )
        pruning = Pruning(width, floor, margin, bool(prune_history), shortlists)
        self._search = Search(labels.blank, pruning, scorer)
        self._latest: tuple[dict[str, float], Search] = {}, self._search
        self._arguments = {
            "vocabulary": _interned(listed),
            "blank": labels.blank,
            "lm": lm,
            "lm_unit": sys.intern(unit) if lm else None,
            "beam": beam,
            "n_best": self._n_best,
            "lm_weight": lm_weight,
            "word_bonus": word_bonus,
            "unknown_penalty": unknown_penalty,
            "lexicon": self._allowed and _interned(sorted(self._allowed)),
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
                words, or anywhere in text without spaces: strings, a dict to weights, or the
                `Path` of a file.

        Returns:
            For each sequence, its distinct texts, best first. There are none only if scores of
            -inf rule out all. A sequence that holds NaN gets an empty one, with a NaN score.
        """
        op, vocabulary = "CTCDecoder", self._vocabulary
        check_ragged(op, "logits", logits)
        shape, (_, search) = shape_of(op, "logits.offsets", logits), self._with(op, hotwords)
        refuse_probabilities(op, scores := vocabulary.checked(op, logits.values), shape.offsets)
        found = search_batch(scores, shape, search, self._n_best)
        return [[to_transcript(vocabulary, result) for result in results] for results in found]

    @uncompiled
    def stream(self, *, hotwords: Phrases = ()) -> "DecoderStream":
        """Start on one sequence that arrives in chunks."""
        return DecoderStream(self, hotwords)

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
        version, arguments = state
        check_pickle_version("CTCDecoder", version, _PICKLE_VERSION)
        if version == 1 and (lm := arguments["lm"]):  # it never asked, and took models as of words
            labels = arguments["vocabulary"]
            vocabulary = vocabulary_of(
                "CTCDecoder", labels, arguments["blank"], has_model=True, has_lexicon=False
            )
            arguments = arguments | {"lm_unit": tell_unit(lm, labels, vocabulary) or "word"}
        CTCDecoder.__init__(self, **arguments)

    def _with(self, op: str, hotwords: Phrases) -> tuple[dict[str, float], Search]:
        """The hotwords' weights, and their search. Calls mostly repeat them, so the latest stay."""
        weights, latest = weigh_phrases(op, hotwords, self._hotword_weight), self._latest
        if weights == latest[0]:
            return latest
        check_spelt(op, weights, self._vocabulary)
        search = self._search
        if weights:
            if self._allowed is not None:
                check_listed(op, weights, self._allowed, self._vocabulary)
            scorer = search.scorer._replace(hotwords=build_hotwords(weights, self._vocabulary))
            pruning = search.pruning._replace(shortlists=self._may_shortlist)
            search = search._replace(pruning=pruning, scorer=scorer)
        self._latest = weights, search
        return weights, search


class DecoderStream:
    """One sequence, fed in chunks. Its results are the batch's, however the frames are cut."""

    __module__ = "nopad.decoding"

    def __init__(self, decoder: CTCDecoder, hotwords: Phrases = ()) -> None:
        self._hotwords, search = decoder._with("CTCDecoder.stream", hotwords)
        self._decoder, self._stream = decoder, Stream(search)

    @uncompiled
    def reset(self) -> None:
        """Start a new sequence."""
        self._stream = Stream(self._stream.search)

    @uncompiled
    def feed(self, logits: Array) -> None:
        """Take the next `(frames, classes)` scores."""
        op = "DecoderStream.feed"
        self._stream.feed(op, self._decoder._vocabulary.checked(op, logits))

    @uncompiled
    def hypotheses(self) -> list[Transcript]:
        """The best texts if the sequence ended here. Later frames may change any part of them."""
        found = self._stream.best(self._decoder._n_best)
        return [to_transcript(self._decoder._vocabulary, best) for best in found]

    @uncompiled
    def take_settled(self) -> tuple[str, list[Word]]:
        """Hand over the text that can no longer change, with its words, and forget it.

        The texts taken, joined as they are with that of a hypothesis, make the whole. Frames and
        scores go on counting from the start. As with `prune_history`, a prefix is dropped if a
        better one will earn the same from here on.
        """
        vocabulary = self._decoder._vocabulary
        marks, cut = self._stream.take_settled(vocabulary.last_word_start)
        taken, text = marks[:cut], vocabulary.text_of(marks[:cut, LABEL])
        if text and vocabulary.text_of(marks[: cut + 1, LABEL]).startswith(f"{text} "):
            text += " "
        return text, words_in(vocabulary, taken)

    def __getstate__(self) -> tuple[int, dict[str, Any]]:
        hotwords = {it: self._hotwords[it] for it in _interned(sorted(self._hotwords))}
        search = self._stream.stored()
        return _STREAM_VERSION, {"decoder": self._decoder, "hotwords": hotwords, "search": search}

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            arguments, hotwords, search = migrate_decoder_stream(state)
            (decoder := CTCDecoder.__new__(CTCDecoder)).__setstate__((1, arguments))
        else:
            check_pickle_version("DecoderStream", state[0], _STREAM_VERSION)
            decoder, hotwords, search = (state[1][it] for it in ("decoder", "hotwords", "search"))
        DecoderStream.__init__(self, decoder, hotwords)
        self._stream = Stream.from_stored(self._stream.search, search)

    def __deepcopy__(self, _: object) -> "DecoderStream":
        """The decoder never changes, and its model may take gigabytes, so copies share it."""
        fork = DecoderStream.__new__(DecoderStream)
        fork._decoder, fork._hotwords = self._decoder, self._hotwords
        fork._stream = Stream.from_stored(self._stream.search, self._stream.stored())
        return fork


def _interned(texts: list[str]) -> list[str]:
    """A pickle's bytes depend on which equal strings are one object, so all are made so."""
    return [sys.intern(str(text)) for text in texts]
