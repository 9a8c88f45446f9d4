"""Words and phrases to favour, from what users pass to the automaton that the search runs."""

import math
import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from nopad.decoding.text_files import entries_of
from nopad.decoding.vocabulary import Vocabulary
from nopad.ops.beam.cpu.trie import OUTSIDE, ROOT, build_trie
from nopad.ops.beam.cpu.words import NO_HOTWORDS, Hotwords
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


def find_unspelt(phrases: Iterable[str], vocabulary: Vocabulary) -> list[str]:
    def is_spelt(phrase: str) -> bool:
        if vocabulary.ids.keys() >= {*phrase}:  # letter by letter, which is quick to see
            return True
        words = enumerate(phrase.split())
        return all(vocabulary.spell(word, is_first=at == 0) for at, word in words)

    return [phrase for phrase in phrases if not is_spelt(phrase)]


def build_hotwords(weights: Mapping[str, float]) -> Hotwords:
    if not weights:
        return NO_HOTWORDS
    texts, values = [f"{phrase} " for phrase in weights], np.array([*weights.values()])
    trie, nodes, offsets = build_trie(texts)
    lengths, ends = np.diff(offsets), offsets[1:] - 1
    gains, advances = np.zeros((2, len(trie.letters)))
    gains[nodes[ends]] = values
    # The advance grows to the whole weight at the last letter, and the space turns it into a gain.
    depths = np.arange(len(nodes)) - np.repeat(offsets[:-1], lengths) + 1
    shares = depths * np.repeat(values / (lengths - 1), lengths)
    shares[ends] = 0
    np.maximum.at(advances, nodes, shares)

    fallbacks = np.full(len(gains), OUTSIDE)
    fallbacks[nodes[ends]] = ROOT
    if any(" " in phrase for phrase in weights):
        prefixes = (text[: end + 1] for text in texts for end in range(len(text)))
        node_of = dict(zip(prefixes, nodes.tolist(), strict=True)) | {"": ROOT}
        for prefix in sorted((prefix for prefix in node_of if " " in prefix), key=len):
            suffix = prefix.partition(" ")[2]
            while suffix not in node_of and " " in suffix:
                suffix = suffix.partition(" ")[2]
            node, fallback = node_of[prefix], node_of.get(suffix, OUTSIDE)
            fallbacks[node], gains[node] = fallback, gains[node] + gains[fallback]
            advances[node] = max(advances[node], advances[fallback])
    return Hotwords(trie, fallbacks, gains, advances, float(gains.max()), float(advances.max()))
