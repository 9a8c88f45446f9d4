"""The prefix beam search, written plainly in float64."""

from collections import defaultdict

import numpy as np


def beam_search(scores, beam, blank=0):
    """Return `(labels, score)`, best first. Every extension is tried before the beam is cut."""
    kept = {(): (0.0, -np.inf)}
    for frame in scores:
        grown = defaultdict(lambda: np.full(2, -np.inf))
        for prefix, (in_blank, in_label) in kept.items():
            either = np.logaddexp(in_blank, in_label)
            moves = [(prefix, 0, either + frame[blank])]
            if prefix:
                moves.append((prefix, 1, in_label + frame[prefix[-1]]))
            for label in set(range(len(frame))) - {blank}:
                source = in_blank if prefix[-1:] == (label,) else either
                moves.append(((*prefix, label), 1, source + frame[label]))
            for target, ending, score in moves:
                grown[target][ending] = np.logaddexp(grown[target][ending], score)
        ranked = sorted(grown.items(), key=lambda item: -np.logaddexp(*item[1]))
        kept = {prefix: ends for prefix, ends in ranked[:beam] if max(ends) > -np.inf}
    return [(prefix, np.logaddexp(*ends)) for prefix, ends in kept.items()]
