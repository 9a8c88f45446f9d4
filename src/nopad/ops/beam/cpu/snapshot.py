"""A search between two frames, and the names under which a pickle holds it.

Those names and their meanings are a stored format. To change one, raise the streams' version and
migrate. Columns that have no name are scratch, and are never stored.
"""

from typing import Any, NamedTuple

import numpy as np

from nopad.ops.beam.cpu import slots, words
from nopad.ops.beam.cpu.slots import BEST_MARK, LABEL, LABEL_MARK, PREVIOUS
from nopad.ops.beam.cpu.words import NONE, Scorer
from nopad.tensors.arrays import HostArray

_OF_ANY_SEARCH = {
    "label": ("marks", LABEL),
    "start": ("marks", slots.FRAME),
    "previous": ("marks", PREVIOUS),
    "total": ("scores", slots.TOTAL),
    "in_blank": ("scores", slots.IN_BLANK),
    "in_label": ("scores", slots.IN_LABEL),
    "best_mark": ("links", BEST_MARK),
    "blank_mark": ("links", slots.BLANK_MARK),
    "label_mark": ("links", LABEL_MARK),
    "last_label": ("links", slots.LAST),
    "hash": ("links", slots.KEY),
    "parent_hash": ("links", slots.PARENT_KEY),
}
_OF_TEXTS = {
    "end": ("marks", slots.END),
    "mass": ("marks", slots.MASS),
    "bonus": ("scores", slots.BONUS),
    "revived": ("links", slots.REVIVED),
    "text_hash": ("places", words.TEXT),
    "word_hash": ("places", words.SPELLING),
    "word_letters": ("places", words.LETTERS),
    "word_node": ("places", words.NODE),
    "hotword_node": ("places", words.HOT_NODE),
    "stage": ("places", words.STAGE),
    "open_bytes": ("places", words.BYTES),
    "lm_score": ("sums", words.FROM_MODEL),
    "word_score": ("sums", words.FROM_WORDS),
    "hotword_score": ("sums", words.FROM_HOTWORDS),
    "context": ("contexts", slice(None)),
}
_OWN_MARKS = slice(BEST_MARK, LABEL_MARK + 1)


class Snapshot(NamedTuple):
    """The marks, oldest first, and in the other arrays a row for each prefix, best first."""

    frames: int
    marks: HostArray
    scores: HostArray
    links: HostArray
    places: HostArray
    sums: HostArray
    contexts: HostArray

    def by_name(self, *, is_text: bool) -> dict[str, Any]:
        names = _OF_ANY_SEARCH | _OF_TEXTS if is_text else _OF_ANY_SEARCH
        arrays = {name: getattr(self, part)[:, at].copy() for name, (part, at) in names.items()}
        return {"frames": self.frames, **arrays}

    def filled(self, stored: dict[str, Any]) -> "Snapshot":
        for name, (part, at) in (_OF_ANY_SEARCH | _OF_TEXTS).items():
            if name in stored:
                getattr(self, part)[:, at] = stored[name]
        return self._replace(frames=stored["frames"])

    def labels_of(self, rank: int) -> HostArray:
        labels, mark = [], self.links[rank, BEST_MARK]
        while mark != NONE:
            labels.append(self.marks[mark, LABEL])
            mark = self.marks[mark, PREVIOUS]
        return np.array(labels[::-1], np.int64)

    def without_outdone(self) -> "Snapshot":
        """Of prefixes that will earn the same from here on, keep the best."""
        open_words = self.places[:, [words.SPELLING, words.HOT_NODE]]
        futures = np.column_stack([self.links[:, slots.LAST], open_words, self.contexts])
        kept = np.sort(np.unique(futures, axis=0, return_index=True)[1])
        return Snapshot(self.frames, self.marks, *(part[kept] for part in self[2:]))

    def count_shared(self) -> int:
        """How many marks begin every path. It expects no dead ones."""
        previous = self.marks[:, PREVIOUS]
        forks = previous[previous != np.arange(len(previous)) - 1]
        return int(np.append(forks, self.links[:, _OWN_MARKS]).min(initial=len(previous) - 1)) + 1

    def without_first(self, count: int) -> "Snapshot":
        """Forget marks that all paths share, but not the last of those."""
        marks, links = self.marks[count:].copy(), self.links.copy()
        marks[:, PREVIOUS] -= count
        links[:, _OWN_MARKS] -= count
        return self._replace(marks=marks, links=links)


def empty_snapshot(prefixes: int, marks: int, scorer: Scorer) -> Snapshot:
    return Snapshot(
        0,
        np.zeros((marks, slots.mark_columns(scorer)), np.int64),
        np.zeros((prefixes, slots.BONUS + 1)),
        np.zeros((prefixes, slots.KEPT + 1), np.int64),
        np.zeros((prefixes, words.PLACES), np.int64),
        np.zeros((prefixes, words.SUMS)),
        np.zeros((prefixes, len(scorer.model.start)), np.int32),
    )
