"""Streams as releases pickled them, turned into the named arrays of format 3.

Those pickles hold internal classes, which open as `nopad.moved.StandIn`. The layouts here are
theirs, and never change.
"""

from typing import Any

import numpy as np

from nopad.moved import StandIn
from nopad.tensors.arrays import HostArray

_MARKS = "label", "start", "previous", "end", "mass"
_SCORES = "total", "in_blank", "in_label"
_OWN_MARKS = "best_mark", "blank_mark", "label_mark"


def migrate_ctc_stream(attributes: dict[str, Any]) -> dict[str, Any]:
    stream = attributes["_stream"]
    if isinstance(stream.state, dict):
        search = _from_format_1(stream.state["_beam"], attributes["_classes"])
    else:
        search = from_format_2(stream)
    options = {name: attributes[f"_{name}"] for name in ("beam", "n_best", "blank", "device")}
    return {**options, "search": search}


def _from_format_1(beam: StandIn, classes: int | str) -> dict[str, Any]:
    scores, links, marks, counts = beam.fields[:4]
    size, used, frames = counts.tolist()
    side = frames % 2  # two sides took turns
    return _named(classes, frames, marks[:used], scores[side, :, :size], links[side, :6, :size])


def from_format_2(stream: StandIn) -> dict[str, Any]:
    """Without the readings of texts. The beam was carved out of one block of int64."""
    _, search, classes, room, marks = stream.state
    _, pruning, scorer = search.fields[:3]
    width, context = pruning.fields[0], len(scorer.fields[2].fields[1])
    padded, buckets = (len(room) - 16) // (138 + 3 * context), 1 << (6 * width - 1).bit_length()
    sizes = [16 + 4 * padded, width, 11 * width + buckets, 24 * width, 30 * width]
    counts, members, _, scores, links, _ = np.split(room, np.cumsum(sizes))
    members = members[: counts[0]]
    scores = scores.view(np.float64).reshape(-1, 8)[members, :3]
    links = links.reshape(-1, 10)[members][:, [0, 1, 2, 4, 5, 7]]
    return _named(classes, int(counts[2]), marks[:, :-1], scores.T, links.T)


def _named(
    classes: int | str, frames: int, marks: HostArray, scores: HostArray, links: HostArray
) -> dict[str, Any]:
    return {
        "classes": None if isinstance(classes, str) else classes,
        "frames": frames,
        **dict(zip(_MARKS, marks.T, strict=False)),
        **dict(zip(_SCORES, scores, strict=True)),
        **dict(zip((*_OWN_MARKS, "last_label", "hash", "parent_hash"), links, strict=True)),
    }
