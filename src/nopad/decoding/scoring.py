"""From a decoder's arguments to what its search reads."""

import math
from collections.abc import Collection

from nopad.decoding.lexicon import build_lexicon, check_model_fits, model_of
from nopad.decoding.scripts import in_one_case
from nopad.decoding.units import UNITS, ids_of_characters, ids_of_subwords, only_case_of
from nopad.decoding.vocabulary import Vocabulary
from nopad.ngram.model import NgramModel
from nopad.ops.beam.cpu.trie import OUTSIDE
from nopad.ops.beam.cpu.words import NO_MODEL, NO_TEXT, USUAL_LETTERS, Scorer, Weights


def build_scorer(
    op: str,
    labels: list[str],
    vocabulary: Vocabulary,
    lm: NgramModel | None,
    unit: str,
    allowed: Collection[str] | None,
    factors: tuple[float, float, float],
) -> Scorer:
    """`factors` are the weight on log10 probabilities, the bonus and the penalty."""
    (weight, bonus, penalty), model, of_words = factors, NO_MODEL, unit == "word"
    if lm:
        model = model_of(lm, as_sentence=True)._replace(unit=UNITS[unit])
        if unit == "subword":
            model = model._replace(ids=ids_of_subwords(lm, labels, vocabulary))
        else:
            check_model_fits(op, lm, vocabulary)
            if allowed is None and (case := only_case_of(lm)):
                in_one_case(vocabulary.script, vocabulary.letters, case)
        if unit == "character":
            model = model._replace(ids=ids_of_characters(lm, vocabulary))
    lexicon = build_lexicon(lm if of_words else None, allowed, vocabulary.script)
    if of_words:
        guess = weight * float(lexicon.outlooks[OUTSIDE]) - penalty
        weights = Weights(weight, bonus, -penalty, guess, guess / USUAL_LETTERS)
    else:
        weights = Weights(weight, unit=bonus)
    if allowed is not None:
        weights = weights._replace(unlisted=-math.inf, unlisted_outlook=-math.inf, long_outlook=0.0)
    spellings = vocabulary.spellings
    return NO_TEXT._replace(spellings=spellings, lexicon=lexicon, model=model, weights=weights)
