"""What a language model is of: words, characters or subwords."""

import re
from collections.abc import Callable

import numpy as np

from nopad.decoding.lexicon import words_of
from nopad.decoding.scripts import APOSTROPHES, UNSPACED, is_mark
from nopad.decoding.subwords import TAG
from nopad.decoding.vocabulary import Vocabulary
from nopad.ngram.model import NgramModel
from nopad.ops.beam.cpu.letters import KIND_BITS, MARK, SPACE
from nopad.ops.beam.cpu.words import CHARACTERS, NONE, SUBWORDS, WORDS
from nopad.tensors.arrays import HostArray

UNITS = {"word": WORDS, "character": CHARACTERS, "subword": SUBWORDS}
_SPACES = "<space>", "<sp>", "|", "▁", "_"  # what a model of characters may call one
_MARKED = re.compile(r"^(▁|Ġ.|##[^#])|([^@]@@|.</w>)$")


def tell_unit(lm: NgramModel, labels: list[str], vocabulary: Vocabulary) -> str | None:
    """None if the model's own words leave it open."""
    listed = words_of(lm)
    words, labelled = [word for word in listed if not TAG.fullmatch(word)], {*labels}
    shared = [word for word in words if word in labelled]
    has_long_pieces = any(len(it) > 1 and not TAG.fullmatch(it.strip()) for it in vocabulary.pieces)
    has_spaces = " " in vocabulary.letters
    if words and max(map(len, words)) == 1:
        if "▁" in shared and not has_long_pieces:  # it stands before the first word too
            return "subword"
        is_unspaced = not has_spaces or any(map(UNSPACED.match, words))
        return "character" if is_unspaced or not {*_SPACES}.isdisjoint(listed) else None
    if any(map(_MARKED.search, labels)):
        is_of_labels = 2 * len(shared) > len(words) and any(map(_MARKED.search, shared))
        return "subword" if is_of_labels else "word"
    if words and len(shared) == len(words):
        return "subword" if not has_spaces or "|" in shared else None
    # A model of labels may have a few entries of its own, such as "SPACE".
    is_doubtful = 10 * len(shared) > 9 * len(words) and not any(map(UNSPACED.match, shared))
    return None if is_doubtful else "word"


def check_unit(op: str, unit: str | None, lm: NgramModel, labels: list[str]) -> str:
    words = words_of(lm)
    if unit is None:
        raise ValueError(
            f"{op}: the language model's entries, such as {words[-3:]}, may be words or parts of "
            'words. Pass lm_unit="word", "character" or "subword".'
        )
    if unit not in UNITS:
        raise ValueError(f"{op}: lm_unit must be one of {[*UNITS]}, but is {unit!r}.")
    if unit == "word":
        return unit
    entries, labelled = [word for word in words if not TAG.fullmatch(word)], {*labels}
    others = [it for it in entries if (it not in labelled if unit == "subword" else len(it) > 1)]
    if 2 * len(others) > len(entries):
        wanted = "labels of the vocabulary" if unit == "subword" else "single characters"
        raise ValueError(
            f"{op}: lm_unit is {unit!r}, but most of the language model's entries, such as "
            f"{others[0]!r}, are not {wanted}. Leave lm_unit out, or use another model."
        )
    return unit


def only_case_of(lm: NgramModel) -> Callable[[str], str] | None:
    text = "".join([word for word in words_of(lm) if word[0] not in "<["])
    return str.lower if text.islower() else str.upper if text.isupper() else None


def ids_of_characters(lm: NgramModel, vocabulary: Vocabulary) -> HostArray:
    """By code point. Marks that the model lacks are passed over.

    So are the letters of spaced scripts, if it has none. A Latin subword amid Chinese would
    otherwise pay for an unknown character several times in one frame, and be deleted.
    """
    script = vocabulary.script
    ids = np.where(script == MARK, NONE, lm._unknown_id).astype(np.int32)
    ids[[*map(ord, APOSTROPHES)]] = NONE
    known_letters = [word for word in words_of(lm) if len(word) == 1 and ord(word) < len(ids)]
    if not any(map(_is_spaced, known_letters)):
        ids[[*map(ord, filter(_is_spaced, vocabulary.letters))]] = NONE
    ids[[*map(ord, known_letters)]] = [*map(lm._id_of, known_letters)]
    in_other_case = (script >> KIND_BITS).nonzero()
    ids[in_other_case] = ids[script[in_other_case] >> KIND_BITS]
    known = (lm._id_of(it) for it in _SPACES if lm._id_of(it) != lm._unknown_id)
    ids[SPACE] = next(known, NONE)
    return ids


def _is_spaced(letter: str) -> bool:
    return letter.isalpha() and not UNSPACED.match(letter)


def ids_of_subwords(lm: NgramModel, labels: list[str], vocabulary: Vocabulary) -> HostArray:
    """By label. Those that spell nothing, or only marks that the model lacks, are passed over."""
    case = only_case_of(lm) or str

    def id_of(label: str, piece: str) -> int:
        if not piece:
            return NONE
        if (found := lm._id_of(label)) != lm._unknown_id:
            return found
        return NONE if all(map(is_mark, piece)) else lm._id_of(case(label))

    return np.array([*map(id_of, labels, vocabulary.pieces)], np.int32)
