"""Words and phrases to favour, from what users pass to the automaton that the search runs."""

import math
import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from nopad.decoding.scripts import phrase_symbols
from nopad.decoding.spellings import graph_of
from nopad.decoding.text_files import entries_of
from nopad.decoding.vocabulary import Vocabulary
from nopad.ops.beam.cpu.phrases import NO_HOTWORDS, Hotwords, link
from nopad.ops.beam.cpu.trie import OUTSIDE, build_trie
from nopad.tensors.errors import FormatError

Phrases = Iterable[str] | Mapping[str, float] | os.PathLike[str] | None


def as_number(op: str, name: str, value: Any, *, least: float = -math.inf) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{op}: {name} must be a number, but is {value!r}.")
    if not (math.isfinite(value) and float(value) >= least):
        bound = f" and at least {least}" if least > -math.inf else ""
        raise ValueError(f"{op}: {name} must be finite{bound}, but is {value}.")
    return float(value)


def weigh_phrases(op: str, given: Phrases, usual: float) -> dict[str, float]:
    """Each phrase, with single spaces, and its weight."""
    if given is None:
        return {}
    if isinstance(given, Mapping):
        pairs = [
            (phrase, as_number(op, f"hotwords[{key!r}]", weight))
            for key, weight in given.items()
            for phrase in entries_of(op, "hotwords", [key])
        ]
    elif isinstance(given, os.PathLike):
        pairs = [_read_line(op, given, line, usual) for line in entries_of(op, "hotwords", given)]
    else:
        pairs = [(phrase, usual) for phrase in entries_of(op, "hotwords", given)]
    return {" ".join(phrase.split()): weight for phrase, weight in pairs}


def _read_line(op: str, path: object, line: str, usual: float) -> tuple[str, float]:
    phrase, _, weight = line.partition("\t")
    try:
        return phrase, as_number(op, "a weight", float(weight or usual))
    except ValueError:
        raise FormatError(
            f"{path}: {phrase!r} is followed by a tab and {weight!r}. Only a weight may be there, "
            "such as 7.5."
        ) from None


def check_spelt(op: str, phrases: Iterable[str], vocabulary: Vocabulary) -> None:
    for phrase in phrases:
        is_plain = vocabulary.single_letters.issuperset(phrase)  # which is quick to see
        if not is_plain and graph_of(vocabulary, phrase.split()).unspelt is not None:
            why = vocabulary.why_unspelt(phrase)
            raise ValueError(
                f"{op}: the hotword {phrase!r:.80} cannot be spelt: {why}. Mend or remove it."
            )


def build_hotwords(weights: Mapping[str, float], vocabulary: Vocabulary) -> Hotwords:
    if not weights:
        return NO_HOTWORDS
    texts = [phrase_symbols(vocabulary.script, phrase) for phrase in weights]
    trie, nodes, offsets = build_trie(texts)
    values, lengths, ends = np.array([*weights.values()]), np.diff(offsets), offsets[1:] - 1
    gains, advances = np.zeros((2, len(trie.letters)))
    gains[nodes[ends]] = values
    # The advance grows to the whole weight, and the last symbol turns it into a gain.
    depths = np.arange(len(nodes)) - np.repeat(offsets[:-1], lengths) + 1
    shares = depths * np.repeat(values / np.maximum(lengths - 1, 1), lengths)
    shares[ends] = 0
    np.maximum.at(advances, nodes, shares)
    hotwords = Hotwords(trie, np.full(len(gains), OUTSIDE), gains, advances)
    link(hotwords, vocabulary.script)
    return hotwords._replace(most_gain=float(gains.max()), most_advance=float(advances.max()))
