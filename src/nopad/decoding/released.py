"""A `DecoderStream` of format 2, which held its search's tables in place of its decoder.

The decoder's arguments are read back from those tables. See also `nopad.ops.beam.released`.
"""

import math
from typing import Any

import numpy as np

from nopad.moved import StandIn
from nopad.ngram.model import NgramModel
from nopad.ops.beam.released import from_format_2

_ROOT, _IS_A_WORD = 1, 2


def migrate_decoder_stream(attributes: dict[str, Any]) -> tuple[dict[str, Any], ...]:
    """The arguments of its decoder as format 1 has them, its hotwords, and its search."""
    stream, pieces = attributes["_stream"], attributes["_vocabulary"].pieces
    blank, pruning, scorer = stream.state[1].fields[:3]
    width, floor, margin, by_history = pruning.fields
    _, lexicon, model, weights, hotwords = scorer.fields
    weight, bonus, unlisted = weights.fields[:3]
    trie, kinds, ids, _ = lexicon.fields
    texts, is_closed = _texts_of(trie), unlisted == -math.inf
    has_subwords = any(piece.startswith(" ") and piece != " " for piece in pieces)
    arguments = {
        "vocabulary": [piece.replace(" ", "▁") for piece in pieces] if has_subwords else pieces,
        "blank": blank,
        "lm": _model_from(model, texts, ids.tolist()),
        "beam": width,
        "n_best": attributes["_n_best"],
        "lm_weight": weight / math.log(10),
        "word_bonus": bonus,
        "unknown_penalty": 0.0 if is_closed else abs(unlisted),
        "lexicon": [texts[at] for at in np.flatnonzero(kinds == _IS_A_WORD)] if is_closed else None,
        "label_floor": floor if math.isfinite(floor) else None,
        "beam_margin": margin if math.isfinite(margin) else None,
        "prune_history": by_history,
    }
    return arguments, _hotwords_from(hotwords), from_format_2(stream)


def _texts_of(trie: StandIn) -> list[str]:
    """By node. A node's children were neighbours, and came after it."""
    children, letters = (array.tolist() for array in trie.fields)
    texts = [""] * len(letters)
    for parent in range(_ROOT, len(letters)):
        for node in range(children[parent], children[parent + 1]):
            texts[node] = texts[parent] + chr(letters[node])
    return texts


def _model_from(model: StandIn, texts: list[str], ids: list[int]) -> NgramModel | None:
    ngrams, start, end = model.fields
    if len(start) == 0:
        return None
    data, levels, _, _, is_trie = ngrams.fields
    names = dict(zip(ids, texts, strict=True)) | {ids[0]: "<unk>", end: "</s>"}
    if start[0]:  # the context of a sentence's first word
        names[int(start[1])] = "<s>"
    lm = NgramModel.__new__(NgramModel)
    words = [names.get(at, "") for at in range(max(names) + 1)]
    lm.__setstate__((1, data, levels, is_trie, words))
    return lm


def _hotwords_from(hotwords: StandIn) -> dict[str, float]:
    """A node's gain included that of its fallback."""
    trie, fallbacks, gains = hotwords.fields[:3]
    texts, own = _texts_of(trie), gains - gains[fallbacks]
    return {texts[node].strip(): float(own[node]) for node in np.flatnonzero(own)}
