"""The labels of a frame that are worth reading as text.

What a label earns is known only once it is read, so a bound on it rules out few. Among thousands of
subwords, nearly all of a search's time would go to those that the model did not hear.
"""

import numpy as np

from nopad.cpu.jit import subroutine
from nopad.cpu.simd import lanes, load, max_lanes
from nopad.tensors.arrays import HostArray

BEYOND_THE_WIDTH = 16  # a shortlist has so many more labels than the beam has prefixes


@subroutine
def last_listed(logits: HostArray, listed: HostArray) -> int:
    """Fill `listed` with the best labels, of equals the lower ones, and return the last."""
    count, least = 0, -np.inf
    for first in range(0, len(logits), lanes(logits)):
        peak = max_lanes(load(logits, first, len(logits) - first, -np.inf))
        if count == len(listed) and peak <= least:
            continue
        for label in range(first, min(first + lanes(logits), len(logits))):
            if count < len(listed) or logits[label] > least:
                count = min(count + 1, len(listed))
                at = count - 1
                while at > 0 and logits[listed[at - 1]] < logits[label]:
                    listed[at] = listed[at - 1]
                    at -= 1
                listed[at] = label
                least = logits[listed[count - 1]]
    return listed[count - 1]
